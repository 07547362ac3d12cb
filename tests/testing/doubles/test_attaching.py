"""Attaching the ovrtx double to a real stage."""

import pytest

from ovrtx_device.testing import ovrtx_doubles


@pytest.mark.ovstage
def test_a_real_stage_has_to_be_asked_for(stage):
    with ovrtx_doubles() as doubles, pytest.raises(TypeError, match="real_ovstage=True"):
        doubles.ovrtx.Renderer().attach_ovstage(stage)
    with ovrtx_doubles(real_ovstage=True) as doubles, pytest.raises(RuntimeError, match="seal it first"):
        renderer = doubles.ovrtx.Renderer()
        renderer.attach_ovstage(stage)
        renderer.step(set(), 0.1, ordinal=1)
