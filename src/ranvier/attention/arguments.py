"""Checks the arguments that the public functions share, and puts them in one form."""

import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ranvier.attention.positions import KINDS, Setting, table_rows
from ranvier.runtime import checks

LARGEST_HEAD = 256
MOST_TOKENS = 2**30
_AXES = (1, 2, 3)
_SEQUENCES = (tuple, list, torch.nn.ParameterList)
_PLAIN = frozenset({type(None), int, float, bool, str})
_REMEMBERED_CALLS = 1024

Result = TypeVar("Result")


class Positions(NamedTuple):
    """The tensors behind the axis terms, with one entry an axis in each list."""

    tables: Sequence[Tensor]
    indices: Sequence[Tensor | None]
    content_bias: Tensor | None
    position_biases: Sequence[Tensor | None]


def _summarise(args: Sequence[Any], summary: list[Any]) -> bool:
    """Add all that checks can read of `args` to `summary`. False if there is something that it cannot hold."""
    for arg in args:
        kind = type(arg)
        if kind in _PLAIN:
            summary += kind, arg
        elif kind is Tensor or kind is torch.nn.Parameter:
            summary += arg.shape, arg.dtype, arg.device, arg.layout
        elif kind is tuple or kind is list or kind is torch.Size:
            summary += list, len(arg)
            if not _summarise(arg, summary):
                return False
        else:
            return False
    return True


def remembered(check: Callable[..., Result]) -> Callable[..., Result]:
    """Run a check of metadata once for each kind of call. Checking would otherwise take as long as the launches."""
    passed: dict[tuple[Any, ...], Result] = {}

    def checked(*args: Any) -> Result:
        summary: list[Any] = []
        if torch.compiler.is_compiling() or not _summarise(args, summary):
            return check(*args)
        result = passed.get(key := tuple(summary))
        if result is None:
            if len(passed) >= _REMEMBERED_CALLS:
                passed.clear()
            result = passed[key] = check(*args)
        return result

    return checked


def _grid(name: str, value: Any) -> tuple[int, ...]:
    sizes = value if isinstance(value, tuple | list) else (value,)
    try:
        grid: Any = tuple([size if isinstance(size, int | torch.SymInt) else operator.index(size) for size in sizes])
    except TypeError:
        raise TypeError(f"{name} must be a sequence of ints, got {value!r}") from None
    if len(grid) not in _AXES or min(grid) < 0:
        raise ValueError(f"{name} must hold 1 to 3 sizes, none negative, got {grid}")
    return grid


