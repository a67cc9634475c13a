"""Compiles and launches Numba kernels on torch's threads.

A kernel is a plain function `kernel(task, *args)`, written against `maths.xp`. Each variant is compiled once, as
serial code; one shared driver spreads tasks over threads.
"""

import ctypes
import hashlib
import mmap
import os
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

from ranvier.runtime import maths
from ranvier.runtime.simd import bridge, primitives, values
from ranvier.runtime.simd.values import Pointer, Value

LANES = 16
#: Below about this many element-steps, waking other threads costs more than it saves.
PARALLEL_WORK = 1 << 15

_MOST_THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
_HUGE_PAGE = 1 << 21
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
_variants: dict[tuple[Any, ...], "_Variant"] = {}
_compiling = threading.Lock()


class Scratch(NamedTuple):
    """An argument that reaches the kernel as a pointer to uninitialised memory, private to the thread."""

    elements: int
    dtype: torch.dtype


class _Variant(NamedTuple):
    compiled: Any
    call: Any
    pack: Callable[..., bytes]


class _Pool:
    # Numba's fallback threading layer aborts on concurrent use, and OpenMP does not survive a fork.
    lock = threading.Lock()
    forked = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_Pool, "forked", True))


def thread_count() -> int:
    """How many threads a parallel launch uses: torch's count, or one in a forked process."""
    return 1 if _Pool.forked else min(torch.get_num_threads(), _MOST_THREADS)


def variant_count() -> int:
    """How many distinct compiled kernels this process has launched."""
    return len(_variants)


def launch(
    kernel: Callable[..., None],
    tasks: int,
    *args: Any,
    dtype: torch.dtype = torch.float32,
    parallel: bool = True,
    lanes: int = LANES,
    contract: bool = True,
    **constants: Any,
) -> None:
    """Run `kernel(task, *args)` for each task in `range(tasks)`; each thread takes one run of consecutive tasks.

    `args` are tensors (which arrive as pointers), `Scratch`, numbers, `None` and tuples of these. `dtype` is the
    float type of vectors and of float arguments. `contract` lets `a * b + c` round once. `constants` replace the
    globals of the same name in the kernel and its helpers, so `if FLAG:` costs nothing. Kernels must not raise.
    """
    if tasks > 0:
        threads = thread_count() if parallel and tasks > 1 else 1
        _run(threads, *_bind(kernel, tasks, args, threads, dtype, lanes, contract, constants))


def prepare(
    kernel: Callable[..., None],
    tasks: int,
    *args: Any,
    dtype: torch.dtype = torch.float32,
    parallel: bool = True,
    lanes: int = LANES,
    contract: bool = True,
    **constants: Any,
) -> Callable[[], None]:
    """`launch` for repeated use: the arguments are packed once, so their tensors must keep their storage."""
    bound = cache(lambda threads: _bind(kernel, tasks, args, threads, dtype, lanes, contract, constants))

    def run() -> None:
        threads = thread_count() if parallel and tasks > 1 else 1
        _run(threads, *bound(threads))

    return run


def _bind(
    kernel: Callable[..., None],
    tasks: int,
    args: Sequence[Any],
    threads: int,
    dtype: torch.dtype,
    lanes: int,
    contract: bool,
    constants: Mapping[str, Any],
) -> tuple[_Variant, bytes, list[Tensor]]:
    """The compiled kernel, its packed arguments, and the scratch that they point to."""
    words: list[Any] = [tasks]
    buffers: list[Tensor] = []
    kinds = _flatten(args, words, buffers, threads)
    key = (kernel, kinds, dtype, lanes, contract, *constants.items())
    variant = _variants.get(key)
    if variant is None:
        with _compiling:
            variant = _variants[key] = _compile(kernel, kinds, dtype, lanes, contract, constants, words)
    return variant, variant.pack(*words), buffers


def _run(threads: int, variant: _Variant, block: bytes, scratch: list[Tensor]) -> None:
    if threads == 1:
        variant.call(0, 1, block)
        return
    with _Pool.lock:
        spread = _driver()
        if numba.get_num_threads() != threads:
            numba.set_num_threads(threads)
        spread(variant.compiled.address, threads, ctypes.cast(block, ctypes.c_void_p).value)  # type: ignore[arg-type]


def _flatten(args: Sequence[Any], words: list[Any], buffers: list[Tensor], threads: int) -> tuple[Any, ...]:
    """Append each argument's 8-byte words to `words`, and return the arguments' kinds."""
    kinds: list[Any] = []
    for arg in args:
        kind: Any = type(arg)
        if kind is int or kind is float or kind is bool:
            words.append(arg)
        elif isinstance(arg, Tensor):
            kind = arg.dtype
            words.append(_address(arg))
        elif kind is Scratch:
            size = (arg.elements * arg.dtype.itemsize + 127) & -128
            buffers.append(torch.empty(size * threads, dtype=torch.uint8, device="cpu"))
            words += (buffers[-1].data_ptr(), size // arg.dtype.itemsize)
            kind = str(arg.dtype)
        elif isinstance(arg, tuple | list):
            kind = _flatten(arg, words, buffers, threads)
        elif arg is not None:
            raise TypeError(f"a kernel cannot take an argument of type {kind.__name__}")
        kinds.append(kind)
    return tuple(kinds)


_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def _address(tensor: Tensor) -> int:
    address, size = tensor.data_ptr(), tensor.nbytes
    if size >= 4 * _HUGE_PAGE and _madvise and tensor.untyped_storage().nbytes() == size:
        # Faulting a fresh output in by small pages costs several times what filling it does. NumPy asks likewise.
        start = (address + _HUGE_PAGE - 1) & -_HUGE_PAGE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t((address + size - start) & -_HUGE_PAGE), mmap.MADV_HUGEPAGE)
    return address


