from tests.testing.checker.conftest import machine  # noqa: F401
