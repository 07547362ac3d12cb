"""What a writer waits for, and where a late failure surfaces."""

import pytest
import warp as wp

from ovrtx_device.stage import StageWriter
from tests.support import PATHS, frame, nothing


@pytest.mark.ovstage
def test_an_interrupted_ovstage_wait_still_reports_and_releases_its_operation(stage, device, mocker):
    with StageWriter(stage, device) as writer:
        frame(writer.bind(PATHS, "omni:xform", wp.mat44d), device)
        native = mocker.patch.object(stage, "_wait_and_release", wraps=stage._wait_and_release)
        native.side_effect = [KeyboardInterrupt, RuntimeError("it failed")]
        with pytest.raises(KeyboardInterrupt):
            writer.commit()
        with pytest.raises(RuntimeError, match="it failed"):
            writer.commit()

        def released_then_interrupted(*arguments):
            native.side_effect = None
            native(*arguments)
            raise KeyboardInterrupt

        native.side_effect = released_then_interrupted
        with pytest.raises(KeyboardInterrupt):
            writer.commit()
        assert writer.commit() == 2


def test_flush_and_the_next_commit_report_a_pipelined_write(gpu, doubles):
    with doubles.ovstage.Stage("scene") as stage, StageWriter(stage, gpu) as writer:
        binding = writer.bind(PATHS, "omni:xform", wp.mat44d)
        for before, call in ((nothing, writer.flush), (writer.commit, writer.commit)):
            doubles.fail_next("Stage.write_attribute", RuntimeError("lost"), on_wait=True)
            frame(binding, gpu)
            options = {} if before is nothing else {"wait": False}
            before(**options)
            with pytest.raises(RuntimeError, match="lost"):
                call(**options)
