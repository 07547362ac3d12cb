"""The stand-in for a GPU that renderer authors' own tests use."""

from types import SimpleNamespace

import pytest

HANDLES = pytest.mark.parametrize(("handle", "sent"), [(0, 1), (None, 1), (99, 99)])


def gpu(handle=42, ordinal=1):
    return SimpleNamespace(ordinal=ordinal, stream=SimpleNamespace(cuda_stream=handle))
