from tests.cli.conftest import svdjax  # noqa: F401
