from tests.cli.helpers import in_empty_directory  # noqa: F401
