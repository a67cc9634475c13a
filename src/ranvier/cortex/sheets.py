"""Sheets: rectangles of units that take a pattern, respond at once, or settle."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ranvier.cortex.geometry import Grid
from ranvier.cortex.masks import Mask
from ranvier.cortex.outputs import Called, Homeostatic, Threshold
from ranvier.cortex.part import Part, check_count, check_number, check_positive
from ranvier.runtime import checks

Hook = Callable[[Any], None]
Output = Callable[[Tensor], Tensor]


class BaseSheet(Part):
    """What every sheet has.

    Args:
        radius: The sheet covers [-radius, radius] on both axes.
        density: Units to a unit of length.
        bounds: (left, bottom, right, top), in place of `radius`.
        periodic: Whether fields that read this sheet wrap round its edges.
    """

    history: Tensor
    #: The row of `history` that holds the present activity. Row 0 is always zero.
    slot = 0

    def __init__(
        self,
        radius: float = 0.5,
        density: float = 24,
        *,
        bounds: tuple[float, float, float, float] | None = None,
        periodic: bool = False,
    ) -> None:
        super().__init__()
        check_positive("radius", radius)
        check_positive("density", density)
        self.grid = Grid.covering(bounds or (-radius, -radius, radius, radius), density, periodic)

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return self.grid.shape

    @property
    def activity(self) -> Tensor:
        """A copy of the activity that the last learning presentation left, (rows, cols)."""
        return self.history[self.slot, 0].clone()

    def build(self, device: torch.device, dtype: torch.dtype, generator: torch.Generator | None) -> None:
        self.register_buffer("history", torch.zeros(1, 1, *self.shape, device=device, dtype=dtype))

    def is_never_negative(self) -> bool:
        return False

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (f"{self.grid.rows} x {self.grid.cols}", super().extra_repr())))


class InputSheet(BaseSheet):
    """Shows each image, `phase` after its presentation starts. The other arguments are as for `Sheet`."""

    def __init__(self, radius: float = 0.5, density: float = 24, *, phase: float = 0.05, **geometry: Any) -> None:
        super().__init__(radius, density, **geometry)
        self.phase = phase
        self.check()

    def check(self) -> None:
        check_number("phase", self.phase, 0)


class Sheet(BaseSheet):
    """A sheet that activates, and then learns, whenever input arrives.

    Args:
        radius: The sheet covers [-radius, radius] on both axes.
        density: Units to a unit of length.
        output: An output function, or several to apply in order. Each maps (batch, rows, cols) to the same shape.
        mask: Which units take part; by default all.
        plastic: False stops the sheet's projections learning and its thresholds adapting.
        step_hooks: Called with the sheet after each activation of a learning presentation.
        geometry: `bounds=(left, bottom, right, top)` in place of `radius`; `periodic=True` to wrap the fields that
            read this sheet round its edges.
    """

    saved: tuple[str, ...] = ("plastic",)
    recomputed_mask: Tensor

    def __init__(
        self,
        radius: float = 0.5,
        density: float = 24,
        *,
        output: Output | Iterable[Output] = (),
        mask: Mask | None = None,
        plastic: bool = True,
        step_hooks: Iterable[Hook] = (),
        **geometry: Any,
    ) -> None:
        super().__init__(radius, density, **geometry)
        functions = [output] if callable(output) else output
        self.outputs = nn.ModuleList(f if isinstance(f, Part) else Called(f) for f in functions)
        self.mask, self.plastic, self.step_hooks = mask, plastic, list(step_hooks)

    def check(self) -> None:
        if not isinstance(self.mask, Mask | None):
            raise TypeError(f"mask must be a Mask or None, got {type(self.mask).__name__}")
        for function in self.outputs:
            if not isinstance(function, Part):
                raise TypeError(f"output functions are given when a sheet is made; {function!r} was added later")
            function.check()
            if isinstance(function, Homeostatic) and hasattr(self, "history"):
                for name in ("threshold", "average", "last"):
                    checks.tensor(name, getattr(function, name, None), shape=self.shape)

    def revision(self) -> Hashable:
        functions = self._modules["outputs"]._modules.values()  # type: ignore[union-attr]
        return self._changes, bool(self.step_hooks), *[(f, f.__dict__.get("_changes")) for f in functions]

    def build(self, device: torch.device, dtype: torch.dtype, generator: torch.Generator | None) -> None:
        super().build(device, dtype, generator)
        self.register_buffer("recomputed_mask", torch.ones(1, *self.shape, device=device, dtype=torch.uint8))
        for function in self.outputs:
            if isinstance(function, Homeostatic):
                function.build(self.history[0, 0], generator)

    def is_never_negative(self) -> bool:
        return len(self.outputs) > 0 and isinstance(self.outputs[-1], Threshold)


class SettlingSheet(Sheet):
    """A sheet that activates `tsettle` times for each input, driven by its lateral projections, and then learns.

    Args:
        tsettle: Activations for each input. With 0 the sheet never resets: it activates and learns at every arrival.
        strict_tsettle: Activations before this one (counting from 0) are not sent over projections whose joint
            group is "Afferent".
        mask_init_time: The mask is recomputed after this many activations.
        continuous_learning: Learn after every activation, not only after the last.
        begin_hooks: Called with the sheet before it starts to settle, in learning presentations.
        end_hooks: Called with the sheet once it has settled, before it learns.
        options: As for `Sheet`.
    """

    saved = ("tsettle", "strict_tsettle", "mask_init_time", "continuous_learning", "plastic")

    def __init__(
        self,
        radius: float = 0.5,
        density: float = 24,
        *,
        tsettle: int = 8,
        strict_tsettle: int | None = None,
        mask_init_time: int = 5,
        continuous_learning: bool = False,
        begin_hooks: Iterable[Hook] = (),
        end_hooks: Iterable[Hook] = (),
        **options: Any,
    ) -> None:
        super().__init__(radius, density, **options)
        self.tsettle, self.strict_tsettle, self.mask_init_time = tsettle, strict_tsettle, mask_init_time
        self.continuous_learning = continuous_learning
        self.begin_hooks, self.end_hooks = list(begin_hooks), list(end_hooks)
        self.check()

    def check(self) -> None:
        super().check()
        check_count("tsettle", self.tsettle)
        check_count("strict_tsettle", self.strict_tsettle or 0)
        check_count("mask_init_time", self.mask_init_time)

    def revision(self) -> Hashable:
        return super().revision(), bool(self.begin_hooks), bool(self.end_hooks)
