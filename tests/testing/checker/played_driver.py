"""Feeds scripted CUDA driver calls to the checker's real callback, as CUPTI would, with no GPU."""

import contextlib
import ctypes
import itertools
from types import SimpleNamespace

from ovrtx_device.testing._checker import driver_calls

_NAMES = """
    cuStreamCreate cuStreamDestroy_v2 cuEventDestroy_v2 cuEventRecord cuEventRecordWithFlags cuStreamWaitEvent
    cuStreamWaitValue32_v2 cuStreamSynchronize cuStreamSynchronize_ptsz cuEventSynchronize cuCtxSynchronize_v2
    cuStreamQuery cuEventQuery cuLaunchHostFunc cuLaunchKernel cuLaunchKernel_ptsz cuLaunchKernelEx cuMemcpyAsync
    cuMemcpyDtoHAsync_v2 cuMemcpyDtoH_v2 cuMemcpyDtoD_v2 cuMemcpy2DAsync_v2 cuMemsetD32Async cuStreamBeginCapture_v2
    cuStreamEndCapture cuGraphCreate cuGraphAddKernelNode_v2 cuGraphAddChildGraphNode cuGraphInstantiateWithFlags
    cuGraphExecKernelNodeSetParams_v2 cuGraphDestroy cuGraphLaunch cuGraphAddNode_v2 cuGraphExecNodeSetParams
    cuMemFreeAsync
""".split()  # noqa: SIM905
_WORD, _WORDS, _INT = ctypes.c_uint64, ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_int)
_NON_BLOCKING = _INVALID_VALUE = 1


class _CallbackData(ctypes.Structure):
    _fields_ = (
        ("is_exit", ctypes.c_int),
        ("function_name", ctypes.c_char_p),
        *((name, ctypes.c_void_p) for name in ("parameters", "result")),
        ("kernel_name", ctypes.c_char_p),
        ("context", ctypes.c_void_p),
        ("context_id", ctypes.c_uint32),
        ("kept", ctypes.c_void_p),
    )


def _pack(values, kept):
    """The address of ``values`` as 8-byte words. A list among them becomes a pointer to its own words."""
    words = [_pack(value, kept) if isinstance(value, list) else value for value in values]
    kept.append((_WORD * max(len(words), 1))(*words))
    return ctypes.addressof(kept[-1])


class PlayedDriver:
    """Stands in for CUPTI. ``driver.cuEventRecord(event, stream)`` makes that call, as if from ``caller``."""

    def __init__(self, monkeypatch):
        self.caller, self.callback, self.capturing, self.host_functions = "CuPy", None, set(), []
        self._handles, self._sizes = itertools.count(1 << 20, 16), {}
        info = ctypes.CFUNCTYPE(ctypes.c_int, _WORD, _WORD, _WORDS, _WORDS)
        about_stream = ctypes.CFUNCTYPE(ctypes.c_int, _WORD, _INT)
        self.driver = SimpleNamespace(
            cuCtxGetDevice=ctypes.CFUNCTYPE(ctypes.c_int, _INT)(lambda gpu: self._answer(gpu, 0)),
            cuStreamIsCapturing=about_stream(lambda stream, out: self._answer(out, stream in self.capturing)),
            cuStreamGetFlags=about_stream(lambda stream, out: self._answer(out, _NON_BLOCKING)),
            cuLaunchHostFunc=ctypes.CFUNCTYPE(ctypes.c_int, _WORD, _WORD, _WORD)(self._queue_host_function),
            cuFuncGetParamInfo=info(lambda *_: _INVALID_VALUE),
            cuKernelGetParamInfo=info(self._parameter_info),
        )
        monkeypatch.setattr(driver_calls, "caller_in", lambda stack: self.caller)

    def names(self):
        return dict(enumerate(_NAMES, 1))

    @contextlib.contextmanager
    def subscribed(self, callback, numbers):
        assert sorted(numbers) == list(self.names())
        self.callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, _WORD, _WORD, ctypes.c_void_p)(callback)
        try:
            yield
        finally:
            self.callback = None

    def __getattr__(self, name):
        return lambda *parameters, result=0: self._play(_NAMES.index(name) + 1, parameters, result)

    def handle(self):
        return next(self._handles)

    def kernel(self, *arguments):
        """The handle of a kernel, and the words that point to its arguments. A list is a struct."""
        structs, handle = [each if isinstance(each, list) else [each] for each in arguments], self.handle()
        self._sizes[handle] = [8 * len(struct) for struct in structs]
        return handle, structs

    def launch(self, stream, *arguments):
        handle, pointers = self.kernel(*arguments)
        self.cuLaunchKernel(handle, 1, 1, 1, 1, stream, pointers, 0)

    def run_host_functions(self):
        while self.host_functions:
            function, argument = self.host_functions.pop(0)
            ctypes.CFUNCTYPE(None, _WORD)(function)(argument)

    def _play(self, number, parameters, result):
        kept, status, correlation = [], ctypes.c_int(result), _WORD()
        data = _CallbackData(0, b"", _pack(parameters, kept), ctypes.addressof(status), b"saxpy")
        data.kept = ctypes.addressof(correlation)
        for data.is_exit in (0, 1):
            self.callback(None, 1, number, ctypes.addressof(data))

    def _answer(self, out, value):
        out[0] = value
        return 0

    def _queue_host_function(self, stream, function, argument):
        self.host_functions.append((function, argument))
        return 0

    def _parameter_info(self, kernel, index, offset, size):
        sizes = self._sizes.get(kernel, [])
        return self._answer(size, sizes[index]) if index < len(sizes) else _INVALID_VALUE
