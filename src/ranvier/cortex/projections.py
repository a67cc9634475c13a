"""Projections: the weighted connections from one sheet to another, or to itself."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ranvier.cortex.engine.layout import LANES, LONGEST_REACH, Layout, estimate_entries, tile_counts
from ranvier.cortex.fusion import fused
from ranvier.cortex.geometry import Grid, disk
from ranvier.cortex.part import Part, check_count, check_number, check_positive
from ranvier.cortex.weights import Initial, Rule, hebbian, uniform
from ranvier.runtime import checks

Indices = slice | list[int] | NDArray[np.integer]
OPERATORS = ("add", "divide", "multiply")


@dataclass(frozen=True)
class Group:
    """How a projection's response enters its sheet.

    Groups apply in order of rising `priority`, to an activity A that starts at 0. With S the sum of a group's
    responses, "add" gives `A + S`, "divide" `A / (constant + max(S, 0))` and "multiply" `A * max(S + constant, 0)`.
    """

    priority: float = 0.5
    operator: str = "add"
    constant: float = 0.0

    def __post_init__(self) -> None:
        check_number("priority", self.priority)
        checks.one_of("operator", self.operator, OPERATORS)
        (check_positive if self.operator == "divide" else check_number)("constant", self.constant)


class BaseProjection(Part):
    """What every projection has. Its arguments are described under `Projection`."""

    layout: Layout
    packed: Tensor
    response: Tensor
    joint: str | None = None
    #: Whether no weight is below zero, now or after any learning that has been set up.
    never_negative = False

    def __init__(
        self,
        source: str,
        destination: str,
        *,
        radius: float | None = None,
        reach: int | None = None,
        shape: str | ArrayLike = "disk",
        strength: float = 1.0,
        delay: float = 0.05,
        group: Group | None = None,
        remap: Callable[[NDArray[np.float64], NDArray[np.float64]], tuple[ArrayLike, ArrayLike]] | None = None,
    ) -> None:
        super().__init__()
        if not (isinstance(source, str) and isinstance(destination, str)):
            raise TypeError("source and destination must be the names that the network gives its sheets")
        self._shape: str | NDArray[np.bool_] = shape if isinstance(shape, str) else np.asarray(shape) >= 0.5
        if isinstance(self._shape, str):
            checks.one_of("shape", shape, ("disk", "square"))
        else:
            reach = _reach_of("shape", self._shape.shape, reach)
        _check_size(radius, reach)
        self._ends, self._radius, self._reach = (source, destination), radius, reach
        self.strength, self.delay, self.group, self._remap = strength, delay, group or Group(), remap

    def check(self) -> None:
        check_number("strength", self.strength)
        check_number("delay", self.delay, 1e-6)
        if not isinstance(self.group, Group):
            raise TypeError(f"group must be a Group, got {type(self.group).__name__}")

    @property
    def source(self) -> str:
        """The name of the sheet that is read."""
        return self._ends[0]

    @property
    def destination(self) -> str:
        """The name of the sheet that responds."""
        return self._ends[1]

    @property
    def reach(self) -> int:
        """How many cells a field extends from its middle one."""
        return self.layout.reach

    @property
    def connections(self) -> int:
        """The connections of a field that no edge crops."""
        return min(int(self.layout.mask.sum()), math.prod(self.layout.source.shape))

    @property
    def synapses(self) -> int:
        """The connections of all fields."""
        return int(_cells_on_sheet(self.layout.source, self.layout.centres, self.layout.mask).sum())

    def estimate_weights(self, source: Grid, destination: Grid) -> float:
        """About how many numbers `build` will store."""
        share = (
            {"disk": math.pi / 4, "square": 1.0}[self._shape] if isinstance(self._shape, str) else self._shape.mean()
        )
        entries = estimate_entries(source, destination, self._first_reach(source), float(share))
        return entries * LANES * math.prod(tile_counts(destination.shape))

    def build(self, source: Grid, destination: Grid, like: Tensor, generator: torch.Generator | None) -> None:
        if hasattr(self, "layout"):
            raise ValueError("this projection is already part of a network")
        x, y = np.broadcast_arrays(*destination.centres())
        if self._remap is not None:
            x, y = (np.broadcast_to(np.asarray(axis, np.float64), destination.shape) for axis in self._remap(x, y))
            if not (np.isfinite(x).all() and np.isfinite(y).all()):
                raise ValueError("remap must give finite coordinates")
        rows, cols = source.cell(x, y)
        # How far the exact centre of each field lies from the centre of its middle cell.
        self._off_centre = x - source.x(cols), y - source.y(rows)
        centres = (rows % source.rows, cols % source.cols) if source.periodic else (rows, cols)
        self.layout = self._lay_out(source, destination, centres, self._first_reach(source)).to(like.device)
        self.register_buffer("packed", like.new_zeros(self.layout.size, LANES), persistent=not self.layout.shared)
        self.register_buffer("response", like.new_zeros(1, *destination.shape))

    def placement_digest(self) -> int:
        """A checksum of where the fields lie and of their shape, without which stored weights mean nothing."""
        shape = self._shape.encode() if isinstance(self._shape, str) else self._shape.tobytes()
        return zlib.crc32(np.stack(self.layout.centres).astype("<i8").tobytes() + shape)

    def note_signs(self) -> None:
        self.never_negative = bool(self.packed.min() >= 0)

    def _first_reach(self, source: Grid) -> int:
        return source.reach(self._radius) if self._reach is None and self._radius else int(self._reach or 0)

    def _lay_out(
        self, source: Grid, destination: Grid, centres: tuple[NDArray[np.int64], NDArray[np.int64]], reach: int
    ) -> Layout:
        side = 2 * reach + 1
        if reach > LONGEST_REACH:
            raise ValueError(f"a field may reach {LONGEST_REACH} cells, got {reach}; is its radius in sheet units?")
        if source.periodic and side > min(source.shape):
            raise ValueError(f"a field {side} cells wide would overlap itself on a periodic sheet of {source.shape}")
        if isinstance(self._shape, str):
            mask = disk(reach) | (self._shape == "square")
        else:
            cut = len(self._shape) // 2 - reach
            mask = self._shape[cut : cut + side, cut : cut + side]
        empty = np.argwhere(_cells_on_sheet(source, centres, mask) == 0)
        if len(empty):
            raise ValueError(f"the field of unit {tuple(empty[0].tolist())} has no cell on sheet {self.source!r}")
        return Layout(source, destination, centres, mask, shared=isinstance(self, SharedProjection))

    def extra_repr(self) -> str:
        return f"{self.source} -> {self.destination}, {super().extra_repr()}"


class Projection(BaseProjection):
    """Gives each destination unit its own field of weights on the source sheet.

    Args:
        source: The name of the sheet that is read.
        destination: The name of the sheet that responds.
        weights: The initial weights: `Gaussian`, `Cloud`, `uniform`, or any function `(dx, dy, generator)` of the
            offsets from a field's centre to its cells. Each field is then scaled to sum to 1.
        rate: The learning rate of a whole field; each connection has `rate / connections`.
        rule: `(weight, pre, post, rate) -> new weight`, element by element. It is traced and compiled into the
            kernel, and applied to the fields of active units.
        normalise: Whether to scale a field after learning, so that its absolute weights sum to 1.
        joint: Projections into one sheet with the same `joint` name are normalised together.
        plastic: False freezes the weights.
        placement: `radius` in sheet units, or `reach` in source cells; `shape` ("disk", "square" or an odd square
            array, cut at 0.5); `strength`; `delay`; `group`; and `remap(x, y) -> (x, y)`, on NumPy arrays, to move
            the centres of the fields.
    """

    saved = ("strength", "delay", "rate", "plastic")

    def __init__(
        self,
        source: str,
        destination: str,
        *,
        weights: Initial = uniform,
        rate: float = 0.0,
        rule: Rule = hebbian,
        normalise: bool = True,
        joint: str | None = None,
        plastic: bool = True,
        **placement: Any,
    ) -> None:
        super().__init__(source, destination, **placement)
        if not callable(weights):
            raise TypeError(f"weights must be a function such as Cloud(0.5), got {type(weights).__name__}")
        self._initial, self.rate, self.rule = weights, rate, rule
        self.normalise, self.joint, self.plastic = normalise, joint, plastic
        self.check()

    def check(self) -> None:
        super().check()
        check_number("rate", self.rate)
        fused([self.rule], 4)
        if self.joint is not None and not self.normalise:
            raise ValueError(f"a projection in joint group {self.joint!r} is normalised, but normalise is False")

    def build(self, source: Grid, destination: Grid, like: Tensor, generator: torch.Generator | None) -> None:
        super().build(source, destination, like, generator)
        layout, (rows, cols) = self.layout, self.layout.centres
        x = layout.per_lane(cols / source.density + self._off_centre[0])
        y = layout.per_lane(self._off_centre[1] - rows / source.density)
        for part in layout.entries():
            dx = (part.col.double() / source.density)[:, None] - x[part.tile]
            dy = (part.row.double() / -source.density)[:, None] - y[part.tile]
            self.packed[part.stored] = torch.where(part.connected, self._initial(dx, dy, generator), 0)
        if not self.packed.sum().isfinite():
            raise ValueError("weights must give finite numbers")
        normalise([self])

    def fields(self, rows: Indices = slice(None), cols: Indices = slice(None)) -> Tensor:
        """A copy of the weights, (rows, cols, side, side) with `side = 2 * reach + 1`.

        A field is centred on the source cell under its unit, and is zero where it has no connection. `rows` and
        `cols` pick units, each as a slice or a list of indices.
        """
        shape = self.layout.destination.shape
        down, across = np.arange(shape[0])[rows].reshape(-1), np.arange(shape[1])[cols].reshape(-1)
        if len(set(down)) < len(down) or len(set(across)) < len(across):
            (down, again_down), (across, again_across) = (np.unique(x, return_inverse=True) for x in (down, across))
            return self.fields(down, across)[again_down][:, again_across]
        order = np.full(shape, -1)
        order[np.ix_(down, across)] = np.arange(len(down) * len(across)).reshape(len(down), len(across))
        fields = self.packed.new_zeros(len(down), len(across), *self.layout.mask.shape)
        for stored, places in self.layout.places(order):
            wanted = places >= 0
            fields.view(-1)[places[wanted]] = self.packed[stored][wanted]
        return fields

    def set_fields(self, fields: Tensor | NDArray[np.floating]) -> None:
        """Replace the weights with `fields`, shaped as `fields()` gives them. They are not normalised."""
        fields = torch.tensor(fields) if isinstance(fields, np.ndarray) else fields
        checks.tensor("fields", fields, shape=(*self.layout.destination.shape, *self.layout.mask.shape))
        fields = fields.detach().to(self.packed)
        if not torch.stack(fields.aminmax()).isfinite().all():
            raise ValueError("fields must be finite, got a NaN or an infinity")
        self.pack(fields)
        self.note_signs()

    def pack(self, fields: Tensor) -> None:
        """`set_fields` with no checks."""
        flat, order = fields.flatten(), np.arange(math.prod(fields.shape[:2])).reshape(fields.shape[:2])
        for stored, places in self.layout.places(order):
            self.packed[stored] = torch.where(places >= 0, flat[places], 0)

    def shrink(self, radius: float | None = None, *, reach: int | None = None) -> None:
        """Keep only the middle of each field, scaled so that its weights have the sum that the whole field's had."""
        _check_size(radius, reach)
        reach = self.layout.source.reach(radius or 0.0) if reach is None else reach
        cut = self.reach - reach
        if cut < 0:
            raise ValueError(f"fields can only shrink: reach is {self.reach}, got {reach}")
        if cut:
            before, fields = self.totals(), F.pad(self.fields(), (-cut,) * 4)
            self.resize(reach)
            self.set_fields(fields)
            self.scale(before / self.totals())

    def resize(self, reach: int) -> None:
        """Make room for fields of this reach, all zero."""
        old = self.layout
        self.layout = self._lay_out(old.source, old.destination, old.centres, reach).to(self.packed.device)
        self.packed = self.packed.new_zeros(self.layout.size, LANES)

    def totals(self) -> Tensor:
        """The sum of each field's absolute weights, (tiles, LANES)."""
        return torch.stack([block.abs().sum(0) for block in self.packed.split(self.layout.entry_counts)])

    def scale(self, factors: Tensor) -> None:
        """Multiply each field by its factor, (tiles, LANES). A field that sums to zero has no factor, and stays."""
        factors = torch.where(factors.isfinite(), factors, 1)
        for block, factor in zip(self.packed.split(self.layout.entry_counts), factors, strict=True):
            block.mul_(factor)


