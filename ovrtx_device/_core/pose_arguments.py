"""Checks the arguments of the pose kernel, and views each as the table that the kernel takes."""

from __future__ import annotations

import ctypes
import math
from typing import Any, NamedTuple

import warp as wp

from ovrtx_device._core.arrays import (
    Axis,
    element,
    merge_axes,
    name_of,
    require_32_bit_strides,
    scalar_layout,
    size_of,
    view_of,
)
from ovrtx_device._core.device import DeviceAdapter
from ovrtx_device._core.pose_kernel import TABLES, Variant, pose_kernel
from ovrtx_device._core.warp_internals import new_pinned_integer, point_launch_at, set_owner

POSES, POSITIONS, ORIENTATIONS = "the poses", "the positions", "the orientations"
STRETCHES, SCALE_ROWS = "stretches", "scale_rows"  # only a PoseBinding passes these

Shape = tuple[int, ...]


class _Form(NamedTuple):
    """What an argument may hold. Each of ``shapes`` is that of one item, after any leading axes."""

    wanted: str
    shapes: tuple[Shape, ...]
    scalars: tuple[Any, ...] = (wp.float32, wp.float64)


_FORMS = {
    POSES: _Form("wp.transform values or rows of 7 numbers", ((7,),)),
    POSITIONS: _Form("rows of 3 numbers", ((3,),)),
    ORIENTATIONS: _Form("quaternions or 3 by 3 rotation matrices", ((4,), (3, 3), (9,))),
    "scales": _Form("single numbers or rows of 3", ((3,), ())),
    "origins": _Form("rows of 3 numbers", ((3,),)),
    "offsets": _Form("wp.transform values or rows of 7 numbers", ((7,),)),
    "indices": _Form("single integers", ((),), (wp.int32, wp.uint32, wp.int64, wp.uint64)),
    "out": _Form("wp.mat44d values or 4 by 4 matrices", ((4, 4), (16,)), (wp.float64,)),
    STRETCHES: _Form("rows of 9 numbers", ((9,),)),
    SCALE_ROWS: _Form("single integers", ((),), (wp.int32,)),
}


class PoseOptions(NamedTuple):
    """What a launch depends on besides its arrays."""

    is_w_first: bool
    least_poses: int = 0
    """How many poses a binding's ``indices`` need."""
    scale_count: int = 0
    """If not 0, there must be this many scales: one for each of a binding's prims, whether or not it has a body."""


_BY_ORDER = {"xyzw": PoseOptions(is_w_first=False), "wxyz": PoseOptions(is_w_first=True)}


def options_for(quaternion_order: object) -> PoseOptions:
    if isinstance(quaternion_order, str) and quaternion_order in _BY_ORDER:
        return _BY_ORDER[quaternion_order]
    raise ValueError(
        f"Expected quaternion_order to be 'xyzw', as in Warp, or 'wxyz', as in MuJoCo; found {quaternion_order!r}."
    )


def leading_shape(what: str, shape: Shape, dtype: Any, count: int | None = None, each: str = "") -> Shape:
    """The shape of the leading axes, which index the items. ``dtype`` is a Warp type, or ``None`` for a NumPy array.

    If ``count`` is given, there must be that many items. ``each`` names what an item belongs to, for the error message.
    """
    form, inner = _FORMS[what], () if dtype is None else element(dtype)[1]
    axes = shape + inner
    fitting = [
        axes[: len(axes) - len(item)]
        for item in form.shapes
        if len(inner) <= len(item) <= len(axes) and axes[len(axes) - len(item) :] == item
    ]
    found = f"shape {shape}" if dtype is None else f"{name_of(dtype)} in shape {shape}"
    if not fitting:
        raise TypeError(f"Expected {what} to be {form.wanted}, found {found}. Slice or reshape it.")
    for leading in fitting:
        if count is None or math.prod(leading) == count:
            return leading
    raise ValueError(
        f"Expected {what} to have {count} rows, one for each {each}; found {math.prod(fitting[0])} ({found}). "
        "Nothing is broadcast, so repeat the rows that are shared."
    )


class _Argument:
    """One checked array. ``rows`` holds the three axes that index its items, and ``item`` the axes within an item."""

    def __init__(self, arrays: dict[str, wp.array], what: str, count: int | None = None, each: str = "") -> None:
        self.what, self.array, scalars = what, arrays[what], _FORMS[what].scalars
        self.scalar, shape, strides = scalar_layout(self.array)
        if self.scalar not in scalars:
            wanted = "wp.mat44d or float64" if what == "out" else " or ".join(map(name_of, scalars))
            raise TypeError(f"Expected {what} to hold {wanted}, found {name_of(self.array.dtype)}. Convert it.")
        self.leading = leading_shape(what, self.array.shape, self.array.dtype, count, each)
        self.count, axes = math.prod(self.leading), list(zip(shape, strides, strict=True))
        rows, self.item = merge_axes(axes[: len(self.leading)]), axes[len(self.leading) :]
        if len(rows) > 3:
            raise ValueError(
                f"Expected {what} to be sliced along at most 3 leading axes, found shape {shape} with byte strides "
                f"{strides}. Call .contiguous() on it."
            )
        self.rows = [(1, 0)] * (3 - len(rows)) + rows

    def table(self, first: int = 0, count: int | None = None) -> _Table:
        """A table of ``count`` columns from column ``first``, for an argument whose items are scalars or vectors."""
        length, stride = self.item[0] if self.item else (1, size_of(self.scalar))
        return _Table(self, self.scalar, [*self.rows, (count or length, stride)], first * stride)

    def matrix_column(self, column: int) -> _Table:
        across = self.item[-1][1]
        down = self.item[0][1] if len(self.item) == 2 else 3 * across
        return _Table(self, self.scalar, [*self.rows, (3, down)], column * across)


