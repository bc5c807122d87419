"""What a solve gives: its values, and each subject's status, which belongs to that call alone."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import torch
from pyro.poutine import Trace
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor

from ..compiler import layout as L
from ..data.start import start_of

_REASONS = {
    L.NOT_FINITE: "an initial state or parameter is not finite",
    L.DIVERGED: "the solution blew up or left the function's domain",
    L.STEP_LIMIT: "it needed more than max_steps steps",
    L.EARLY_DOSE: "a lag or bioavailability is negative, or a rate, duration or delay not positive",
    L.OVERLAP: "a steady-state dose, with its lag, lasts for over a million intervals",
    L.SINGULAR: "a time at which the function is singular, such as a lag, has no gradient",
    L.NEGATIVE_RATE: "the jump rate is negative",
    L.UNSTEADY: "no steady state was reached, as when a state only accumulates",
}


@dataclass(frozen=True)
class Solution:
    """``values`` are ``(..., N, T, S)``, and ``status`` has one of the layout's codes for each."""

    values: Tensor
    status: np.ndarray
    stochastic: bool = False
    adrift: Tensor | None = None
    """The times, if nothing but the first of them said when to start."""
    compiled: bool = False

    @cached_property
    def any_failed(self) -> bool:
        return bool((self.status != L.SOLVED).any())

    @cached_property
    def failed(self) -> Tensor:
        """``(..., N)`` booleans."""
        flags = torch.from_numpy(np.asarray(self.status != L.SOLVED))
        return flags.reshape(self.values.shape[:-2]).to(self.values.device)

    @property
    def reason(self) -> str:
        return "; or ".join(_REASONS[code] for code in np.unique(self.status) if code != L.SOLVED)


class _OfThread(threading.local):
    """Pyro's handlers belong to the process, so they cannot say whose solve this is."""

    def __init__(self) -> None:
        self.collected: list[Solution] | None = None
        self.by_trace: WeakKeyDictionary[Trace, list[Solution]] = WeakKeyDictionary()


_THREAD = _OfThread()


@contextmanager
def collecting() -> Iterator[list[Solution]]:
    """The solutions of this thread in the block. The caller answers for their failures."""
    outer, _THREAD.collected = _THREAD.collected, []
    try:
        yield _THREAD.collected
    finally:
        _THREAD.collected = outer


def solutions_so_far() -> list[Solution]:
    """Those of the model run in progress. Each of Pyro's algorithms runs under a fresh trace."""
    if _THREAD.collected is not None:
        return _THREAD.collected
    traces = [x.trace for x in _PYRO_STACK if isinstance(x, TraceMessenger) and not x.param_only]
    return _THREAD.by_trace.setdefault(traces[-1], []) if traces else []


def adrift(times: Tensor, *starts: object) -> Tensor | None:
    return times if all(x is None for x in (start_of(times), *starts)) else None


def publish(solution: Solution) -> Tensor:
    """File a solution with the run in progress, and warn of a failure that nobody answers for."""
    solutions_so_far().append(solution)
    if solution.any_failed and _THREAD.collected is None:
        failed = solution.failed.reshape(-1, *solution.failed.shape[-1:])
        rows = failed.any(0).reshape(-1).nonzero().flatten().tolist()
        # An algorithm runs the model many times, and Python shows equal warnings once.
        in_a_run = bool(solutions_so_far())
        who = "some subjects" if in_a_run else f"{len(rows)} subject(s), at index {rows[:10]}"
        warnings.warn(
            f"The solver failed for {who}: {solution.reason}. Their trajectories hold the last "
            "state that was reached, and observe gives them no likelihood.",
            RuntimeWarning,
            stacklevel=3,
        )
    return solution.values