class SharedProjection(BaseProjection):
    """Applies one kernel at every destination unit. It is cropped at edges, not rescaled, and never learns.

    Args:
        kernel: An odd square of weights, one a source cell; see `gaussian_kernel`.
        joint: Only "Afferent" has a meaning here, to a source with `strict_tsettle`.
        placement: As for `Projection`. The reach is the kernel's, and the shape by default where it is not zero.
    """

    saved = ("strength", "delay")

    def __init__(
        self, source: str, destination: str, *, kernel: Tensor | ArrayLike, joint: str | None = None, **placement: Any
    ) -> None:
        weights = torch.as_tensor(kernel).detach().cpu().double()
        reach = _reach_of("kernel", weights.shape, placement.pop("reach", None))
        if not weights.isfinite().all() or not weights.any():
            raise ValueError("kernel must be finite and not all zero")
        placement.setdefault("shape", (weights != 0).numpy())
        super().__init__(source, destination, reach=reach, **placement)
        self._kernel, self.joint = weights, joint
        self.check()

    @property
    def kernel(self) -> Tensor:
        """A copy of the kernel."""
        return (self._kernel * torch.from_numpy(self.layout.mask)).to(self.packed)

    def estimate_weights(self, source: Grid, destination: Grid) -> float:
        return LANES * super().estimate_weights(source, destination) / math.prod(tile_counts(destination.shape))

    def build(self, source: Grid, destination: Grid, like: Tensor, generator: torch.Generator | None) -> None:
        super().build(source, destination, like, generator)
        self.packed.copy_(self.layout.spread(self.kernel))


