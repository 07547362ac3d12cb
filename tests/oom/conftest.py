import json

import pytest

from ovrtx_device.oom import report_first_oom
from tests.oom.machine import Machine


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


@pytest.fixture
def report_on(tmp_path):
    """Raise an error inside the block, check that the same one comes out, and return the JSON report."""

    def report(error, **options):
        with pytest.raises(type(error)) as raised, report_first_oom(tmp_path, **options):
            raise error
        assert raised.value is error
        paths = list(tmp_path.glob("*.json"))
        assert len(paths) == 1, getattr(error, "__notes__", "the error was not recognised")
        return json.loads(paths[0].read_text())

    return report
