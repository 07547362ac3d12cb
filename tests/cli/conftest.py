import os
import textwrap

import pytest

from ovrtx_device.cli import main
from tests.gpus.conftest import bare_environment, host
from tests.processes import LAUNCHER_PREFIXES, child_environment

__all__ = ["bare_environment", "host"]


@pytest.fixture
def check(tmp_path, monkeypatch, capfd):
    """A function that writes ``app.py``, runs ``ovrtx-device check``, and returns the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("PYTEST_", *LAUNCHER_PREFIXES))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])

    def run(source, *arguments):
        (tmp_path / "app.py").write_text(textwrap.dedent(source))
        return main(["check", *arguments]), *capfd.readouterr()

    return run
