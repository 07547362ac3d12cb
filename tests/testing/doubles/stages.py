"""A stage of two prims, written with ovstage's own calls."""

import contextlib

import pytest
import warp as wp

from ovrtx_device import stream_handle
from ovrtx_device.testing import SimulationError, ovrtx_doubles, simulated_gpus

PATHS = ["/a", "/b"]


class StageRig(contextlib.ExitStack):
    def __init__(self, ovstage, device, doubles=None, gpus=None):
        super().__init__()
        self.ovstage, self.device, self.doubles, self.gpus = ovstage, device, doubles, gpus
        self.stage = self.enter_context(ovstage.Stage("test"))
        self.names = self.enter_context(ovstage.PathDictionary(self.stage))
        self.query = self.query_of(PATHS)
        self.buffer, self.other = (wp.zeros(2, dtype=float, device=device) for _ in range(2))
        wp.synchronize_device(device)

    def query_of(self, paths):
        path_list = self.enter_context(self.names.create_path_list_from_strings(paths))
        return self.enter_context(self.stage.query_from_path_list(path_list))

    def write(self, tensors, attribute="v", ordinal=1, is_array=False, **options):
        return self.stage.write_attribute(self.query, attribute, ordinal, tensors, is_array=is_array, **options)

    def fenced_write(self, tensors, *arguments, **options):
        return self.write(tensors, *arguments, cuda_stream=stream_handle(self.device), **options)

    def seal(self, ordinal=1):
        self.stage.advance_write_floor(ordinal).wait()

    def read(self, attribute="v", **options):
        latest = self.ovstage.OrdinalRange.latest(2**63 - 1)
        return self.stage.read_attributes(self.query, [self.names.intern_token(attribute)], latest, **options)

    def placement(self, stream=None, event=None, gpu=None):
        if not hasattr(self.ovstage, "Placement"):
            pytest.skip("ovstage 0.2 has no Placement")
        gpu = self.device.ordinal if gpu is None else gpu
        return self.ovstage.Placement(2, gpu, stream.cuda_stream if stream else 0, event.cuda_event if event else 0)

    def committed(self, attribute="v"):
        return [self.doubles.committed(path, attribute).tolist() for path in PATHS]


@contextlib.contextmanager
def simulated_stage(fault=None):
    """Work happens on a non-blocking stream of cuda:1 while cuda:0 is current. The block must raise ``fault``."""
    expected = pytest.raises(SimulationError, match=f"(?s){fault}") if fault else contextlib.nullcontext()
    with expected, simulated_gpus(2) as gpus, ovrtx_doubles() as doubles:
        device = gpus.devices[1]
        device.set_stream(gpus.non_blocking_stream(device), sync=False)
        with StageRig(doubles.ovstage, device, doubles, gpus) as rig:
            yield rig
