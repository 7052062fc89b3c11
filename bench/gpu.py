"""`python -m bench.gpu`: the GPU suites."""

import sys

from bench.cli import main

if __name__ == "__main__":
    sys.exit(main(use_gpu=True))