def grids(q_grid: Any, k_grid: Any, prefix: Any, queries: int, keys: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Both grids as tuples, once they are known to hold `queries` and `keys` tokens."""
    if not isinstance(prefix, int | torch.SymInt):
        raise TypeError(f"prefix must be an int, got {type(prefix).__name__}")
    if prefix < 0:
        raise ValueError(f"prefix must not be negative, got {prefix}")
    q_grid = _grid("q_grid", q_grid)
    k_grid = q_grid if k_grid is None else _grid("k_grid", k_grid)
    if len(k_grid) != len(q_grid):
        raise ValueError(f"k_grid must have as many axes as q_grid {q_grid}, got {k_grid}")
    for name, grid, tokens, what in (("q_grid", q_grid, queries, "queries"), ("k_grid", k_grid, keys, "keys")):
        if math.prod(grid) + prefix != tokens:
            extra = f" with prefix {prefix}" if prefix else ""
            raise ValueError(f"{name} {grid}{extra} holds {math.prod(grid) + prefix} tokens, but got {tokens} {what}")
        if tokens > MOST_TOKENS:
            raise ValueError(f"{name} may hold at most {MOST_TOKENS} tokens, got {tokens}")
    return q_grid, k_grid


def per_axis(name: str, value: Any, axes: int) -> list[Any]:
    """A sequence with one entry an axis. On one axis, a bare tensor will do."""
    if not isinstance(value, _SEQUENCES):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a sequence with one entry an axis, got {type(value).__name__}")
        value = (value,)
    if len(value) != axes:
        raise ValueError(f"{name} must have one entry for each of the {axes} axes of q_grid, got {len(value)}")
    return list(value)


def number(name: str, value: Any, default: float) -> float:
    if value is None:
        return default
    if not isinstance(value, float | int | torch.SymFloat):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def queries_and_keys(q: Any, k: Any) -> None:
    checks.tensor("q", q, ndim=4)
    checks.tensor("k", k, ndim=4, device=q.device)
    batch, heads, _, size = q.shape
    if k.shape != (batch, heads, k.shape[2], size):
        raise ValueError(f"k must have shape ({batch}, {heads}, keys, {size}) to match q, got {tuple(k.shape)}")
    head_size("q", size)


def head_size(name: str, size: int) -> None:
    if not 0 < size <= LARGEST_HEAD:
        raise ValueError(f"{name} must have a head size from 1 to {LARGEST_HEAD}, got {size}")


def common_dtype(q: Tensor, *others: Tensor) -> torch.dtype:
    """The dtype of the products and the result: autocast's where it is on, as for SDPA, else the widest."""
    dtype = q.dtype
    for other in others:
        if other.dtype != dtype:
            dtype = torch.promote_types(dtype, other.dtype)
    kind = "cuda" if q.is_cuda else "cpu" if q.is_cpu else q.device.type
    if dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return dtype


def check_positions(q: Tensor, tables: Any, index: Any, content_bias: Any, biases: Any, setting: Setting) -> None:
    device, axes = q.device, len(setting.q_grid)
    _, heads, _, size = q.shape
    if isinstance(index, str):
        checks.one_of("index", index, KINDS)
    else:
        for axis, (given, *sizes) in enumerate(zip(per_axis("index", index, axes), *setting[:2], strict=True)):
            checks.tensor(f"index[{axis}]", given, dtypes=checks.INTEGERS, device=device, shape=sizes)
    for axis, table in enumerate(per_axis("tables", tables, axes)):
        name, queries, keys = f"tables[{axis}]", setting.q_grid[axis], setting.k_grid[axis]
        checks.tensor(name, table, device=device)
        shape = table.shape
        if len(shape) not in (2, 3) or shape[-1] != size or (len(shape) == 3 and shape[0] not in (1, heads)):
            raise ValueError(f"{name} must have shape (rows, {size}) or ({heads}, rows, {size}), got {tuple(shape)}")
        rows = table_rows(setting.ratio, queries, keys) if isinstance(index, str) else 0
        # Under a causal mask on one axis, the rows from `keys` on belong to hidden pairs.
        rows = min(rows, keys) if setting.causal and axes == 1 and not setting.ratio else rows
        if shape[-2] < rows:
            raise ValueError(
                f"{name} is too short: the {index} map from {queries} queries to {keys} keys needs"
                f" {rows} rows, got {shape[-2]} (resize_table stretches a table)"
            )
    if content_bias is not None:
        checks.tensor("content_bias", content_bias, device=device, shape=(heads, size))
    for axis, bias in enumerate(() if biases is None else per_axis("position_biases", biases, axes)):
        if bias is not None:
            checks.tensor(f"position_biases[{axis}]", bias, device=device, shape=(heads, size))


def positions(tables: Any, index: Any, content_bias: Any, biases: Any, setting: Setting) -> Positions:
    """Gather what has passed `check_positions`, and check the values of any index maps."""
    axes = len(setting.q_grid)
    tables = per_axis("tables", tables, axes)
    indices: list[Any] = [None] * axes
    if not isinstance(index, str):
        indices = per_axis("index", index, axes)
        for axis in range(0 if torch.compiler.is_compiling() else axes):
            index_range(axis, indices[axis], tables[axis].shape[-2])
    elif axes == 1 and (missing := table_rows(False, setting.q_grid[0], setting.k_grid[0]) - tables[0].shape[-2]) > 0:
        tables = [torch.nn.functional.pad(tables[0], (0, 0, 0, missing))]
    return Positions(
        tables, indices, content_bias, [None] * axes if biases is None else per_axis("position_biases", biases, axes)
    )


_ranges_read: weakref.WeakKeyDictionary[Any, tuple[Any, int, int]] = weakref.WeakKeyDictionary()


def index_range(axis: int, index: Any, rows: int) -> None:
    """Require that `index` stays inside its table.

    Reading a GPU tensor waits for the device, so it is read once until it changes, and not while a graph is being
    captured. The kernels never trust it: a pair whose row is outside the table gets NaN.
    """
    if type(index) is not Tensor or index.is_meta or not index.numel():
        return
    if index.is_cuda:
        version = None if index.is_inference() else index._version
        storage, identity = index.untyped_storage(), (index.data_ptr(), index.shape, index.stride(), version)
        known, low, high = _ranges_read.get(storage, (None, 0, 0))
        if known != identity:
            if torch.cuda.is_current_stream_capturing():
                return
            low, high = torch.stack(index.aminmax()).tolist()
            _ranges_read[storage] = identity, low, high
    else:
        low, high = map(int, index.aminmax())
    if low < 0 or high >= rows:
        raise ValueError(f"index[{axis}] must stay within the {rows} rows of tables[{axis}], got {low} to {high}")


def mask(name: str, value: Any, dtypes: Sequence[torch.dtype], shape: Sequence[int], device: torch.device) -> None:
    checks.tensor(name, value, dtypes=dtypes, device=device)
    checks.broadcasts_to(name, value, shape)
