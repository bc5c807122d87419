"""Solve an SDE in torch: a plain Euler loop, or one of torchsde's higher-order schemes."""

from collections.abc import Callable
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compiler import layout as L
from ..eager import Batched, assemble
from ..problem import Problem
from .increments import Grid, Terms

# From the indices of some subjects to their trajectories.
Paths = Callable[[Tensor], Tensor]


def _flatten(problem: Problem, grid: Grid) -> tuple[Tensor, Tensor, list[Tensor]]:
    clock = torch.tensor(grid.clock, device=problem.device)
    initial = problem.flat(problem.initial.to(problem.dtype), problem.size)
    return clock.repeat(problem.count // len(clock), 1), initial, problem.flat_args()


def result_shapes(terms: Terms, problem: Problem, grid: Grid) -> list[tuple[int, ...] | None]:
    clock, initial, args = _flatten(problem, grid)
    point = (clock[:1, 0].to(problem.dtype), initial[:1], [x[:1] for x in args])
    with torch.no_grad():
        return [None if f is None else Batched(f, problem.args)(*point).shape[1:] for f in terms]


def euler(
    terms: Terms, problem: Problem, grid: Grid, noise: Tensor, noises: int, rate: Tensor
) -> Paths:
    clock, initial, tensors = _flatten(problem, grid)
    steps, noise = clock.diff().to(problem.dtype), noise.permute(2, 1, 0).to(problem.dtype)
    drivers = [steps[..., None], noise[..., :noises] * steps[..., None].sqrt()]
    if terms.jump is not None:
        rate = problem.flat(rate.to(problem.device, problem.dtype))[:, None, None]
        fixed, counts = rate.detach(), noise[..., noises : noises + 1]
        surrogate = 1 + (rate - fixed) / (2 * torch.where(fixed > 0, fixed, torch.inf))
        drivers += [counts - fixed * steps[..., None], counts.sqrt() * noise[..., noises + 1 :]]
        drivers[2:] = [surrogate * driver for driver in drivers[2:]]
    active = [(f, driver) for f, driver in zip(terms, drivers, strict=False) if f is not None]

    # One vmap around the whole path: entering it costs as much as a dozen operations.
    def path(clock: Tensor, state: Tensor, *args: Any) -> Tensor:
        states, parameters = [state], args[len(active) :]
        for time, *moves in zip(clock[:-1], *args[: len(active)], strict=True):
            for (function, _), move in zip(active, moves, strict=True):
                value = assemble(function(time, states[-1], *parameters), state).to(state.dtype)
                state = state + (value @ move if value.dim() == 2 else value * move)
            states.append(state)
        return torch.stack([states[end] for end in grid.ends])

    inputs = [driver for _, driver in active] + tensors
    paths = Batched(path, [*inputs[: len(active)], *problem.args])
    return lambda rows: paths(
        clock[rows].to(problem.dtype), initial[rows], [x[rows] for x in inputs]
    )


def higher_order(terms: Terms, problem: Problem, grid: Grid, method: str, scalar: bool) -> Paths:
    import torchsde

    assert terms.diffusion is not None
    clock, initial, tensors = _flatten(problem, grid)
    drift, diffusion = Batched(terms.drift, problem.args), Batched(terms.diffusion, problem.args)
    seeds = torch.randint(2**62, (len(grid.ends),)).tolist()  # torchsde ignores torch's seed

    def advance(state: Tensor, rows: Tensor, first: int, last: int, seed: int) -> Tensor:
        """Time counts steps here, so each subject has its own and lands on its output."""
        begin, args = clock[rows, first], [x[rows] for x in tensors]
        length = (clock[rows, last] - begin) / (last - first)

        def term(function: Batched, power: float, s: Tensor, y: Tensor) -> Tensor:
            value = function((begin + s * length).to(y.dtype), y[rows], args)
            value = value.reshape(len(rows), -1) * length[:, None].to(y.dtype) ** power
            # All subjects keep their rows, and so their noise, whichever of them have failed.
            return (0 * y).index_put((rows,), value)

        sde = SimpleNamespace(
            sde_type="ito",
            noise_type="scalar" if scalar else "diagonal",
            f=lambda s, y: term(drift, 1, s, y),
            g=lambda s, y: term(diffusion, 0.5, s, y).reshape(*y.shape, *[1] * scalar),
        )
        motion = torchsde.BrownianInterval(
            0.0, float(last - first), size=(len(state), 1 if scalar else problem.size), dt=1.0,
            dtype=state.dtype, device=state.device, entropy=seed,
            levy_area_approximation="space-time" if method == "srk" else "none",
        )  # fmt: skip
        span = state.new_tensor([0, last - first])
        return torchsde.sdeint(sde, state, span, bm=motion, method=method, dt=1.0)[-1]

    def paths(rows: Tensor) -> Tensor:
        state, states = torch.zeros_like(initial).index_put((rows,), initial[rows]), []
        for (first, last), seed in zip(pairwise([0, *grid.ends.tolist()]), seeds, strict=True):
            state = advance(state, rows, first, last, seed) if last > first else state
            states.append(state[rows])
        return torch.stack(states, 1)

    return paths


def survivors(paths: Paths, problem: Problem, status: np.ndarray) -> Tensor:
    """All trajectories. A failed subject is left out of the graph, where it would spread NaN."""
    values = problem.resting()
    while len(rows := torch.tensor(np.flatnonzero(status == L.SOLVED), device=problem.device)):
        solved = paths(rows)
        failed = ~(solved.abs() <= problem.largest).flatten(1).all(1)
        if not failed.any():
            return values.index_put((rows,), solved)
        status[rows[failed].cpu().numpy()] = L.DIVERGED
    return values
