"""The ODE solver's settings, and the words for each way in which a subject can fail."""

from typing import NamedTuple

from torch import Tensor

from . import layout as L
from .report import SolveReport

_REASONS = {
    L.NOT_FINITE: "an initial state or parameter is not finite",
    L.DIVERGED: "the solution blew up or left the function's domain",
    L.STEP_LIMIT: "it needed more than max_steps steps",
    L.EARLY_DOSE: "a lag or bioavailability is negative",
    L.OVERLAP: "a steady-state dose, with its lag, ends after the next one is due",
    L.UNSTEADY: "no steady state was reached in max_steps steps",
}


class Settings(NamedTuple):
    rtol: float
    atol: float
    max_step: float
    max_steps: int
    stiff: bool | None
    adjoint: bool | None


def describe(status: Tensor, stochastic: bool = False) -> SolveReport:
    failed = status != L.SOLVED
    codes = status[failed].unique().tolist() if failed.any() else []
    return SolveReport(failed, stochastic, "; or ".join(_REASONS[code] for code in codes))
