"""Plans and launches the Triton kernels."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ranvier.potential import mixture, table
from ranvier.potential.gpu import kernels
from ranvier.potential.layout import Layout, Triple, Wanted
from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div

SHORT_ROW = 12  # rows with fewer elements are tiled across
SMALL_TILE, LARGE_TILE = 64, 128
BACKWARD_REGISTERS = 96
TABLE_TERMS = 1 << 25  # below this many terms the table's launch costs more than it saves
PROGRAMS_PER_PROCESSOR = 128


def _steps(layout: Layout, slots: int, across: bool) -> dict[str, int]:
    """How far apart the rows and the slots of a table of `slots` a row lie."""
    return {"row_step": 1, "slot_step": layout.rows} if across else {"row_step": slots, "slot_step": 1}


def _deposit(across: bool) -> Any:
    return kernels.deposit_across if across else kernels.deposit_along


@cache
def _lowered(function: Any, shared: bool, dtype: torch.dtype, across: bool = False, *wanted: bool) -> Any:
    hooks = {"fetch": kernels.fetch, "anywhere": kernels.anywhere, "deposit": _deposit(across)}
    return gpu.lower(function, **hooks, **mixture.constants(shared, dtype, wanted))


def _by_name(**strides: Triple) -> dict[str, int]:
    return {f"{name}{axis}": stride for name, own in strides.items() for axis, stride in enumerate(own)}


@lru_cache(1024)
def _pack_plan(layout: Layout, across: bool) -> gpu.Launch:
    rows, block = (32, 8) if layout.elements < SHORT_ROW else (1, 128)
    return gpu.Launch(
        kernels.pack_kernel,
        (ceil_div(layout.rows, rows),),
        rows=layout.rows,
        channels=layout.row_shape[1],
        count=layout.components,
        **_steps(layout, layout.slots, across),
        **_by_name(**dict(zip("wmd", layout.parameter_strides, strict=True))),
        SHARED=layout.shared,
        ROWS=rows,
        BLOCK=block,
        num_warps=1,
    )


def pack(layout: Layout, parameters: Sequence[Tensor]) -> Tensor:
    """Each row's mixture, as `mixture` describes it."""
    packed = parameters[0].new_empty(layout.rows * layout.slots, dtype=layout.dtype)
    _pack_plan(layout, False)(packed, *parameters)
    return packed


