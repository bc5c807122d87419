"""What a solver tells the rest of the model run: which subjects failed, and if it was random."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from pyro.poutine import Trace
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor


@dataclass(frozen=True)
class SolveReport:
    """One solve. ``failed`` is boolean, ``(..., N)``; ``reason`` says why, if any did."""

    failed: Tensor
    stochastic: bool = False
    reason: str = ""

    @cached_property
    def any_failed(self) -> bool:
        return bool(self.failed.any())


# Every Pyro algorithm runs the model under a fresh trace, so a report filed under that trace
# can never be mistaken for one of a later run.
_REPORTS: WeakKeyDictionary[Trace, list[SolveReport]] = WeakKeyDictionary()


def _open_traces() -> list[Trace]:
    return [handler.trace for handler in _PYRO_STACK if isinstance(handler, TraceMessenger)]


def publish(report: SolveReport) -> None:
    """File a report with the model run in progress; outside one, warn of any failure."""
    traces = _open_traces()
    for trace in traces:
        _REPORTS.setdefault(trace, []).append(report)
    if not traces and report.any_failed:
        failed = report.failed.reshape(-1, *report.failed.shape[-1:])
        subjects = failed.any(0).reshape(-1).nonzero().flatten().tolist()
        warnings.warn(
            f"The solver failed for {len(subjects)} subject(s), at index {subjects[:10]}: "
            f"{report.reason}. Their trajectories hold the last state that was reached.",
            RuntimeWarning,
            stacklevel=3,
        )


def reports(trace: Trace | None = None) -> list[SolveReport]:
    """The reports filed under ``trace``, by default that of the model run in progress."""
    traces = _open_traces() if trace is None else [trace]
    return _REPORTS.get(traces[-1], []) if traces else []