def _reader(kinds: tuple[Any, ...]) -> Callable[..., Any]:
    """The staged inverse of `_flatten`."""

    def read(block: Value, worker: Value) -> Any:
        builder = values.target.builder
        cursor = Pointer(builder.inttoptr(block.raw, values.ADDRESS), "int64")

        def word() -> Value:
            nonlocal cursor
            cursor = cursor + 1
            return cursor[-1]

        def argument(kind: Any) -> Any:
            if isinstance(kind, tuple):
                return tuple(map(argument, kind))
            if isinstance(kind, torch.dtype | str):
                pointer = Pointer(builder.inttoptr(word().raw, values.ADDRESS), str(kind).removeprefix("torch."))
                return pointer + word() * worker if isinstance(kind, str) else pointer
            if kind is float:
                return primitives.real(word().bitcast(values.DOUBLE))
            return word() if kind is int else word() != 0 if kind is bool else None

        return word(), argument(kinds)

    return read


def _lower(function: Any, real: Any, lanes: int, constants: Mapping[str, Any], suffix: str, jit: Any) -> Any:
    """Copy `function` and its helpers for one variant. With no `jit`, the caller is a staged function."""
    inner_jit = None if hasattr(function, "staged") else jit
    scope = maths.globals_used(function, constants) | {"xp": bridge.namespace(real, lanes, inner_jit is None)}
    for name, value in scope.items():
        if isinstance(value, FunctionType):
            scope[name] = _lower(value, real, lanes, constants, suffix, inner_jit)
    copy = maths.rebind(function, scope, suffix)
    return copy if jit is None else bridge.stage(copy, real, lanes) if inner_jit is None else jit(copy)


def _entry(worker, workers, block):  # type: ignore[no-untyped-def]
    tasks, args = READ(block, worker)  # type: ignore[name-defined]  # noqa: F821
    for task in range(tasks * worker // workers, tasks * (worker + 1) // workers):
        KERNEL(task, *args)  # type: ignore[name-defined]  # noqa: F821


@cache
def _runtime_source() -> str:
    return "".join(path.read_text(encoding="utf-8") for path in sorted(Path(bridge.__file__).parent.glob("*.py")))


def _cached_if_possible(build: Callable[[bool], Any]) -> Any:
    try:
        return build(True)
    except RuntimeError as error:
        if "cannot cache" not in str(error):
            raise
        return build(False)


def _compile(
    kernel: Any,
    kinds: tuple[Any, ...],
    dtype: torch.dtype,
    lanes: int,
    contract: bool,
    constants: Mapping[str, Any],
    words: list[Any],
) -> _Variant:
    # Numba's disk cache goes by name and ignores flags, globals and helpers, so the name holds a hash of them all.
    identity = repr((maths.describe(kernel, constants), kinds, dtype, lanes, contract, _runtime_source()))
    suffix = f"_{kernel.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
    real = values.DOUBLE if dtype == torch.float64 else values.FLOAT
    options: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"} if contract else False}
    inlined: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    jit = numba.njit(**options, **inlined)
    scope = {
        "READ": bridge.stage(_reader(kinds), real, lanes),
        "KERNEL": _lower(kernel, real, lanes, constants, suffix, jit),
    }
    entry = maths.rebind(_entry, scope, suffix)  # type: ignore[arg-type]
    compiled = _cached_if_possible(lambda on: numba.cfunc("void(int64, int64, int64)", cache=on, **options)(entry))
    layout = "".join("d" if type(word) is float else "q" for word in words)
    return _Variant(compiled, _ENTRY(compiled.address), struct.Struct(layout).pack)


@intrinsic
def _call(context: Any, entry: Any, worker: Any, workers: Any, block: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> None:
        function = ir.FunctionType(ir.VoidType(), [values.LONG] * 3)
        builder.call(builder.inttoptr(args[0], function.as_pointer()), args[1:])

    return numba.void(*[numba.int64] * 4), generate


def _spread(entry: int, workers: int, block: int) -> None:
    for worker in numba.prange(workers):
        _call(entry, numba.int64(worker), workers, block)  # type: ignore[call-arg]


@cache
def _driver() -> Any:
    threads = torch.get_num_threads()
    numba.get_num_threads()
    # Starting Numba's pool overwrites the OpenMP thread count that torch shares with it.
    torch.set_num_threads(threads)
    signature = "void(int64, int64, int64)"
    return _cached_if_possible(lambda on: numba.njit(signature, parallel=True, nogil=True, cache=on)(_spread))
