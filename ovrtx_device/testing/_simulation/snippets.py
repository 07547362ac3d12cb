"""Compiles ``wp.func_native`` snippets written for CUDA in a CPU build, by emulating vector types and shuffles."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import warp as wp
from warp._src import codegen, context

from ovrtx_device.testing._intercept.patching import Patches
from ovrtx_device.testing._ordering.reports import Findings

_ARCH = 90
# Each CUDA-only module, and its hash when its CPU build failed.
_cuda_only: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


def _vector_type(name: str, scalar: str, length: int) -> str:
    """C++ source for one CUDA vector type.

    A macro renames the type, because Warp's own float4 needs more alignment than CPU tiles have.
    """
    kind, parts = f"{name}{length}", "xyzw"[:length]
    parameters = ", ".join(f"{scalar} {part}" for part in parts)
    return (
        f"#define {kind} simulated_{kind}\n"
        f"struct __attribute__((may_alias)) {kind} {{ {scalar} {', '.join(parts)}; }};\n"
        f"inline {kind} make_{kind}({parameters}) {{ return {{{', '.join(parts)}}}; }}\n"
    )


_SCALARS = {"float": "float", "double": "double", "int": "int", "uint": "unsigned", "uchar": "unsigned char"}
_VECTOR_TYPES = "".join(_vector_type(*scalar, length) for scalar in _SCALARS.items() for length in (2, 3, 4))

# A block's threads run one at a time on one CPU thread, each until its next barrier.
_SHUFFLES = """
#if WP_TILE_BLOCK_DIM > 1
template <typename T> T __shfl_sync(unsigned, T value, int lane) {
    static T lanes[WP_TILE_BLOCK_DIM];
    lanes[WP_TILE_THREAD_IDX] = value;
    WP_TILE_SYNC();
    value = lanes[(lane & 31) % WP_TILE_BLOCK_DIM];
    WP_TILE_SYNC();
    return value;
}
template <typename T> T __shfl_xor_sync(unsigned mask, T value, int bits) {
    return __shfl_sync(mask, value, WP_TILE_THREAD_IDX ^ bits);
}
template <typename T> T __shfl_down_sync(unsigned mask, T value, int delta) {
    return __shfl_sync(mask, value, WP_TILE_THREAD_IDX + (WP_TILE_THREAD_IDX + delta < 32) * delta);
}
template <typename T> T __shfl_up_sync(unsigned mask, T value, int delta) {
    return __shfl_sync(mask, value, WP_TILE_THREAD_IDX - (WP_TILE_THREAD_IDX >= delta) * delta);
}
#endif
"""
_WARP_SIZE = 32
_BETWEEN_THREADS = re.compile(r"__(shfl\w*|ballot|any|all|match_\w+|reduce_\w+)_sync|__shared__")
_ONE_SHUFFLE = re.compile(
    r"#if(?: defined\(__CUDA_ARCH__\)|def __CUDA_ARCH__)"
    r"(?=\s+return __shfl(_xor|_down|_up)?_sync\(0xffffffffu?,[^,;]+,[^,;]+\);\s+#else)",
    re.IGNORECASE,
)


def can_run_in_a_block(snippet: str, threads: int) -> bool:
    """Whether ``snippet`` can be simulated in a block of ``threads`` threads.

    A snippet's CPU branch is written for one thread, so it cannot replace a CUDA branch that exchanges values between
    threads. Only a single full-mask shuffle, in a block of at most one warp, is emulated.
    """
    return not _BETWEEN_THREADS.search(snippet) or (threads <= _WARP_SIZE and bool(_ONE_SHUFFLE.search(snippet)))


@contextlib.contextmanager
def _cuda_helpers(threads: int) -> Iterator[None]:
    """Add the CUDA emulation to CPU builds.

    Builds with several threads per block differ from Warp's own, so they use a separate cache directory.
    """
    generate, folder = context.ModuleBuilder.codegen, wp.config.kernel_cache_dir
    helpers = (_VECTOR_TYPES + _SHUFFLES).replace("{", "{{").replace("}", "}}")  # the header is a format string

    def with_shuffles(*args: Any, **kwargs: Any) -> str:
        return _ONE_SHUFFLE.sub("#if 1", generate(*args, **kwargs))

    with Patches() as patches:
        patches.replace(codegen, "cpu_module_header", lambda header: header + helpers)
        if threads > 1:
            patches.replace(wp.config, "kernel_cache_dir", lambda _: os.path.join(folder, "simulated-blocks"))
            patches.replace(context.ModuleBuilder, "codegen", lambda _: with_shuffles)
        yield


def build_for_cpu(module: Any, threads: int, load: Callable[..., Any], findings: Findings) -> Any:
    """Build ``module`` for the CPU.

    If it compiles only for CUDA, raise ``NotModelledError``. If it does not compile for CUDA either, raise the error
    that a real GPU would give.
    """
    if module not in _cuda_only or _cuda_only[module] != module.get_module_hash():
        try:
            with _cuda_helpers(threads):
                return load(module, "cpu", threads)
        except Exception as error:
            if "kernel build failed" not in str(error):
                raise
        with tempfile.TemporaryDirectory() as folder:
            wp.compile_aot_module(module, arch=_ARCH, module_dir=folder)
        _cuda_only[module] = module.get_module_hash()
    findings.not_modelled(f"the module {module.name}, which has native code that compiles only for CUDA")
