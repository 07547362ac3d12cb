"""The simulation reports stale graph replays, and writes to a binding's array after its block has ended."""

import logging

import pytest
import warp as wp

from ovrtx_device import BufferedBinding, map_attribute_for_warp_writes, write_attribute_from_warp
from ovrtx_device.graphs import CapturedFill, CapturedRead
from ovrtx_device.testing import simulated_gpus
from tests.support import needs
from tests.testing import kernels
from tests.testing.simulation.streams import raises

needs_cuda_bindings = needs("cuda", "cuda-bindings")


def unwatched(function):
    """Hide ``function`` in a logger, whose attributes the graphs' change detection does not inspect."""
    hiding_place = logging.Logger("unwatched")
    hiding_place.function = function
    return lambda *arguments: hiding_place.function(*arguments)


STALE = {
    "argument 'value' has changed": lambda out, next_one: wp.launch(kernels.fill, 4, [out, float(next_one())]),
    "dimensions has changed": lambda out, next_one: wp.launch(kernels.fill, next_one(), [out, 1.0]),
    "argument 'out' has changed": lambda out, next_one: wp.launch(kernels.fill, 1, [out[next_one() :], 1.0]),
    "in a fill, a value has changed": lambda out, next_one: out.fill_(float(next_one())),
    "in a fill, the memory has changed": lambda out, next_one: out[next_one() :: 3][:1].fill_(1.0),
    "has nothing more where .* a fill": lambda out, next_one: [out.zero_() for _ in range(next_one())],
    "has a fill where .* nothing more": lambda out, next_one: [out.zero_() for _ in range(3 - next_one())],
    "has a fill where .* kernel double": lambda out, next_one: (
        out.zero_() if next_one() == 1 else wp.launch(kernels.double, 4, [out])
    ),
}


@pytest.mark.parametrize("stable", [True, False])
@pytest.mark.parametrize("changes", [True, False])
@pytest.mark.parametrize("difference", STALE)
def test_a_replay_that_differs_from_its_function_is_stale(difference, changes, stable):
    next_one, function = unwatched(iter([1, 1, 1 + changes]).__next__), STALE[difference]
    with raises(changes and f"Stale replay: .*{difference}"), simulated_gpus(2) as gpus:
        out = wp.zeros(4, device="cuda:1")
        with CapturedFill(lambda out: function(out, next_one), gpus.devices[1], stable=stable) as fill:
            for _ in range(3):
                fill(out)
            assert (fill.counts.captures, fill.counts.replays) == (1, 3)


def test_a_change_inside_a_conditional_body_is_stale():
    with raises("Stale replay"), simulated_gpus() as gpus:
        next_one, condition, out = unwatched(iter([1.0, 2.0]).__next__), wp.ones(1, dtype=int), wp.zeros(1)
        fill = CapturedFill(lambda out: wp.capture_if(condition, lambda: out.fill_(next_one())), gpus.devices[0])
        fill(out)
        fill(out)


def test_an_array_allocated_in_a_capture_is_not_stale_and_holds_the_replays_results():
    made = []
    keep = unwatched(made.append)

    def function(out):
        keep(scratch := wp.full(4, 2.0))
        wp.launch(kernels.add_one, 4, [scratch, out])

    with simulated_gpus() as gpus, CapturedFill(function, gpus.devices[0]) as fill:
        out = wp.zeros(4)
        for _ in range(3):
            fill(out)
        assert (out.numpy()[0], made[-1].numpy()[0], fill.counts.captures) == (3, 2, 1)


@needs_cuda_bindings
def test_a_graphs_copy_is_retargeted():
    with simulated_gpus(2) as gpus, CapturedFill(lambda out: out.fill_(5.0), gpus.devices[1]) as fill:
        outs = [wp.zeros(4, device="cuda:1") for _ in range(3)]
        for count, out in enumerate(outs, 1):
            fill(out)
            assert [one.numpy()[0] for one in outs] == [5] * count + [0] * (3 - count)
        assert (fill.counts.captures, fill.counts.retargets, fill.counts.rebuilds) == (1, 2, 0)


@needs_cuda_bindings
def test_a_copy_that_moves_to_the_host_is_rebuilt():
    with simulated_gpus() as gpus:
        out, sources = wp.zeros(4), [wp.full(4, 1.0), wp.full(4, 2.0, device="cpu", pinned=True)]
        with CapturedRead(lambda source: wp.launch(kernels.add_one, 4, [source, out]), gpus.devices[0]) as read:
            for expected, source in enumerate(sources, 2):
                read(source)
                assert out.numpy()[0] == expected
            assert read.counts.rebuilds == 1


@needs_cuda_bindings
def test_a_retargeted_copy_is_checked_at_its_new_address():
    with raises("Race"), simulated_gpus() as gpus, CapturedFill(lambda out: out.fill_(5.0), gpus.devices[0]) as fill:
        outs, side = [wp.zeros(4), wp.zeros(4)], gpus.non_blocking_stream(0)
        fill(outs[0])
        wp.synchronize()
        wp.launch(kernels.fill, 4, [outs[1], 1.0], stream=side)
        fill(outs[1])


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.parametrize(
    ("use", "fault"),
    [
        (lambda out: out.fill_(2.0), "Used after its block"),
        (lambda out: wp.launch(kernels.fill, 1, [out[1:], 2.0]), "Used after its block"),
        (lambda out: wp.launch(kernels.add_natively, 1, [out, out]), "Used after its block"),
        (lambda out: out.numpy(), None),
    ],
)
def test_a_bindings_array_may_not_be_written_after_its_block(raw, slots, use, fault):
    with raises(fault), simulated_gpus() as gpus:
        device = gpus.devices[0]
        with BufferedBinding(raw, device, dtype=float, count=2, slots=slots) as binding:
            for _ in range(3):
                write_attribute_from_warp(binding, wp.ones(2), device, wait=False)
                with map_attribute_for_warp_writes(binding, device) as out:
                    out.fill_(1.0)
            use(out)


def test_an_earlier_array_may_not_be_written_in_a_later_block(raw):
    with raises("Used after its block"), simulated_gpus() as gpus:
        binding = BufferedBinding(raw, gpus.devices[0], dtype=float, count=2, slots=2)
        with map_attribute_for_warp_writes(binding, gpus.devices[0]) as earlier:
            earlier.fill_(1.0)
        with map_attribute_for_warp_writes(binding, gpus.devices[0]):
            earlier.fill_(2.0)