class _Table(NamedTuple):
    """A view that starts ``start`` bytes into an argument."""

    argument: _Argument
    dtype: Any
    axes: list[Axis]
    start: int = 0

    def view(self) -> wp.array:
        view = view_of(self.argument.array, self.dtype, *zip(*self.axes, strict=True), self.start)  # type: ignore[call-arg,arg-type]
        require_32_bit_strides(view, self.argument.what)
        return view


class PoseLaunch:
    """A recorded launch of the pose kernel for the layouts of ``arrays``, whose keys are the names used in errors."""

    def __init__(self, adapter: DeviceAdapter, arrays: dict[str, wp.array], options: PoseOptions, owning: bool) -> None:
        out = _Argument(arrays, "out")
        tables = _pose_tables(arrays, out.count, options) | _tables_by_matrix(arrays, out.count, options)
        if merge_axes(out.item) != [(16, 8)]:
            raise ValueError("Expected the 16 numbers of each matrix of out side by side. Call .contiguous() on it.")
        tables["out"] = _Table(out, wp.mat44d, out.rows)
        self._launch: wp.Launch | None = None
        self._places: list[tuple[int, int, int]] = []  # a kernel parameter, the array that it views, and the offset
        self._addresses: list[int] = []
        if not out.count:
            return
        if "indices" in arrays and adapter.bad_index is None:
            adapter.bad_index = new_pinned_integer(out.array.device)
        bad_index = wp.uint64(0 if adapter.bad_index is None else ctypes.addressof(adapter.bad_index))

        views: list[wp.array | None] = [None] * len(TABLES)
        for name, table in tables.items():
            views[TABLES.index(name)] = view = table.view()
            self._places.append((TABLES.index(name), list(arrays).index(table.argument.what), table.start))
            if not owning:
                set_owner(view, None)
        variant = Variant(
            scalars=tuple(tables[name].dtype if name in tables else wp.float32 for name in TABLES),
            widths=tuple(tables[name].axes[3][0] if name in tables.keys() - {"out"} else 0 for name in TABLES),
            strided=frozenset(name for name, table in tables.items() if table.axes[1][0] != 1),
            is_w_first=options.is_w_first,
        )
        kernel = pose_kernel(variant)
        self._launch = wp.launch(kernel, out.count, [*views, bad_index], device=out.array.device, record_cmd=True)

    def launch(self, addresses: list[int]) -> None:
        if (launch := self._launch) is not None:
            if addresses != self._addresses:
                for parameter, array, start in self._places:
                    point_launch_at(launch, parameter, addresses[array] + start)
                self._addresses = addresses
            launch.launch()


def _pose_tables(arrays: dict[str, wp.array], matrices: int, options: PoseOptions) -> dict[str, _Table]:
    positions = _Argument(arrays, POSES if POSES in arrays else POSITIONS)
    if "indices" not in arrays and positions.count != matrices:
        raise ValueError(
            f"Expected one pose for each of the {matrices} matrices of out, found {positions.count}. "
            "Pass indices= to say which pose each matrix takes."
        )
    if positions.count < options.least_poses:
        raise ValueError(
            f"Expected at least {options.least_poses} poses, since the binding's highest index is "
            f"{options.least_poses - 1}; found {positions.count}."
        )
    tables = {"positions": positions.table(0, 3)}
    if POSES in arrays:
        return tables | {"orientations": positions.table(3, 4)}
    orientations = _Argument(arrays, ORIENTATIONS, positions.count, "position")
    one, other = ([length for length in each.leading if length != 1] for each in (positions, orientations))
    if len(one) == len(other) and one != other:
        raise ValueError(
            f"Expected the orientations in the shape of the positions, {positions.leading}; found "
            f"{orientations.leading}. Transpose one of them."
        )
    if orientations.item[0][0] == 4:
        return tables | {"orientations": orientations.table()}
    return tables | {name: orientations.matrix_column(i) for i, name in enumerate(("orientations", "y_axes", "z_axes"))}


def _tables_by_matrix(arrays: dict[str, wp.array], matrices: int, options: PoseOptions) -> dict[str, _Table]:
    tables = {}
    for what in (what for what in arrays if what not in (POSES, POSITIONS, ORIENTATIONS, "out")):
        is_by_prim = what == "scales" and options.scale_count
        argument = _Argument(arrays, what, *((options.scale_count, "prim") if is_by_prim else (matrices, "matrix")))
        if what == "indices":
            tables[what] = _Table(argument, wp.int32, [*argument.rows, (size_of(argument.scalar) // 4, 4)])
        else:
            tables["scales" if what == STRETCHES else what] = argument.table()
    return tables
