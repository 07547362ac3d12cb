from unittest import mock

import pytest
import warp as wp
from hypothesis import given, settings
from hypothesis import strategies as st

from ovrtx_device import WarpDeviceMixin, gpus
from ovrtx_device.gpus import _survey
from ovrtx_device.gpus._identity import every_device
from ovrtx_device.testing import simulated_gpus
from tests.gpus.hosts import SOFTWARE, Card, answers, device, survey_of, with_mig


def test_a_masked_ordinal_leads_to_the_physical_gpu(host):
    host(answers(cuda=[5, 6], nvml=range(8), egl=range(8), vulkan=range(8)))
    assert gpus.identify(device(6, ordinal=1)) == gpus.Gpu(
        name="Model X",
        uuid=Card(6).uuid,
        pci_address="0000:a0:00.0",
        total_memory=56 * 2**30,
        mig=False,
        cuda=1,
        nvml=6,
        egl=6,
        vulkan=6,
        missing={},
    )


def test_ovrtx_gets_the_masked_ordinal_while_the_other_indices_stay_physical(host):
    host(answers(cuda=[5, 6], nvml=range(8), vulkan=range(8)))
    with simulated_gpus(2) as simulation:
        simulation.devices[1].uuid = Card(6).uuid
        renderer = WarpDeviceMixin()
        renderer.pin_device("cuda:1")
        assert (renderer.active_cuda_gpus, renderer.device_ids) == ("1", [1])
        assert gpus.identify(renderer.warp_device).vulkan == 6


@pytest.mark.parametrize("names_by", ["uuid", "cuda", "pci"])
def test_software_devices_count_in_the_egl_index(host, names_by):
    host(answers(cuda=[0, 1], egl=[SOFTWARE, 1, 0], egl_names_by=names_by))
    assert gpus.identify(device(0, ordinal=0)).egl == 2


@pytest.mark.parametrize("cuda", [[1, 2], [1, 2, 0]], ids=["masked", "reordered"])
def test_total_memory_comes_from_the_same_physical_gpu(host, cuda):
    host(answers(cuda=cuda, nvml=[0, 1, 2]))
    gpu = gpus.identify(device(1, ordinal=0))
    assert (gpu.nvml, gpu.total_memory) == (1, 16 * 2**30)


@pytest.mark.parametrize(
    ("egl", "cause"),
    [
        ([1], "EGL lists Model X, but not this GPU."),
        ([SOFTWARE], "NVIDIA's graphics driver did not load: EGL lists only software devices (llvmpipe)."),
        ([], "NVIDIA's graphics driver did not load: EGL lists no device."),
    ],
)
def test_a_gpu_that_egl_does_not_list_has_no_index_and_a_reason(host, egl, cause):
    host(answers(cuda=[0, 1], egl=egl))
    gpu = gpus.identify(device(0, ordinal=0))
    assert (gpu.egl, gpu.missing) == (None, {"egl": cause})


def test_a_broken_library_does_not_affect_the_other_indices(host):
    host(answers(cuda=[0]) | {"nvml": {"status": "crashed", "detail": "Segmentation fault"}})
    gpu = gpus.identify(device(0, ordinal=0))
    assert (gpu.nvml, gpu.egl, gpu.vulkan, gpu.pci_address) == (None, 0, 0, "0000:3a:00.0")
    assert gpu.missing == {"nvml": "NVML crashed: Segmentation fault."}


def test_changing_the_mask_after_cuda_started_does_not_change_the_match(host):
    host(answers(cuda=[1, 0], egl=[0, 1], egl_names_by="cuda"))  # the probes see the new mask; Warp kept the old one
    gpu = gpus.identify(device(0, ordinal=0))
    assert (gpu.cuda, gpu.egl) == (0, 0)


@pytest.mark.parametrize(
    "others",
    [
        [{"nvidia": False}],
        [{"uuid": Card(1).id.hex}],
        [{"cuda": 1}],
        [{}, {}],
    ],
    ids=["Mesa's entry for the card", "another UUID", "another ordinal", "two candidates"],
)
def test_a_pci_match_is_ignored_if_it_is_ambiguous_or_contradicted(host, others):
    entries = [{"index": index, "pci": "0000:3a:00.0"} | other for index, other in enumerate(others)]
    host(answers(cuda=[0, 1]) | {"egl": {"entries": entries}})
    assert gpus.identify(device(0, ordinal=0)).egl is None


@pytest.mark.parametrize("listed_as", [9, 1], ids=["itself", "its parent"])
def test_a_mig_instance_is_found(host, listed_as):
    host(with_mig(answers(cuda=[9], nvml=[0, 1], egl=[0, listed_as], vulkan=[listed_as]), parent=1, instance=9))
    gpu = gpus.identify(device(9, ordinal=0))
    assert (gpu.mig, gpu.nvml, gpu.egl, gpu.vulkan) == (True, 1, 1, 0)
    assert (gpu.total_memory, gpu.pci_address) == (5 * 2**30, "0000:4b:00.0")


@pytest.mark.parametrize("function", [gpus.identify, gpus.graphics_environment, gpus.check_gl_context])
def test_a_device_string_or_the_cpu_is_rejected(function):
    with pytest.raises(TypeError, match="resolve_device"):
        function("cuda:0")
    with pytest.raises(ValueError, match="Expected a CUDA device, found cpu"):
        function(wp.get_device("cpu"))


@st.composite
def shuffled_hosts(draw):
    cards = list(range(draw(st.integers(1, 8))))

    def graphics():
        listed = draw(st.permutations(cards))[draw(st.integers(0, 1)) :]
        return draw(st.permutations(listed + [SOFTWARE] * draw(st.integers(0, 2))))

    cuda = draw(st.permutations(cards))[: draw(st.integers(1, len(cards)))]
    return {"cuda": cuda, "nvml": draw(st.permutations(cards)), "egl": graphics(), "vulkan": graphics()}


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(shuffled_hosts(), st.sampled_from(["uuid", "cuda", "pci"]))
def test_every_index_leads_back_to_the_same_card(orders, names_by):
    survey = survey_of(answers(**orders, egl_names_by=names_by))
    with mock.patch.object(_survey, "survey", survey):
        for ordinal, number in enumerate(orders["cuda"]):
            gpu = gpus.identify(device(number, ordinal))
            expected = {api: order.index(number) if number in order else None for api, order in orders.items()}
            assert {api: getattr(gpu, api) for api in orders} == expected
            assert set(gpu.missing) == {api for api, index in expected.items() if index is None}

    table = every_device(survey(orders))
    for api, order in orders.items():
        rows = sorted((getattr(row, api), row.uuid) for row in table if getattr(row, api) is not None)
        assert [index for index, _ in rows] == list(range(len(order)))
        assert all(uuid == Card(order[index]).uuid for index, uuid in rows if uuid)
    assert sorted(row.uuid for row in table if row.uuid) == sorted(Card(number).uuid for number in orders["nvml"])


def test_identifying_a_gpu_does_not_touch_its_context(host):
    """Warp creates a device's context when its stream or its context is first read."""
    host(answers(cuda=[0]))
    untouched = mock.PropertyMock(side_effect=AssertionError("this would create a context"))
    with simulated_gpus(1) as simulation:
        gpu = simulation.devices[0]
        with mock.patch.multiple(type(gpu), stream=untouched, context=untouched):
            assert gpus.identify(gpu).cuda == 0
