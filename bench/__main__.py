"""`python -m bench`: the CPU suites."""

import sys

from bench.cli import main

if __name__ == "__main__":
    sys.exit(main())
