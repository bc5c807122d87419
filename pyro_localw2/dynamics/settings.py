"""The ODE solver's settings, and the words for each way in which a subject can fail."""

from typing import NamedTuple

import numpy as np
import torch

from . import layout as L
from .problem import Problem
from .report import SolveReport

_REASONS = {
    L.NOT_FINITE: "an initial state or parameter is not finite",
    L.DIVERGED: "the solution blew up or left the function's domain",
    L.STEP_LIMIT: "it needed more than max_steps steps",
    L.EARLY_DOSE: "a lag or bioavailability is negative",
    L.OVERLAP: "a steady-state dose, with its lag, ends after the next one is due",
    L.NEGATIVE_RATE: "the jump rate is negative",
    L.UNSTEADY: "no steady state was reached in max_steps steps",
}


class Settings(NamedTuple):
    rtol: float
    atol: float
    max_step: float
    max_steps: int
    stiff: bool | None
    adjoint: bool | None


def describe(status: np.ndarray, problem: Problem, stochastic: bool = False) -> SolveReport:
    failed = np.asarray(status.reshape(problem.batch) != L.SOLVED)
    reasons = (_REASONS[code] for code in np.unique(status) if code) if failed.any() else ()
    flags = torch.from_numpy(failed)
    flags = flags if problem.is_cpu else flags.to(problem.device)
    return SolveReport(flags, stochastic, "; or ".join(reasons))