def tabulate(layout: Layout, packed: Tensor, cells: int, across: bool = False) -> Tensor:
    """Each row's table, (row, cell, `table.CELL`)."""
    cubics = packed.new_empty(layout.rows, cells, table.CELL)
    grid, fit = (layout.rows * cells // SMALL_TILE,), _lowered(table.fit, layout.shared, packed.dtype)
    sizes = *_steps(layout, layout.slots, across).values(), layout.components, cells
    gpu.launch(kernels.table_kernel, grid, cubics, packed, *sizes, FIT=fit, TILE=SMALL_TILE, num_warps=1)
    return cubics


def _walk(layout: Layout, card: gpu.Card, across: bool, **strides: Triple) -> tuple[int, dict[str, Any]]:
    """The number of tiles in a group of rows, and the arguments with which both main kernels find their elements."""
    strides["s"] = layout.width_strides
    fills_card = layout.rows * layout.elements >= 16 * LARGE_TILE * card.processors
    wastes_little = 4 * (-layout.elements % LARGE_TILE) <= layout.elements
    tile = LARGE_TILE if fills_card and wastes_little and not across else SMALL_TILE
    spans = [sum((size - 1) * step for size, step in zip(layout.sizes, own, strict=True)) for own in strides.values()]
    return layout.elements if across else ceil_div(layout.elements, tile), {
        **{"rows": layout.rows, "elements": layout.elements, "middle": layout.sizes[1], "inner": layout.sizes[2]},
        **{"channels": layout.row_shape[1], "slots": layout.slots, "count": layout.components},
        **_by_name(**strides, **dict(zip("wmd", layout.parameter_strides, strict=True))),
        "SHARED": layout.shared,
        "PACKS": tile == SMALL_TILE and not across,
        "groups": ceil_div(layout.rows, tile) if across else layout.rows,
        "rows_first": int(across or strides["x"][2] > 1),
        "SUMMARISE": _lowered(mixture.summarise, layout.shared, layout.dtype),
        "TILE": tile,
        "ACROSS": across,
        "INDEX": tl.int32 if max(layout.rows * layout.elements, *spans) + tile < 2**31 else tl.int64,
        "num_warps": 1,
    }


@lru_cache(1024)
def _forward_plan(layout: Layout, card: gpu.Card, *wanted: bool) -> tuple[gpu.Launch | None, gpu.Launch, int, bool]:
    """The launch that packs, unless the main one does; the main one; the table's cells; and whether it is across."""
    cells = layout.table_cells() if layout.rows * layout.elements * layout.components >= TABLE_TERMS else 0
    # A table leaves only the memory to wait for, so its tiles follow the order in which the elements lie.
    across, span = layout.elements < SHORT_ROW or (cells > 0 and layout.x_strides[2] > 1), layout.rows * layout.elements
    tiles, walk = _walk(layout, card, across, x=layout.x_strides, o=layout.out_strides)
    walk["PACKS"] &= not cells
    if across:
        tiles, walk["groups"] = 1, ceil_div(span, walk["TILE"])
    launch = gpu.Launch(
        kernels.forward_kernel,
        (walk["groups"] * tiles,),
        for_potential=int(wanted[0]),
        for_activation=int(wanted[1]),
        span=span,
        cells=cells,
        parts=tiles,
        DERIVATIVES=_lowered(mixture.derivatives, layout.shared, layout.dtype),
        EXTENT=_lowered(table.extent, layout.shared, layout.dtype),
        **walk,
    )
    return None if walk["PACKS"] else _pack_plan(layout, across), launch, cells, across


def forward(
    layout: Layout, x: Tensor, parameters: Sequence[Tensor], outputs: Sequence[Tensor], wanted: Sequence[bool]
) -> None:
    """Fill the potential and the activation, where wanted."""
    packing, launch, cells, across = _forward_plan(layout, gpu.card(x), *wanted)
    packed = x.new_empty(layout.rows * layout.slots, dtype=layout.dtype)
    if packing:
        packing(packed, *parameters)
    launch(x, *parameters, packed, tabulate(layout, packed, cells, across) if cells else None, *outputs)


@lru_cache(1024)
def _backward_plan(
    layout: Layout, card: gpu.Card, wanted: Wanted, *incoming: Triple | None
) -> tuple[gpu.Launch | None, gpu.Launch, gpu.Launch, int]:
    """The launches that pack, that do the work and that add up its partial sums, and the room that they need."""
    given = [own is not None for own in incoming]
    strides = layout.x_strides, layout.out_strides, *(own or (0, 0, 0) for own in incoming)
    across = layout.elements < SHORT_ROW
    tiles, walk = _walk(layout, card, across, **dict(zip("xopa", strides, strict=True)))
    parts = layout.parts(tiles, ceil_div(PROGRAMS_PER_PROCESSOR * card.processors, walk["groups"]))
    counts, each = layout.sum_counts(wanted), layout.per_component(wanted)
    if card.vendor == "cuda" and layout.dtype == torch.float32:
        walk["maxnreg"] = BACKWARD_REGISTERS
    launch = gpu.Launch(
        kernels.backward_kernel,
        (walk["groups"] * parts,),
        has_g_potential=int(given[0]),
        has_g_activation=int(given[1]),
        for_x=int(wanted.x),
        for_each_width=int(wanted.widths and layout.width_per_element),
        for_row_width=counts[2] * layout.shared,
        outputs=sum(counts),
        tiles=tiles,
        parts=parts,
        ELEMENTS=_lowered(mixture.element_gradients, layout.shared, layout.dtype),
        COMPONENTS=_lowered(mixture.component_gradients, layout.shared, layout.dtype, across, *each)
        if any(each)
        else None,
        DEPOSIT=_deposit(across),
        **walk,
    )
    depth, block = (1, 256) if parts < 8 else (16, 32)
    total = gpu.Launch(
        kernels.total_kernel,
        (ceil_div(layout.rows * max(counts), block),),
        **dict(zip(("of_weights", "of_means", "of_widths"), counts, strict=True)),
        limit=layout.largest_weight_gradient * mixture.SHRINK,
        rows=layout.rows,
        slots=layout.slots,
        parts=parts,
        **_steps(layout, sum(counts), across),
        PARTS=depth,
        BLOCK=block,
        num_warps=2,
    )
    room = layout.rows * (layout.slots + parts * sum(counts))
    return None if walk["PACKS"] else _pack_plan(layout, across), launch, total, room


def backward(
    layout: Layout,
    x: Tensor,
    parameters: Sequence[Tensor],
    incoming: Sequence[Tensor | None],
    gradients: Sequence[Tensor | None],
    wanted: Wanted,
) -> None:
    """Fill the wanted gradients: that of `x`, then each row's of its parameters."""
    packing, launch, total, room = _backward_plan(layout, gpu.card(x), wanted, *map(layout.strides, incoming))
    packed = x.new_empty(room, dtype=layout.dtype)
    if packing:
        packing(packed, *parameters)
    # Whatever is absent has a stand-in of its dtype, which is never touched, so that one kernel serves.
    sources = [x if tensor is None else tensor for tensor in (*incoming, gradients[0])]
    totals = [packed if tensor is None else tensor for tensor in gradients[1:]]
    launch(x, *parameters, packed, *sources, totals[2])
    total(*totals, packed)
