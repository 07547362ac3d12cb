from tests.gpus.conftest import bare_environment, host

__all__ = ["bare_environment", "host"]
