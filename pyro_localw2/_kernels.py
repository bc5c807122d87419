"""Compile numba kernels and run them on as many threads as torch uses."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

if TYPE_CHECKING:  # the package is built without it
    import torch

# Contiguous arrays, by their elements and axes. A kernel that is annotated with these throughout is
# compiled when the package is built. A Float is of either precision, the same in one call.
Real1 = Annotated[np.ndarray, "float64", 1]
Real2 = Annotated[np.ndarray, "float64", 2]
Real3 = Annotated[np.ndarray, "float64", 3]
Real4 = Annotated[np.ndarray, "float64", 4]
Int1 = Annotated[np.ndarray, "int64", 1]
Int2 = Annotated[np.ndarray, "int64", 2]
Int3 = Annotated[np.ndarray, "int64", 3]
Bool2 = Annotated[np.ndarray, "boolean", 2]
Float1 = Annotated[np.ndarray, "float", 1]
Float2 = Annotated[np.ndarray, "float", 2]
Float3 = Annotated[np.ndarray, "float", 3]

_PROGRESS: ContextVar[bool | None] = ContextVar("progress", default=None)
_HELD: ContextVar[int | None] = ContextVar("threads", default=None)
_IN_CHUNK = ContextVar("in_chunk", default=False)


@contextmanager
def showing_compiles(shown: bool) -> Iterator[None]:
    """Outside such a block, a compile is shown only on a terminal."""
    token = _PROGRESS.set(shown)
    try:
        yield
    finally:
        _PROGRESS.reset(token)


@cache
def _say_once() -> None:
    from tqdm.auto import tqdm

    tqdm.write("Compiling kernels. This takes some seconds, once on a machine.", sys.stderr)


def _announce() -> None:
    shown = _PROGRESS.get()
    if sys.stderr is not None and (sys.stderr.isatty() if shown is None else shown):
        _say_once()


@cache
def _watch() -> None:
    from ._kernel_cache import watch_compiles

    watch_compiles(_announce)


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """``numba.njit`` without the GIL, and cached on disk. A kernel cannot allocate.

    Without reference counts, passing arrays about costs nothing, and it compiles in half the time.
    """

    def compile_lazily(function: Callable[..., Any]) -> Any:
        import numba

        from ._kernel_cache import KernelCache

        _watch()
        usual = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
        chosen: dict[str, Any] = usual | options
        compiled = numba.njit(**chosen)(function)
        compiled._cache = KernelCache(function)  # noqa: SLF001 (numba has no public hook)
        return compiled

    return compile_lazily


def as_array(tensor: "torch.Tensor") -> np.ndarray:
    """The one layout that the kernels are compiled for: contiguous float64 on the CPU."""
    return np.ascontiguousarray(tensor.detach().cpu().double().numpy())


@cache
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, thread_name_prefix="pyro_localw2")


if hasattr(os, "register_at_fork"):
    # A forked child inherits the pools but none of their threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def thread_count() -> int:
    import torch

    return _HELD.get() or torch.get_num_threads()


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def threads_to_kernels(enabled: bool = True) -> Iterator[None]:
    """Leave torch and NumPy one thread. Theirs spin after a call, on the cores that ours need."""
    import torch

    if not enabled or (count := torch.get_num_threads()) == 1:
        yield
        return
    token = _HELD.set(count)
    torch.set_num_threads(1)
    try:
        with _blas().limit(limits=1):
            yield
    finally:
        torch.set_num_threads(count)
        _HELD.reset(token)


def run_in_chunks(work: Callable[[int, int], Any], count: int, *, grain: int = 1) -> None:
    """Call ``work(start, stop)`` on disjoint ranges that cover ``range(count)``.

    Each thread gets at least ``grain`` items. numba's own ``parallel=True`` is avoided because it
    loads a second OpenMP runtime, which resets torch's thread count and kills forked children.
    A call from inside ``work`` stays on its thread, since the others are taken.
    """
    threads = thread_count()
    chunks = min(threads, count // max(grain, 1))
    if chunks <= 1 or _IN_CHUNK.get():
        work(0, count)
        return

    def chunk(start: int, stop: int) -> None:
        token = _IN_CHUNK.set(True)
        try:
            work(start, stop)
        finally:
            _IN_CHUNK.reset(token)

    first, *others = pairwise(count * i // chunks for i in range(chunks + 1))
    pending = [_pool(threads - 1).submit(chunk, *span) for span in others]
    try:
        chunk(*first)
    finally:
        for future in pending:
            future.result()
