"""Native snippets written for CUDA either give CUDA's results or raise ``NotModelledError``."""

import numpy as np
import pytest
import warp as wp

from ovrtx_device.testing import NotModelledError, simulated_gpus
from ovrtx_device.testing._simulation.kernels import _RUNS_BLOCKS

EXCHANGE = "#if defined(__CUDA_ARCH__)\nreturn {};\n#else\nreturn x;\n#endif\n"


def run(snippet, threads=None):
    """Run ``snippet`` on each thread's index. With ``threads``, launch one block of that size as a tile kernel."""

    @wp.func_native(snippet)
    def native(x: float) -> float: ...

    @wp.kernel(module="unique", enable_backward=False)
    def plain(out: wp.array[float]):
        out[wp.tid()] = native(float(wp.tid()))

    @wp.kernel(module="unique", enable_backward=False)
    def tiled(out: wp.array[float]):
        _, thread = wp.tid()
        wp.tile_store(out, wp.tile(native(float(thread))))

    with simulated_gpus():
        out = wp.zeros(threads or 4)
        wp.launch_tiled(tiled, dim=1, inputs=[out], block_dim=threads) if threads else wp.launch(plain, 4, [out])
        return out.numpy().tolist()


def test_a_snippet_can_use_cudas_vector_types():
    assert run("return make_float4(x, x, x, 2 * x).w + make_int2(1, 2).x;") == [1, 3, 5, 7]


def test_a_cuda_only_snippet_is_never_modelled_and_a_broken_one_fails_to_build():
    for _ in range(2):
        with pytest.raises(NotModelledError, match="compiles only for CUDA"):
            run("return __fdiv_rn(x, 2.0f);")
    with pytest.raises(Exception, match="CUDA kernel build failed"):
        run("return no_such_function(x);")


@pytest.mark.skipif(not _RUNS_BLOCKS, reason="this Warp has one thread a block")
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("__shfl_sync(0xffffffff, x, 3)", [3] * 32),
        ("__shfl_xor_sync(0xffffffff, x, 1)", np.arange(32) ^ 1),
        ("__shfl_down_sync(0xffffffff, x, 2)", [*range(2, 32), 30, 31]),
        ("__shfl_up_sync(0xffffffff, x, 2)", [0, 1, *range(30)]),
    ],
)
def test_shuffles_exchange_values_in_a_block_of_one_warp(call, expected):
    assert run(EXCHANGE.format(call), 32) == list(expected)


@pytest.mark.parametrize(("call", "threads"), [("__shfl_sync(0xffffffff, x, 3)", 64), ("__ballot_sync(3, x)", 32)])
def test_any_other_exchange_between_threads_is_not_modelled(call, threads):
    with pytest.raises(NotModelledError):
        run(EXCHANGE.format(call), threads)
