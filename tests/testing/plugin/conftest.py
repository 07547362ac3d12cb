import pytest


@pytest.fixture
def run(pytester):
    """An in-process pytest run with this plugin and no third-party ones."""

    def run(*arguments):
        return pytester.runpytest_inprocess("-p", "ovrtx_device.testing.plugin", "--strict-markers", *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.delenv("PYTEST_XDIST_WORKER", raising=False)
        yield run
