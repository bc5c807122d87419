"""Choose the step of an SDE from how fast its terms change along a few pilot paths."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...compiler import layout as L
from ..eager import Batched
from ..problem import Problem
from .increments import Grid, Terms, make_grid

_FEWEST_STEPS, _MOST_HALVINGS = 100, 7
_MOST_DRAWS = 2**28
"""The noise of all steps is held in memory at once."""
_TOLERANCE = 0.06
"""The relative error of a variance or an amplitude, to first order in the step."""
_PILOTS = 8
_PROBES = (0.0173, 0.1459, 0.3820, 0.6180, 0.7639, 0.9443)
"""Shares of the span at which the pilots are looked at, away from round times."""

# From a problem, its grid, its jump rates and a status to fill in, to its paths.
Solver = Callable[[Problem, Grid, Tensor, np.ndarray], Tensor]


@torch.no_grad()
def choose_step(
    terms: Terms,
    problem: Problem,
    start: np.ndarray,
    rate: Tensor,
    method: str,
    max_steps: int,
    solve: Solver,
) -> float:
    """A hundredth of the span, halved until it is accurate.

    The pilots have noise of their own, since choosing by a path that is kept would bias it.
    """
    begin = torch.tensor(start, dtype=torch.float64, device=problem.device)
    begin, end = problem.flat(begin), problem.flat(problem.times[..., -1].to(begin))
    span = float((end - begin).max())
    if not 0 < span < np.inf:
        return 1.0
    rate, most = problem.flat(rate.to(begin)), _MOST_DRAWS // (problem.count * problem.size)
    most = min(most, max_steps - max(problem.times.shape[-1], len(_PROBES)))
    pilots, rows = _pilots(problem, begin, end, rate)
    begin, rate = begin[rows], rate[rows]
    steps, limit = _FEWEST_STEPS, min(_FEWEST_STEPS << _MOST_HALVINGS, most)

    def run(steps: int) -> tuple[int, float]:
        """How many pilots fail, and the number of steps that the rest call for."""
        grid = make_grid(pilots, begin.cpu().numpy(), span / steps, 2 * steps)
        status = np.zeros(len(rows), np.int64)
        paths = solve(pilots, grid, rate, status)
        failed = torch.from_numpy(status != L.SOLVED).to(problem.device)
        paths = torch.where(failed[:, None, None], pilots.initial[:, None], paths)
        error = _error_rate(terms, pilots, paths, rate, span / steps, method)
        return int(failed.sum()), span * error / _TOLERANCE

    failures, needed = run(steps)
    while (failures or needed > steps) and 2 * steps <= limit:
        # Paths on far too long a step say little about how much shorter it must be.
        wanted = min(2 * needed if needed > steps else limit, 16 * steps, limit)
        finer = steps << int(np.log2(wanted / steps))
        outcome = run(finer)
        if needed <= steps and outcome[0] >= failures:  # they blow up at any step
            break
        steps, (failures, needed) = finer, outcome
    if needed > steps:
        warnings.warn(
            "The SDE changes too fast for the shortest step that is chosen by default, so its "
            'paths may be inaccurate. Pass a smaller dt, or method="exponential" if each state '
            "decays fast by itself.",
            RuntimeWarning,
            stacklevel=4,
        )
    return span / steps


def _pilots(problem: Problem, begin: Tensor, end: Tensor, rate: Tensor) -> tuple[Problem, Tensor]:
    """A few subjects, among them those at the ends of each arg's range, seen at the probes."""
    initial = problem.flat(problem.initial.to(problem.dtype), problem.size)
    tensors = problem.flat_args()
    traits = torch.stack([x.to(begin) for x in (*tensors, initial.sum(1), end - begin, rate)])
    low, high = (torch.where(traits.isfinite(), traits, x) for x in (torch.inf, -torch.inf))
    spaced = torch.arange(_PILOTS, device=problem.device) * problem.count // _PILOTS
    rows = torch.cat([low.argmin(1), high.argmax(1), spaced]).unique()
    chosen = (x[rows] for x in tensors)
    args = tuple(next(chosen) if isinstance(arg, Tensor) else arg for arg in problem.args)
    times = begin[rows, None] + (end - begin)[rows, None] * begin.new_tensor(_PROBES)
    return replace(problem, initial=initial[rows], times=times, args=args, batch=(len(rows),)), rows


def _error_rate(
    terms: Terms, pilots: Problem, paths: Tensor, rate: Tensor, step: float, method: str
) -> float:
    """The worst pilot's relative error over the step's length."""
    errors = []
    for name, function in zip(Terms._fields, terms, strict=True):
        if function is None:
            continue
        slopes, pace = _slopes(Batched(function, pilots.args), pilots, paths, step)
        if name == "drift":
            error = _drift_error(slopes[..., 0], pilots, method == "exponential")
        else:  # the variance that the term adds to a state's logarithm
            error = 2 * slopes.diagonal(0, 2, 3).square().sum(2).mean(1).amax(1)
            error = error if name == "diffusion" else error * rate.cpu()
        errors += [error, pace / 2]
    worst = float(torch.cat(errors).nan_to_num(0, 0).max())
    return worst * _TOLERANCE**0.5 if method == "srk" else worst  # its error is of second order


def _drift_error(jacobians: Tensor, pilots: Problem, exponential: bool) -> Tensor:
    """Euler moves each rate λ by ``λ² dt / 2``, which adds up for as long as the mode lasts."""
    if exponential:
        jacobians.diagonal(0, 2, 3).zero_()
    rates = torch.linalg.eigvals(jacobians)
    rates = rates.gather(2, rates.abs().argsort())
    span = (pilots.times[:, -1:] - pilots.times[:, :1]).cpu()
    lifetime = span.minimum(1 / (-rates.real.mean(1)).clamp(min=1e-300))
    return (rates.abs().square().mean(1) * lifetime).amax(1) / 2


def _slopes(term: Batched, pilots: Problem, paths: Tensor, step: float) -> tuple[Tensor, Tensor]:
    """Slopes in the state, ``(B, probes, S, S, noises)``, and the relative pace in time, ``(B,)``.

    A slope is the gentler of the secants on either side, so that a root or a sign leaves it small.
    """
    count, probes, size = paths.shape
    reach = paths.abs().mean(1, keepdim=True)[..., None] / 50
    reach = torch.where(reach > 0, reach, 1e-3)
    # Each point is moved up and down each state, then in time, and then not at all.
    unit = torch.eye(size + 2, size + 1).to(paths)
    moves = torch.cat([-unit[:size], unit])
    states = paths[:, :, None] + moves[:, :size] * reach.mT
    times = (pilots.times[..., None] + moves[:, size] * step / 2).to(paths)
    args = [x.repeat_interleave(times[0].numel()) for x in pilots.tensors]
    values = term(times.flatten(), states.flatten(0, 2), args).cpu().double()
    values = values.reshape(*times.shape, values.shape[1] if values.dim() > 1 else 1, -1)
    down, up, later, _ = (values - values[:, :, -1:]).split([size, size, 1, 1], 2)
    slopes = torch.where(down.abs() < up.abs(), -down, up) / reach.cpu()[..., None]
    pace = later.abs().mean((1, 2)) / values[:, :, -2:].abs().mean((1, 2)) / (step / 2)
    slopes = slopes.nan_to_num(0, 0, 0).expand(count, probes, size, size, -1)
    return slopes.contiguous(), pace.nan_to_num(0, 0).amax((1, 2))
