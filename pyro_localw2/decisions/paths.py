"""Run a stochastic model on from its filtered states."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..data import Trajectories
from ..dynamics.eager import Batched
from ..dynamics.sde.increments import draw
from ..dynamics.sde.scheme import SDE
from ..likelihood.filters.ensembles import State, advance
from ..likelihood.filters.filtering import Filter, Filtered

_LOST, _FEWEST = 6.0, 2.0
"""Root mean square innovations, and effective particles, at which a filter has collapsed."""


def collapsed(filtered: Filtered, seen: Tensor) -> Tensor:
    """``(B,)``: whether the filter has lost the subject, by the end of its data."""
    gap, scale, terms = filtered.innovations
    late = seen & (seen.flip(1).cumsum(1).flip(1) <= 5)
    miss = ((gap / scale).square() * late).sum((1, 2)) / late.sum((1, 2)).clamp(min=1)
    surprise = ((-terms - scale.log()) * late).sum((1, 2)) / late.sum((1, 2)).clamp(min=1)
    starved = ((filtered.effective < _FEWEST) & late.any(2)).sum(1) > 1
    # A jump is many SDs of a Gaussian, but no surprise to the particles.
    return ~(torch.minimum(miss, 2 * surprise) < _LOST**2) | starved


def with_times(data: Trajectories, times: Tensor) -> tuple[Trajectories, Tensor]:
    """The data with gaps at these ``(N, T)`` further times, and where those have gone."""
    both = torch.cat([data.times.expand(len(data), -1), times.to(data.times)], 1)
    merged, order = both.sort(stable=True)

    def spread(field: Tensor | None, fill: float) -> Tensor | None:
        if field is None:
            return None
        padded = torch.nn.functional.pad(field, (0, 0, 0, times.shape[1]), value=fill)
        return padded.gather(1, order[..., None].expand_as(padded))

    limits = {"lower": spread(data.lower, -torch.inf), "upper": spread(data.upper, torch.inf)}
    wider = data.replace(times=merged, values=spread(data.values, torch.nan), **limits)
    return wider, order.argsort(1)[:, data.times.shape[-1] :]


def resumed(sde: SDE, now: Tensor) -> SDE:
    """From each subject's time ``now``, to which earlier outputs are moved."""
    times = torch.maximum(sde.problem.times.double(), now[:, None].to(sde.problem.device))
    return replace(sde, problem=replace(sde.problem, times=times), start=now.cpu().numpy())


def simulated(plan: Filter, sde: SDE, initial: Tensor, modes: Tensor | None = None) -> Tensor:
    """``(B, T, S)`` paths, NaN if they fail. ``modes`` are ``(B, count, noises)`` standard Normals.

    They take the place of the slowest cosine waves in the noise, which leaves its law as it is.
    """
    problem, grid, scheme = replace(sde.problem, initial=initial), plan.grid(sde), plan.scheme(sde)
    noise = draw(problem, grid, scheme.noises, sde.terms, sde.rate)
    if modes is not None and (steps := noise.shape[1]):
        count, brownian = min(modes.shape[1], steps), noise[: scheme.noises]
        phases = torch.arange(count)[:, None] * (torch.arange(steps) + 0.5) * np.pi / steps
        waves = torch.nn.functional.normalize(phases.cos(), dim=1).to(noise)
        brownian += waves.T @ (modes[:, :count].permute(2, 1, 0).to(noise) - waves @ brownian)
    return scheme.or_nan(problem, grid, sde.rate, noise)


def moments(plan: Filter, sde: SDE, state: State) -> State:
    """``(B, T, ...)`` means and roots at the SDE's times, where it has no jumps."""
    grid, scheme, states = plan.grid(sde), plan.scheme(sde), []
    for first, last in zip([0, *grid.ends], grid.ends, strict=False):
        advanced = advance(sde, scheme, state, grid.clock[:, first : last + 1], 1)
        state = State(*(x[0] for x in advanced))
        states.append(state)
    return State(*(torch.stack(x, 1) for x in zip(*states, strict=True)))


def is_gaussian_process(sde: SDE, paths: Tensor) -> bool:
    """Whether, around these paths, the drift is linear and the diffusion does not vary."""
    terms, problem = sde.terms, sde.problem
    if terms.jump is not None:
        return False
    points = paths[:, -1].nan_to_num(1.0)
    move = (points.abs() + points.std(0, correction=0)) * torch.randn_like(points)
    clock, args = problem.flat(problem.times[..., -1].to(points)), problem.flat_args()
    for function, order in ((terms.drift, 2), (terms.diffusion, 1)):
        if function is not None:
            term = Batched(function, problem.args)
            values = torch.stack([term(clock, points + x * move, args) for x in (-1, 0, 1)])
            if not (values.diff(order, 0).abs() <= 1e-6 * values.abs().amax(0)).all():
                return False
    return True
