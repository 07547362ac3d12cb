"""Run mypy, with its default settings and Warp's own types, on correct and incorrect user code outside the package."""

import re

import pytest

from tests.integration.test_docs import scripts
from tests.processes import ROOT, python, story
from tests.support import needs

pytestmark = [needs("mypy"), needs("torch"), pytest.mark.slow]

SET_UP = """
from pathlib import Path
from typing import Any, assert_type
from unittest.mock import MagicMock
import numpy as np, torch, warp as wp
from ovrtx_device import *
from ovrtx_device.stage import *
from ovrtx_device.typing import AttributeBinding, DeviceLike, RenderVar, SupportsDLPack

class OvrtxBinding:
    def map(self, device: int = 1, device_id: int = 0) -> object: ...
    def write(self, data: object, data_access: int = 0) -> None: ...

stage: Any
var: RenderVar
device, paths, array, tensor = resolve_device("cpu"), ["/a"], wp.zeros(1, wp.mat44d), torch.zeros(1, 7)
writer = StageWriter(stage, device)
binding, poses, raw = writer.bind(paths, "omni:xform", wp.mat44d), writer.bind_poses(paths), OvrtxBinding()
"""
RIGHT = """
bindings: list[AttributeBinding] = [binding, poses, raw, BufferedBinding(raw, device, sizes=np.ones(1)), MagicMock()]
devices: list[DeviceLike] = ["cuda", 1, np.int64(1), device, torch.device("cpu")]
tensors: list[SupportsDLPack] = [array, tensor, np.zeros(1)]
write_attribute_from_warp(binding, [array, array], device)
poses_to_matrices((tensor, array), array, quaternion_order="wxyz", origins=tensor, offsets=array)
poses.write(tensor[..., :7], scales=array)
writer.bind_poses(paths, indices=range(1), scales="physics", origins=[(0, 0, 0.5)], offsets=wp.transform())
writer.bind_poses(paths, indices=tensor, scales=2, origins=np.zeros((1, 3)), offsets=(0, 0, 0, 0, 0, 0, 1))
writer.bind(paths, "points", wp.types.vector(5, float), [3]).resize(array)
writer.bind(paths, "size", float)
writer.set(paths, "file", Path("a")); writer.set(paths, "size", each=array); writer.set(paths, "size", value=0)
split_tiles(array, tensor, scale=1 / np.ones(3), offset=(0, 0.5, 1), background=1)
with map_attribute_for_warp_writes(raw, device, wp.mat44d) as mapped: mapped.zero_()
with map_render_var_for_warp_reads(var, device, tensor="depth") as image: image.zero_()
with map_render_var_for_warp_reads(var, device, tensor=["a", "b"]) as (first, second): second.zero_()
assert_type(WarpDeviceMixin().warp_device, wp.Device)
"""
WRONG = """
map_attribute_for_warp_writes(device, binding)
map_attribute_for_warp_writes(binding, wp.mat44d, device)
map_attribute_for_warp_writes(binding, "cuda:0")
map_attribute_for_warp_writes(writer, device)
map_attribute_for_warp_writes(var, device)
map_attribute_for_warp_writes(binding, device, "mat44d")
write_attribute_from_warp(array, binding, device)
write_attribute_from_warp(binding, device, array)
write_attribute_from_warp(writer, array, device)
write_attribute_from_warp(binding, [1.0], device)
map_render_var_for_warp_reads(device, var)
map_render_var_for_warp_reads(binding, device)
map_render_var_for_warp_reads(var, "cpu")
map_render_var_for_warp_reads(var, device).__enter__().no_such_method()
BufferedBinding(binding, device, count=1)
StageWriter(device, stage)
StageWriter(stage, "cuda:0")
read_attribute(writer, paths, "size", device)
stream_handle("cuda:0")
renderer_config("cuda:0")
resolve_device(None)
poses_to_matrices(array, array, quaternion_order="wzyx")
poses_to_matrices(array, binding)
poses_to_matrices(array, array, scales=2.0)
writer.bind_poses(paths, quaternion_order="wzyx")
writer.bind_poses(paths, scales="usd")
writer.bind("omni:xform", paths, wp.mat44d)
writer.set(paths, "visibility")
writer.set(paths, "size", 1, each=[1])
split_tiles(array, device)
"""


def test_mypy_rejects_each_mistake_and_accepts_correct_code_and_the_docs_examples(tmp_path):
    files = {f"page_{page.id.replace('-', '_')}": page.values[0] for page in scripts()}
    files |= {"right": SET_UP + RIGHT, "wrong": SET_UP + WRONG}
    for name, code in files.items():
        (tmp_path / f"{name}.py").write_text(code, "utf-8")
    options = ["--check-untyped-defs", "--ignore-missing-imports", "--cache-dir", ROOT / ".mypy_cache" / "outside"]
    done = python("-m", "mypy", *options, ".", cwd=tmp_path)
    found = re.findall(r"^(.*)\.py:(\d+): error", done.stdout, re.MULTILINE)
    refused = {(name, files[name].splitlines()[int(line) - 1]) for name, line in found}
    assert refused == {("wrong", line) for line in WRONG.strip().splitlines()}, story(done)
