"""Chooses the kernel launches for ``split_tiles`` from the layouts and alignment of its arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import warp as wp

from ovrtx_device._core.arrays import size_of
from ovrtx_device._core.ovrtx_api import tile_grid
from ovrtx_device._tiles import checks, conversions, kernels
from ovrtx_device._tiles.conversions import GROUP, MOST_CHANNELS, Arithmetic, Conversion
from ovrtx_device._tiles.kernels import threads_for
from ovrtx_device._tiles.views import INT32_LIMIT, Part, View, within_32_bits

# These defaults leave a value unchanged. An offset of +0.0 would turn -0.0 into +0.0.
_NEUTRAL = {"scale": 1.0, "offset": -0.0, "background": 0.0}


class Options(NamedTuple):
    """The keywords of ``split_tiles``. The numbers come from ``checks.numbers_in``."""

    columns: int | None
    channels_first: bool
    scale: bytes | None
    offset: bytes | None
    background: bytes | None


class Step(NamedTuple):
    """One launch, with the arguments ``(source, columns, target, *rest)``."""

    kernel: Any
    threads: tuple[int, ...]
    source: View
    columns: int
    target: View
    rest: tuple[Any, ...] = ()


class Plan(NamedTuple):
    steps: list[Step]
    overlapping: range  # the values of (out's address - the tiled image's) at which the two share memory


def plan_split(tiled: View, out: View, options: Options, alignment: int) -> Plan:
    """Check the two layouts and plan the launches. Both addresses are multiples of ``alignment``."""
    axes = "channels, height, width" if options.channels_first else "height, width, channels"
    source = checks.with_channels_last(tiled, 3, "the tiled image to be (height, width, channels)")
    target = checks.with_channels_last(out, 4, f"out to be (cameras, {axes})", options.channels_first)
    given = {name: numbers for name in _NEUTRAL if (numbers := getattr(options, name)) is not None}
    converts = checks.converts(source.dtype, target.dtype, bool(given))
    if 0 in target.shape:
        return Plan([], range(0))
    checks.require_distinct_elements(target)
    columns = options.columns or tile_grid(target.shape[0])[0]
    checks.require_grid(source, target, columns)
    if not options.columns:
        checks.require_all_rows_read(source, target, columns)

    if converts:
        numbers = {name: checks.for_each_channel(numbers, name, target) for name, numbers in given.items()}
        read = wp.uint8 if source.dtype is wp.bool else source.dtype
        parts = within_32_bits(Part(source._replace(dtype=read), target, columns))
        steps = [step for part in parts for step in _convert(part, numbers, alignment)]
    else:
        bits = kernels.WORDS[size_of(source.dtype)]
        parts = within_32_bits(Part(source._replace(dtype=bits), target._replace(dtype=bits), columns))
        steps = [_copy(part, alignment) for part in parts]
    (read_from, read_to), (written_from, written_to) = source.span(), target.span()
    return Plan(steps, range(read_from - written_to + 1, read_to - written_from))


def _copy(part: Part, alignment: int) -> Step:
    source, target = part.source, part.target
    size, channels, (_, _, width, kept) = size_of(source.dtype), source.shape[2], target.shape
    if source.has_packed_rows() and target.has_packed_rows():
        read_alignment = math.gcd(alignment, source.start, source.strides[0])
        word = math.gcd(read_alignment, target.start, *target.strides[:2], width * kept * size)
        words = width * kept * size // word
        if kept == channels and part.columns * words < INT32_LIMIT:  # a tile's row is one run of bytes
            return _in_words(kernels.COPY_ROWS[word], part, words, kernels.WORDS[word], kernels.WORDS[word])
        if (size, channels, kept) == (1, 4, 3) and word >= 4 and read_alignment == 16:
            return _in_words(kernels.drop_alpha, part, width // 4, wp.vec4ui, wp.vec3ui)
    in_groups = _in_groups(part, Conversion(source.dtype, target.dtype), Arithmetic(), alignment)
    return in_groups or Step(kernels.COPY_CHANNELS[size], threads_for(target.shape), source, part.columns, target)


def _convert(whole: Part, numbers: dict[str, list[float]], alignment: int) -> Iterator[Step]:
    conversion = Conversion(whole.source.dtype, whole.target.dtype, "background" in numbers)
    kept = whole.target.shape[3]
    for first in range(0, kept, MOST_CHANNELS):
        part = whole if kept <= MOST_CHANNELS else whole.channels(first, min(MOST_CHANNELS, kept - first))
        how = Arithmetic()
        for name, neutral in _NEUTRAL.items():
            values = numbers.get(name, [])[part.first_channel :] + [neutral] * MOST_CHANNELS
            setattr(how, name, wp.vec4(*values[:MOST_CHANNELS]))
        one_by_one = part.target._replace(dtype=wp.types.vector(1, conversion.written))
        yield _in_groups(part, conversion, how, alignment) or _by_value(part, conversion, how, one_by_one)


def _in_words(kernel: Any, part: Part, words: int, read: Any, written: Any) -> Step:
    target = part.target
    out = View(written, (*target.shape[:2], words), (*target.strides[:2], size_of(written)), target.start)
    return Step(kernel, threads_for(out.shape), _source_in_words(part, words, read), part.columns, out)


def _source_in_words(part: Part, words: int, word: Any) -> View:
    source = part.source
    return View(word, (source.shape[0], part.columns * words), (source.strides[0], size_of(word)), source.start)


def _in_groups(part: Part, conversion: Conversion, how: Any, alignment: int) -> Step | None:
    """A step that stores several pixels at once, if the layout allows that."""
    source, target = part.source, part.target
    channels, (cameras, height, width, kept), size = source.shape[2], target.shape, size_of(target.dtype)
    planar = not target.has_packed_rows()
    if width % GROUP or kept > MOST_CHANNELS or (planar and target.strides[2] != size):
        return None
    # More than 16 bytes need several stores. If one thread made them all, a warp's stores would not be coalesced.
    is_shared = not planar and GROUP * kept * size > 16
    stores = kept if planar or is_shared else 1
    stored = wp.types.vector(GROUP * kept // stores, target.dtype)
    strides = (*target.strides[:2], GROUP * target.strides[2], target.strides[3] if planar else size_of(stored))
    out = View(stored, (cameras, height, width // GROUP, stores), strides, target.start)
    if not _is_aligned(out, alignment):
        return None
    if is_shared:
        return _by_value(part, conversion, how, out)
    image = _source_in_words(part, width // GROUP, wp.types.vector(GROUP * channels, source.dtype))
    if channels > MOST_CHANNELS or not source.has_packed_rows() or not _is_aligned(image, alignment):
        return None
    threads = threads_for(out.shape, conversions.rows_by_group(conversion, channels, kept))
    return Step(conversions.by_group(conversion, channels, kept, planar), threads, image, part.columns, out, (how,))


def _by_value(part: Part, conversion: Conversion, how: Any, out: View) -> Step:
    (cameras, bands, across), kept = threads_for(out.shape, conversions.ROWS_BY_VALUE), out.shape[3]
    # Neighbouring threads should write neighbouring bytes, which may be the next channel or the next pixel.
    threads = kept if abs(out.strides[3]) < abs(out.strides[2]) and across * kept < INT32_LIMIT else 1
    kernel = conversions.by_value(conversion, part.target.shape[2] // across, kept, threads)
    return Step(kernel, (cameras, bands, across * threads), part.source, part.columns, out, (how,))


def _is_aligned(view: View, alignment: int) -> bool:
    return math.gcd(alignment, view.start, *view.strides) % conversions.alignment_of(view.dtype) == 0
