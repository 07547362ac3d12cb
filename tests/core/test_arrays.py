"""The checked DLPack import, against descriptors built by hand."""

import ctypes
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from ovrtx_device import map_attribute_for_warp_writes, map_render_var_for_warp_reads

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_NAME = b"dltensor"


class Managed(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("shape", "strides")),
        ("byte_offset", ctypes.c_uint64),
        *((name, ctypes.c_void_p) for name in ("context", "deleter")),
    )


class Tensor:
    """Describes the doubles 0, 1, 2... in any way that DLPack allows."""

    def __init__(self, shape, strides=None, lanes=1, offset=0, code=2, device_type=1):
        self.values = np.arange(256, dtype=np.float64)
        self.axes = [None if axes is None else (ctypes.c_int64 * len(axes))(*axes) for axes in (shape, strides)]
        self.managed = Managed(self.values.ctypes.data, device_type, 0, len(shape), code, 64, lanes, *self.axes, offset)

    def __dlpack__(self, stream=None):
        return _new_capsule(ctypes.addressof(self.managed), _NAME, None)

    def __dlpack_device__(self):
        return self.managed.device_type, 0


def seen(tensor, dtype=None):
    binding = SimpleNamespace(map=lambda device: SimpleNamespace(tensor=tensor, unmap=lambda: None))
    with map_attribute_for_warp_writes(binding, wp.get_device("cpu"), dtype) as array:
        return array


NUMBERS = np.arange(256.0)


@pytest.mark.parametrize(
    ("tensor", "dtype", "expected"),
    [
        (Tensor((2, 4, 4)), wp.mat44d, NUMBERS[:32].reshape(2, 4, 4)),
        (Tensor((2, 4, 4)), None, NUMBERS[:32].reshape(2, 4, 4)),
        (Tensor((2, 4, 4)), wp.vec4d, NUMBERS[:32].reshape(2, 4, 4)),
        (Tensor((2, 16)), wp.mat44d, NUMBERS[:32].reshape(2, 4, 4)),
        (Tensor((2, 4, 4), offset=128), wp.mat44d, NUMBERS[16:48].reshape(2, 4, 4)),
        (Tensor((2,), lanes=16), wp.mat44d, NUMBERS[:32].reshape(2, 4, 4)),
        (Tensor((2,), (1,), lanes=16), wp.mat44d, NUMBERS[:32].reshape(2, 4, 4)),
        (Tensor((2,), (2,), lanes=3, offset=8), None, [[1, 2, 3], [7, 8, 9]]),
        (Tensor((2,), (2,), lanes=3), wp.vec3d, [[0, 1, 2], [6, 7, 8]]),
        (Tensor((2, 3), (1, 2)), None, [[0, 2, 4], [1, 3, 5]]),
        (Tensor((3,), (-1,), offset=16), None, [2, 1, 0]),
        (Tensor((1, 3), (77, 1)), wp.vec3d, [[0, 1, 2]]),
        (Tensor((0, 3)), wp.vec3d, np.zeros((0, 3))),
        (Tensor((), offset=8), None, [1]),
    ],
)
def test_the_import_honours_offsets_lanes_and_strides(tensor, dtype, expected):
    array = seen(tensor, dtype)
    assert array.dtype is (dtype or wp.float64)
    assert np.array_equal(array.numpy(), expected)


@pytest.mark.parametrize(
    ("tensor", "dtype", "error", "said"),
    [
        (Tensor((2, 4, 4)), wp.mat44f, TypeError, r"mat44f, found float64 with shape \(2, 4, 4\)"),
        (Tensor((2, 4)), wp.vec3d, TypeError, r"vec3d, found float64 with shape \(2, 4\)"),
        (Tensor((4,)), wp.mat44d, TypeError, "mat44d, found float64"),
        (Tensor((2,)), wp.int64, TypeError, "int64, found float64"),
        (Tensor((2, 3), (1, 2)), wp.vec3d, ValueError, "side by side"),
        (Tensor((1, 1, 1, 1, 2)), None, ValueError, "at most 4 axes"),
        (Tensor((2,), code=5), None, TypeError, "type code 5"),
        (Tensor((2,), device_type=7), None, TypeError, "device type 7"),
        (Tensor((2,)), np.float64, TypeError, "a Warp scalar"),
        (Tensor((2,)), "mat44d", TypeError, "a Warp scalar"),
        ([1.0], None, TypeError, "found list"),
    ],
)
def test_what_cannot_be_viewed_is_refused(tensor, dtype, error, said):
    with pytest.raises(error, match=said):
        seen(tensor, dtype)


def test_a_second_import_of_a_layout_equals_an_array_that_warp_makes():
    first, second = (np.zeros((2, 3), np.float32) for _ in range(2))
    seen(first, wp.vec3f).fill_(wp.vec3f(1.0))
    made = wp.array(ptr=second.ctypes.data, dtype=wp.vec3f, shape=(2,), device="cpu")
    assert vars(seen(second, wp.vec3f)) | {"_ref": None} == vars(made)


def test_the_view_shares_the_memory_and_keeps_it_alive():
    values = np.zeros((2, 3), np.float32)
    array, alive = seen(values, wp.vec3f), weakref.ref(values)
    array.fill_(wp.vec3f(7.0))
    assert (values == 7).all()
    del values
    gc.collect()
    assert alive() is not None
    del array
    assert alive() is None


class Lidar(dict):
    def map(self, device):
        return self

    def unmap(self):
        self.unmaps = getattr(self, "unmaps", 0) + 1


def test_the_tensors_of_an_output_are_selected_by_name(cpu):
    output = Lidar(Coordinates=np.ones((5, 3), np.float32), Counts=np.array([5], np.int32))
    with map_render_var_for_warp_reads(output, cpu, wp.vec3f, tensor="Coordinates") as array:
        assert (array.dtype, array.shape) == (wp.vec3f, (5,))
    with map_render_var_for_warp_reads(output, cpu, tensor=["Counts", "Coordinates"]) as (counts, coordinates):
        assert (counts.numpy().tolist(), coordinates.shape) == ([5], (5, 3))
    for tensor in (None, "counts"):
        with (
            pytest.raises(ValueError, match=r"\['Coordinates', 'Counts'\]"),
            map_render_var_for_warp_reads(output, cpu, tensor=tensor),
        ):
            pass
    assert output.unmaps == 4
