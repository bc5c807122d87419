"""The time and memory that a piece of work takes."""

import ctypes
import gc
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

_SAMPLE_EVERY = 0.02


@dataclass
class Cost:
    """The ``seconds`` and ``cpu_seconds`` of a fit, and the rise in resident ``memory_mb``."""

    seconds: float = math.nan
    cpu_seconds: float = math.nan
    memory_mb: float = math.nan


@contextmanager
def metered() -> Iterator[Cost]:
    """A `Cost` that is filled in when the block ends."""
    _release_free_memory()
    cost, done = Cost(), threading.Event()
    peak = before = _resident_mb()

    def watch() -> None:
        nonlocal peak
        while not done.wait(_SAMPLE_EVERY):
            peak = max(peak, _resident_mb())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    wall, cpu = time.perf_counter(), time.process_time()
    try:
        yield cost
    finally:
        cost.seconds, cost.cpu_seconds = time.perf_counter() - wall, time.process_time() - cpu
        done.set()
        watcher.join()
        cost.memory_mb = max(peak, _resident_mb()) - before


def _resident_mb() -> float:
    import psutil  # type: ignore[import-untyped]

    return psutil.Process().memory_info().rss / 1e6


def _release_free_memory() -> None:
    """Pages that an earlier method freed would otherwise hide what this one needs."""
    gc.collect()
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libc.so.6").malloc_trim(0)