def gaussian_kernel(size: float, reach: int, density: float) -> Tensor:
    """A round kernel for `SharedProjection`: `Gaussian(size)` on a source of this density, summing to 1."""
    check_positive("size", size)
    check_positive("density", density)
    check_count("reach", reach)
    offsets = np.arange(-reach, reach + 1) / density
    kernel = np.exp((offsets[:, None] ** 2 + offsets**2) * (-2 / size**2)) * disk(reach)
    return torch.from_numpy(kernel / kernel.sum())


def normalise(projections: Sequence[Projection]) -> None:
    """Scale every unit's fields so that their absolute weights sum to 1 over these projections."""
    factors = 1 / torch.stack([projection.totals() for projection in projections]).sum(0)
    for projection in projections:
        projection.scale(factors)


def _check_size(radius: float | None, reach: int | None) -> None:
    if (radius is None) == (reach is None):
        raise ValueError(f"a field needs one of radius and reach, got radius={radius} and reach={reach}")
    check_count("reach", reach) if radius is None else check_positive("radius", radius)


def _reach_of(name: str, shape: Sequence[int], reach: int | None) -> int:
    if len(shape) != 2 or shape[0] != shape[1] or shape[0] % 2 == 0 or reach not in (None, shape[0] // 2):
        raise ValueError(f"{name} must be a square with an odd side of 2 * reach + 1, got shape {tuple(shape)}")
    return shape[0] // 2


def _cells_on_sheet(
    source: Grid, centres: tuple[NDArray[np.int64], NDArray[np.int64]], mask: NDArray[np.bool_]
) -> NDArray[np.int64]:
    """How many connected cells of each field lie on the source sheet."""
    if source.periodic:
        return np.full(centres[0].shape, mask.sum())
    sums = np.pad(mask.cumsum(0).cumsum(1), (1, 0))
    (top, bottom), (left, right) = (
        [np.clip(edge - centre + len(mask) // 2, 0, len(mask)) for edge in (0, size)]
        for centre, size in zip(centres, source.shape, strict=True)
    )
    return sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
