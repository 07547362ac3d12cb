import pytest

from ovrtx_device.stage import StageWriter
from tests.stage.scenes import ROOM, load


@pytest.fixture
def writer(stage, device):
    with StageWriter(stage, device) as writer:
        yield writer


@pytest.fixture
def room(stage, writer):
    """A writer on a stage that has ``ROOM``, sealed."""
    load(stage, writer, ROOM)
    return writer
