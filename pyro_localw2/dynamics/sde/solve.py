"""``solve_sde``: Itô diffusions with compensated Poisson jumps."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._devices import device_memory
from ...compiler import layout as L
from ...data import Stepwise
from ..eager import Function
from ..gradients import refuse_tangents, refuse_transforms
from ..occasions import ByOccasion
from ..problem import Problem, pose, require_positive, start_times, time_like, to_numpy
from ..solution import Solution, adrift, publish
from . import stepping
from .increments import Grid, Terms, count_noises, draw, make_grid
from .scheme import SDE, THREAD, scheme_of
from .step_size import choose_step

_METHODS = ("euler", "exponential", "milstein", "srk")


def solve_sde(
    drift: Function,
    diffusion: Function | None,
    initial: Tensor | Sequence[Any],
    times: Tensor | Sequence[float],
    *,
    args: Sequence[Any] = (),
    t0: Tensor | float | None = None,
    jump: Function | None = None,
    jump_sd: Function | None = None,
    rate: Tensor | float = 1.0,
    dt: float | None = None,
    method: str = "euler",
    max_steps: int = 100_000,
    compiled: bool | None = None,
) -> Tensor:
    """Draw one path of ``dX = drift dt + diffusion dB + jump (dN - rate dt)`` for every subject.

    Each function is called as ``f(t, state, *args)`` for one subject. ``initial``, ``times``,
    ``args``, ``t0`` and the result are as in `solve_ode`. The noise follows torch's seed.

    Args:
        diffusion: Returns ``(S,)`` or a scalar for one independent noise in each state,
            ``(S, 1)`` for one noise shared by all, or ``(S, K)`` for K noises. None for none.
        jump: Returns ``(S,)``: what an event of the Poisson process N adds to the state.
        jump_sd: Makes each jump Normal, with mean ``jump`` and this SD.
        rate: Events per unit of time; broadcasts against ``(..., N)``. A count has no derivative,
            so the gradient of ``rate`` scales the compensated jumps by its square root, which is
            right for the mean and variance of an increment.
        dt: The longest step. By default a hundredth of the span, halved until a few pilot paths
            put the error of a variance below about 6%. Steps land on every output.
        method: ``"euler"``; ``"exponential"``, which integrates each state's own decay exactly,
            as the high modes of an SPDE need; or torchsde's ``"milstein"`` and ``"srk"``.
        max_steps: More steps than this is an error.
        compiled: True makes an untraceable function an error; False goes straight to torch.

    >>> paths = solve_sde(lambda t, x: -x, lambda t, x: 0.5, torch.ones(200, 1), [0.0, 1.0])
    >>> paths.shape
    torch.Size([200, 2, 1])
    """
    terms = Terms(drift, diffusion, jump, jump_sd)

    def posed() -> SDE:
        refuse_transforms("solve_sde")
        refuse_tangents(times, t0, rate)
        require_positive(dt=dt, max_steps=max_steps)
        start, rates = time_like(t0, "t0"), time_like(rate, "rate")
        assert rates is not None
        problem = pose(initial, times, args, {"t0": start, "rate": rates})
        _check(terms, problem, start, rates, method)
        begin = start_times(problem, start, None) if problem.count else np.zeros(())
        return SDE(terms, problem, begin, rates, dt, method, compiled)

    if THREAD.stand_in is not None:
        return THREAD.stand_in(posed)
    sde = posed()
    problem, begin, rates = sde.problem, sde.start, sde.rate
    shape = (*problem.batch, problem.times.shape[-1], problem.size)
    if not problem.count:
        return torch.zeros(shape, dtype=problem.dtype, device=problem.device)
    status = _screen(problem, rates)
    with device_memory("solving an SDE", "Use a smaller batch_size or a larger dt"):
        if dt is None:
            quick = "euler" if method in _METHODS[2:] else method
            pilot = partial(_solve, terms, method=quick, compiled=compiled, quiet=True)
            dt = choose_step(terms, problem, begin, rates, method, max_steps, pilot)
        grid = make_grid(problem, begin, dt, max_steps)
        values = _solve(terms, problem, grid, rates, status, method, compiled)
    return publish(Solution(values.reshape(shape), status, True, adrift(problem.times, t0)))


def _check(terms: Terms, problem: Problem, t0: Tensor | None, rate: Tensor, method: str) -> None:
    if method not in _METHODS:
        raise ValueError(f"method must be one of {_METHODS}, but got {method!r}.")
    if terms.jump is None and terms.jump_sd is not None:
        raise ValueError("jump_sd needs jump, the mean size of a jump, which may return 0.")
    if method in _METHODS[2:] and (terms.jump is not None or terms.diffusion is None):
        raise ValueError(f'method="{method}" needs a diffusion and no jumps. Use method="euler".')
    if any(isinstance(arg, Stepwise | ByOccasion) for arg in problem.args):
        raise ValueError(
            "solve_sde does not take a Stepwise or a value by occasion. Use torch.where on t."
        )
    if problem.times.requires_grad or (t0 is not None and t0.requires_grad):
        raise ValueError("solve_sde has no gradient for times or t0. Detach them.")
    if not rate.dim() and not rate.requires_grad and not rate >= 0:
        raise ValueError(f"rate must be at least 0, but got {float(rate):g}.")


def _screen(problem: Problem, rate: Tensor) -> np.ndarray:
    """Each subject's status before the first step."""
    status = np.zeros(problem.batch, np.int64)
    broken = ~np.isfinite(to_numpy(problem.initial)).all(-1) | ~np.isfinite(to_numpy(rate))
    for tensor in problem.tensors:
        broken = broken | np.isnan(to_numpy(tensor))
    status[...] = np.where(broken, L.NOT_FINITE, L.NEGATIVE_RATE * (to_numpy(rate) < 0))
    return status.reshape(-1)


def _solve(
    terms: Terms,
    problem: Problem,
    grid: Grid,
    rate: Tensor,
    status: np.ndarray,
    method: str,
    compiled: bool | None,
    quiet: bool = False,
) -> Tensor:
    if method not in _METHODS[2:]:
        scheme = scheme_of(terms, problem, grid, method, compiled, quiet)
        noise = draw(problem, grid, scheme.noises, terms, rate)
        return scheme.paths(problem, grid, rate, noise, status)
    shapes = stepping.result_shapes(terms, problem, grid)
    noises, matrix = count_noises(shapes, problem.size), len(shapes[1] or ()) == 2
    if matrix and noises > 1:
        raise ValueError(
            f'method="{method}" takes diagonal or scalar noise, but diffusion returned a '
            f'matrix for {noises} noises. Use method="euler".'
        )
    paths = stepping.higher_order(terms, problem, grid, method, scalar=matrix)
    return stepping.survivors(paths, problem, status)
