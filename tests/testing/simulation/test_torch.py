"""torch tensors share the memory of a simulated GPU, and their operators are checked for races."""

import gc
import importlib.util

import pytest
import warp as wp

from ovrtx_device import split_tiles
from ovrtx_device.testing import NotModelledError, simulated_gpus
from tests.testing import kernels
from tests.testing.simulation.streams import on, raises, two_streams

pytestmark = pytest.mark.torch
if importlib.util.find_spec("torch"):
    import torch


def test_a_tensor_shares_its_arrays_memory_and_device():
    with simulated_gpus(2):
        array = wp.array([[1, 2, 3], [4, 5, 6]], dtype=wp.vec3, device="cuda:1")
        tensor = wp.to_torch(array)
        assert (str(tensor.device), tensor.is_cuda, tensor.data_ptr()) == ("cuda:1", True, array.ptr)
        tensor[1] += 1
        assert array.numpy().tolist() == tensor.tolist() == [[1, 2, 3], [5, 6, 7]]
        assert type(tensor.cpu()) is type(tensor.to("cpu")) is torch.Tensor
        assert "device='cuda:1'" in repr(tensor)
        with pytest.raises(TypeError, match=r"Call \.cpu\(\) first"):
            tensor.numpy()


def test_from_torch_of_a_view_keeps_the_memory_alive():
    with simulated_gpus(2):
        tensor = wp.to_torch(wp.full((2, 2), 0x04030201, dtype=wp.uint32, device="cuda:1"))
        colours = wp.from_torch(tensor.view(torch.uint8).reshape(2, 2, 4), dtype=wp.uint8)
        del tensor
        gc.collect()
        assert (colours.device.alias, colours.numpy()[1, 1].tolist()) == ("cuda:1", [1, 2, 3, 4])


def test_the_results_of_operators_are_on_the_same_gpu():
    with simulated_gpus(2):
        tensor = wp.to_torch(wp.array([1.0, 2.0], dtype=float, device="cuda:1"))
        result, out = torch.cat([tensor * 2, tensor.to(torch.int32).float()]), wp.zeros(4, device="cuda:1")
        wp.launch(kernels.add_one, 4, [result, out], device="cuda:1")
        assert out.numpy().tolist() == wp.from_torch(result + 1).numpy().tolist() == [3, 5, 2, 3]
        assert (result.sum().item(), result[result > 2].tolist(), result[:0].abs().shape) == (9, [4], (0,))


def test_gradients_reach_the_array():
    with simulated_gpus():
        array = wp.array([1.0, 3.0], dtype=float, requires_grad=True)
        (wp.to_torch(array) ** 2).sum().backward()
        assert array.grad.numpy().tolist() == [2, 6]


@pytest.mark.parametrize(
    ("use", "fault"),
    [
        (lambda tensor: tensor.sum(), "read by torch's sum on the default stream"),
        (lambda tensor: tensor.cpu(), "read by torch's"),
        (lambda tensor: tensor.zero_(), "written by torch's zero_"),
        (lambda tensor: tensor[4:].zero_(), None),
        (lambda tensor: tensor.view(torch.int32).reshape(2, 4).shape, None),
    ],
)
def test_operators_are_work_on_the_default_stream(use, fault):
    with two_streams(fault) as (first, _, a, _):
        wp.launch(kernels.fill, 4, [a, 1.0], stream=first)
        use(wp.to_torch(a))
        wp.synchronize()


@pytest.mark.parametrize(
    ("use", "blocks"),
    [
        (lambda tensor: tensor + 1, False),
        (lambda tensor: tensor[0].item(), True),
        (lambda tensor: tensor.cpu(), True),
        (lambda tensor: tensor.nonzero(), True),
        (lambda tensor: torch.zeros(8).copy_(tensor), True),
    ],
)
def test_operators_that_return_data_to_the_host_synchronize(use, blocks):
    with two_streams(None if blocks else "Race") as (first, _, a, _):
        use(wp.to_torch(a))
        wp.launch(kernels.fill, 8, [a, 1.0], stream=first)
        wp.synchronize()


def test_a_result_is_written_on_the_default_stream():
    with two_streams("written by torch's add") as (first, _, a, b):
        wp.copy(b, wp.from_torch(wp.to_torch(a) + 1), stream=first)


@pytest.mark.parametrize("other", [lambda: torch.ones(4), lambda: wp.to_torch(wp.ones(4, device="cuda:1"))])
def test_mixing_tensors_of_two_devices_is_reported(other):
    with raises("Wrong device"), simulated_gpus(2):
        wp.to_torch(wp.ones(4)) + other()


def test_only_a_subscript_may_be_on_the_cpu():
    with raises("Wrong device: .*index_add"), simulated_gpus():
        tensor, rows = wp.to_torch(wp.ones(4)), torch.tensor([0, 2])
        tensor[rows] = tensor[rows] + 1
        tensor.index_add_(0, rows.to(tensor.device), torch.ones(2))


@pytest.mark.parametrize(
    "use", [lambda tensor: __import__("torch").cuda.current_device(), lambda tensor: tensor.unsqueeze_(0)]
)
def test_torch_cuda_calls_and_in_place_reshapes_are_not_modelled(use):
    with simulated_gpus(2), pytest.raises(NotModelledError):
        use(wp.to_torch(wp.ones(4)))


@pytest.mark.parametrize("ordered", [True, False])
def test_dlpack_orders_the_consumers_stream(ordered):
    with two_streams(None if ordered else "Race") as (first, _, a, b):
        tensor = wp.to_torch(a).add_(2)
        with on(first):
            wp.copy(b, wp.from_dlpack(tensor if ordered else tensor.__dlpack__(stream=-1)))
        wp.synchronize()
        assert b.numpy()[0] == 2


def test_split_tiles_accepts_a_simulated_tensor():
    with simulated_gpus(2):
        tiled = wp.array([[[1], [2]]], dtype=float, device="cuda:1")
        out = wp.to_torch(wp.zeros((2, 1, 1, 1), device="cuda:1"))
        split_tiles(tiled, out)
        wp.synchronize()
        assert out.flatten().tolist() == [1, 2]


def test_an_operator_cannot_be_captured():
    with raises("Forbidden during a graph capture"), simulated_gpus():
        tensor = wp.to_torch(wp.ones(4))
        with wp.ScopedCapture():
            tensor.add_(1)


def test_an_array_on_the_cpu_gives_a_plain_tensor():
    with simulated_gpus():
        assert type(wp.to_torch(wp.ones(4, device="cpu"))) is torch.Tensor


def test_using_a_tensor_after_its_simulation_raises():
    with simulated_gpus():
        tensor = wp.to_torch(wp.ones(4))
    with pytest.raises(RuntimeError, match="simulation has ended"):
        tensor.sum()
