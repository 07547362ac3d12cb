"""``Patches`` wraps a library's functions with handlers, and restores the functions afterwards."""

import inspect
from unittest import mock

import pytest

from ovrtx_device.testing._intercept.patching import Depth, Patches


class Base:
    def inherited(self):
        return "inherited"


class Library(Base):
    def write(self, value, *, fence=None):
        return [value, fence]


def tagged(tag):
    return lambda call: [*call.run(), tag]


@pytest.mark.parametrize("inner_first", [False, True])
@pytest.mark.parametrize("left_first", ["outer", "inner"])
def test_handlers_run_by_depth_and_can_be_removed_in_any_order(inner_first, left_first):
    before, patches = dict(vars(Library)), {"outer": Patches(), "inner": Patches()}
    for name in sorted(patches, reverse=not inner_first):
        patches[name].intercept(Library, "write", Depth.TRANSPORT if name == "inner" else Depth.RECORDING, tagged(name))
    assert Library().write(1) == [1, None, "inner", "outer"]
    patches.pop(left_first).close()
    assert Library().write(1) == [1, None, *patches]
    patches.popitem()[1].close()
    assert vars(Library) == before


def test_a_changed_argument_reaches_the_library_but_not_outer_handlers():
    def outer(call):
        return call.run(), call["value"], call["fence"], call["placement"], call.receiver

    library, signature = Library(), inspect.signature(Library.write)
    with Patches() as patches:
        patches.intercept(Library, "write", Depth.WATCHING, outer)
        patches.intercept(Library, "write", Depth.TRANSPORT, lambda call: call.run(value=2, placement=3))
        assert library.write(value=1) == ([2, None], 1, None, None, library)
        assert inspect.signature(Library.write) == signature
        with pytest.raises(TypeError, match=r"Library\.write\(\) missing 1 required"):
            library.write()


def test_an_inherited_function_is_inherited_again_afterwards():
    with Patches() as patches:
        patches.intercept(Library, "inherited absent", Depth.WATCHING, lambda call: call.run().upper())
        assert (Library().inherited(), Base().inherited()) == ("INHERITED", "inherited")
    assert not {"inherited", "absent"} & set(vars(Library))


@pytest.mark.parametrize("stand_in", [mock.Mock(return_value=[5]), lambda *arguments: [5]])
def test_a_mocked_function_is_not_intercepted(stand_in):
    with mock.patch.object(Library, "write", stand_in), Patches() as patches:
        patches.intercept(Library, "write", Depth.WATCHING, tagged("handled"))
        assert Library().write(1) == [5]
