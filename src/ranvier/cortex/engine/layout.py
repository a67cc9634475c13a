"""How a projection's weights are stored.

The destination is cut into tiles of 4 x 4 units. A tile has one *entry* for each source cell that any of its units
reads: 16 weights, one a unit. So a silent source skips a whole vector, a silent tile skips a whole block, and nothing
is summed across lanes. The cells of a tile's entries are not stored: they are the tile's origin plus the offsets of a
*template*, which all tiles whose fields lie alike share. Only cells on the source sheet have entries: a
template is cropped at the sides, and a tile takes those of its rows that it needs. Weights that connect nothing are 0.

State dicts hold weights in this order (tiles row by row; within each, source cells row by row), so it must not change.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ranvier.cortex.geometry import Grid

SIDE = 4
LANES = SIDE * SIDE
#: A run is up to this many entries whose cells are neighbours in a row.
RUN = 8
#: Columns of `Layout.tiles`.
ROW, COL, FIRST_ENTRY, ENTRIES, FIRST_WEIGHT, FIRST_RUN, RUNS, SOURCE_ROWS, SOURCE_COLS, TILE_COLUMNS = range(10)
#: An offset is stored as `(row + BIAS) << 16 | (col + BIAS)`.
BIAS = 1 << 14
LONGEST_REACH = 2048
MOST_ENTRIES = 2**31 - 1
MOST_TEMPLATE_ENTRIES = 2**27

_ABSENT = np.iinfo(np.int32).min
_ENTRIES_AT_ONCE = 1 << 16


class Entries(NamedTuple):
    """Consecutive entries, spelled out. Cells are not wrapped on a periodic sheet."""

    stored: slice
    tile: Tensor  # (entries,)
    row: Tensor  # (entries,)
    col: Tensor  # (entries,)
    connected: Tensor  # (entries, LANES)


def tile_counts(shape: tuple[int, int]) -> tuple[int, int]:
    return -(-shape[0] // SIDE), -(-shape[1] // SIDE)


def by_tile(values: NDArray[Any], shape: tuple[int, int]) -> NDArray[Any]:
    """Rearrange one value a unit as (tiles, LANES). Lanes beyond the sheet repeat the last row or column."""
    down, across = tile_counts(shape)
    padding = ((0, down * SIDE - shape[0]), (0, across * SIDE - shape[1]))
    padded = np.pad(np.broadcast_to(values, shape), padding, mode="edge")
    return padded.reshape(down, SIDE, across, SIDE).swapaxes(1, 2).reshape(-1, LANES)


def estimate_entries(source: Grid, destination: Grid, reach: int, share: float) -> float:
    """About how many entries a tile has, for fields that fill `share` of their square. Nothing is allocated."""
    side, spread = 2 * reach + 1, (SIDE - 1) * source.density / destination.density
    entries = min(share * side**2 + 2 * side * spread + spread**2, LANES * share * side**2)
    for size, own in zip(source.shape, destination.shape, strict=True) if not source.periodic else ():
        overhang = max(0.0, reach - max(0.0, size - own * source.density / destination.density) / 2)
        entries *= min(1 - 0.42 * min(1, overhang / size), size / (0.8 * side))
    return entries


class Layout(nn.Module):
    """The tables that place the weights of one projection.

    Attributes:
        tiles: (tiles, TILE_COLUMNS).
        offsets: The cell of each template entry, from the tile's origin.
        lanes: Which units each template entry connects, as bits.
        runs: (runs, 2): the offset of each run's first cell, and `first template entry << 4 | length`.
        size: How many entries hold weights. Tiles with shared weights have those of their template.
    """

    tiles: Tensor
    offsets: Tensor
    lanes: Tensor
    runs: Tensor

    def __init__(
        self,
        source: Grid,
        destination: Grid,
        centres: tuple[NDArray[np.int64], NDArray[np.int64]],
        mask: NDArray[np.bool_],
        shared: bool,
    ) -> None:
        super().__init__()
        self.source, self.destination, self.centres, self.mask, self.shared = source, destination, centres, mask, shared
        self.reach = len(mask) // 2
        rows, cols = (by_tile(axis, destination.shape).astype(np.int64) for axis in centres)
        shapes, kinds = np.unique(self._shapes(rows, cols), axis=0, return_inverse=True)

        tiles = np.zeros((len(rows), TILE_COLUMNS), np.int64)
        tiles[:, ROW], tiles[:, COL], tiles[:, [SOURCE_ROWS, SOURCE_COLS]] = rows[:, 0], cols[:, 0], source.shape
        field = np.array(np.nonzero(mask)) - self.reach
        for axis, centre in enumerate(() if source.periodic else centres):
            field = field[:, (field[axis] >= -centre.max()) & (field[axis] < source.shape[axis] - centre.min())]
        templates, all_runs = [], []
        entries_before = runs_before = 0
        for kind, shape in enumerate(shapes):
            template = _template(shape, field)
            runs = _runs(template, entries_before)
            own = np.flatnonzero(kinds.ravel() == kind)
            on_sheet = np.stack([-rows[own, 0], source.rows - rows[own, 0]])
            if source.periodic:
                on_sheet[0], on_sheet[1] = -BIAS, BIAS
            first, end = np.searchsorted(template[:, 0], on_sheet)
            tiles[own, FIRST_ENTRY], tiles[own, ENTRIES] = entries_before + first, end - first
            first, end = np.searchsorted((runs[:, 0] >> 16) - BIAS, on_sheet)
            tiles[own, FIRST_RUN], tiles[own, RUNS] = runs_before + first, end - first
            templates.append(template)
            all_runs.append(runs)
            entries_before, runs_before = entries_before + len(template), runs_before + len(runs)
        ends = tiles[:, ENTRIES].cumsum()
        tiles[:, FIRST_WEIGHT] = tiles[:, FIRST_ENTRY] if shared else ends - tiles[:, ENTRIES]
        self.size = entries_before if shared else int(ends[-1])
        self.entry_counts: list[int] = tiles[:, ENTRIES].tolist()
        self.longest = max(self.entry_counts)
        if self.size > MOST_ENTRIES or entries_before > MOST_TEMPLATE_ENTRIES:
            raise ValueError(
                f"a projection may hold {MOST_ENTRIES * LANES:,} weights, or {MOST_TEMPLATE_ENTRIES * LANES:,} if its "
                f"fields are placed irregularly; this one needs {self.size * LANES:,}"
            )

        row, col, bits = np.concatenate(templates).T
        self._template_centres = (
            np.repeat(shapes, [len(template) for template in templates], axis=0) if shared else None
        )
        tables = {"tiles": tiles, "offsets": _pack(row, col), "lanes": bits}
        for name, table in (tables | {"runs": np.concatenate(all_runs)}).items():
            self.register_buffer(name, torch.from_numpy(table.astype(np.int32)), persistent=False)

    def _shapes(self, rows: NDArray[np.int64], cols: NDArray[np.int64]) -> NDArray[np.int64]:
        """What decides each tile's template: its fields' rows and columns from its origin, and where it is cropped."""
        shape = self.destination.shape
        down, across = (by_tile(axis, shape) for axis in np.indices(shape))
        present = (down % SIDE == np.arange(LANES) // SIDE) & (across % SIDE == np.arange(LANES) % SIDE)
        relative = np.stack([rows - rows[:, :1], cols - cols[:, :1]])
        if np.abs(relative).max() + self.reach >= BIAS:
            raise ValueError(f"the fields of neighbouring units must lie within {BIAS} cells of each other")
        sides = np.stack([relative[1].min(1) - self.reach, relative[1].max(1) + self.reach], axis=1)
        if not self.source.periodic:
            sides = sides.clip(-cols[:, :1], self.source.cols - 1 - cols[:, :1])
        return np.hstack([*np.where(present, relative, _ABSENT), sides])

    def per_lane(self, values: NDArray[np.generic]) -> Tensor:
        """One value a destination unit as a tensor (tiles, LANES) beside the tables."""
        return torch.from_numpy(by_tile(values, self.destination.shape)).to(self.tiles.device)

    def entries(self) -> Iterator[Entries]:
        """Every entry of a projection with weights of its own, in whole tiles and a few megabytes at a time."""
        tiles, step = self.tiles.long(), max(1, _ENTRIES_AT_ONCE * (16 if self.tiles.is_cuda else 1) // self.longest)
        starts = [*tiles[:, FIRST_WEIGHT].tolist(), self.size]
        for first in range(0, len(tiles), step):
            last = min(first + step, len(tiles))
            start, end = starts[first], starts[last]
            tile = first + torch.repeat_interleave(tiles[first:last, ENTRIES], output_size=end - start)
            own = tiles[tile]
            entry = torch.arange(start, end, device=tile.device) + own[:, FIRST_ENTRY] - own[:, FIRST_WEIGHT]
            row, col, connected = self._spell_out(entry)
            yield Entries(slice(start, end), tile, own[:, ROW] + row, own[:, COL] + col, connected)

    def spread(self, kernel: Tensor) -> Tensor:
        """The stored form of one kernel that all units share."""
        assert self._template_centres is not None
        row, col, connected = self._spell_out(torch.arange(self.size, device=self.tiles.device))
        centres = torch.from_numpy(self._template_centres).to(row.device)
        down, across = row[:, None] - centres[:, :LANES], col[:, None] - centres[:, LANES : 2 * LANES]
        return kernel[(down + self.reach) * connected, (across + self.reach) * connected] * connected

    def places(self, order: NDArray[np.int64]) -> Iterator[tuple[slice, Tensor]]:
        """Stretches of the stored weights, and where each weight lies in a flattened (fields, side, side) tensor.

        `order` gives each unit's field. The place is -1 where that is, and for a weight that connects nothing.
        """
        side, (rows, cols) = len(self.mask), self.centres
        corner = self.per_lane((order * side - (rows - self.reach)) * side - (cols - self.reach))
        wanted = self.per_lane(order >= 0)
        for part in self.entries():
            places = corner[part.tile] + (part.row * side + part.col)[:, None]
            yield part.stored, torch.where(part.connected & wanted[part.tile], places, -1)

    def _spell_out(self, entry: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        offsets, bits = self.offsets[entry].long(), 1 << torch.arange(LANES, device=entry.device, dtype=torch.int32)
        return (offsets >> 16) - BIAS, (offsets & 0xFFFF) - BIAS, self.lanes[entry, None] & bits != 0


def _template(shape: NDArray[np.int64], field: NDArray[np.int64]) -> NDArray[np.int64]:
    """Row, column and lane bits of each cell in the union of a tile's fields, row by row."""
    centres, (left, right) = shape[:-2].reshape(2, LANES), shape[-2:]
    lanes = np.flatnonzero(centres[0] != _ABSENT)
    down, across = field
    cells = _pack(centres[0, lanes, None] + down, centres[1, lanes, None] + across)
    unique, where = np.unique(cells.ravel(), return_inverse=True)
    bits = np.bincount(where, np.repeat(1 << lanes, len(down))).astype(np.int64)
    row, col = (unique >> 16) - BIAS, (unique & 0xFFFF) - BIAS
    return np.stack([row, col, bits], axis=1)[(col >= left) & (col <= right)]


def _runs(template: NDArray[np.int64], entries_before: int) -> NDArray[np.int64]:
    row, col, index = template[:, 0], template[:, 1], np.arange(len(template))
    breaks = np.r_[True, (np.diff(row) != 0) | (np.diff(col) != 1)]
    starts = np.flatnonzero((index - np.maximum.accumulate(index * breaks)) % RUN == 0)
    lengths = np.diff(starts, append=len(template))
    return np.stack([_pack(row[starts], col[starts]), (entries_before + starts) << 4 | lengths], axis=1)


def _pack(row: NDArray[np.int64], col: NDArray[np.int64]) -> NDArray[np.int64]:
    return (row + BIAS) << 16 | (col + BIAS)
