"""The likelihood of a subject whose dynamics are random, and its state given its past.

An ensemble filter carries the state from one measurement to the next. Without noise its forecast is
the transition density. For jumps there is one particle, itself an ensemble, for each number of them
in an interval. For counts and other noise that is not Gaussian, particles drawn from the ensemble's
answer are weighted by the exact likelihood.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import LogNormal

from ...dynamics.problem import to_numpy
from ...dynamics.sde.increments import Grid, make_grid
from ...dynamics.sde.scheme import SDE, Scheme, scheme_of
from ...model.bound import BoundModel, Own
from ...model.run import Run, Values
from ...model.study import Study, join
from ...settings import SETTINGS
from ..applicability import OutOfReach
from .ensembles import Innovations, State, advance, design, gathered, placed, times, transform
from .sensing import Sensor, is_gaussian

_PILOTS, _MOST_STEPS, _AT_ONCE = 32, 10**6, 2**18


class Filtered(NamedTuple):
    """What is ``(B, T, ...)`` at each time, once that time's values are taken in."""

    state: State
    innovations: Innovations
    each: Innovations
    """``(B, T, counts, D)`` given each number of jumps, with its probability as ``terms``."""
    effective: Tensor
    """``(B, T)`` particles, where the noise is not Gaussian."""


@dataclass(frozen=True)
class Filter:
    """Its steps and particles stay the same for all parameters, so that it is smooth in them."""

    linear: bool
    dt: float
    parts: int
    """Into how many each step of ``dt`` is divided."""
    counts: int
    """One more than the most jumps in an interval."""
    method: str
    work: int = 0
    """The steps of single states that one subject takes."""

    @staticmethod
    def of(bound: BoundModel, shared: Values, own: Own) -> "Filter":
        """The cheapest filter that is accurate at these values, or `OutOfReach`."""
        if not bound.divisible:
            raise OutOfReach("a filter needs a plate whose size follows the model's arguments")
        run = bound.run(shared, own)
        rows = torch.linspace(0, len(bound) - 1, min(len(bound), _PILOTS)).long()
        values = {x["name"]: run.value_of(x)[0, rows] for x in run.latent(True)}
        sensor = Sensor(bound.on(rows), shared, values)
        sde = sensor.posed[0]
        if sde.problem.size > SETTINGS.most_states:
            raise OutOfReach(f"a filter follows at most {SETTINGS.most_states} states")
        if any(x.is_event or isinstance(x.until, Tensor) or x.unrecorded for x in run.sites):
            raise OutOfReach("a filter takes no events, and no rule on what was not recorded")
        if any(x.data is not None and x.data.limit is not None for x in run.sites):
            raise OutOfReach("a filter takes no values that are censored to an interval")
        paths = next(x.values for x in sensor.bound.run(shared, values).solutions if x.stochastic)
        linear = sensor.is_linear(paths.double().expand(len(rows), -1, -1))
        gaps = np.diff(make_grid(sde.problem, sde.start, np.inf, _MOST_STEPS).clock)
        given = sde.dt is not None and sde.method in ("euler", "exponential")
        dt = sde.dt or (float(np.median(gaps.max(0))) if gaps.size else 1.0)
        plan = Filter(linear, dt, 1, _counts(sde, gaps), sde.method if given else "euler")
        if not given and plan.scheme(sde).nodes is not None:
            plan = replace(plan, method="exponential")
        filtered = plan.run(sensor)
        while not given:
            halved = replace(plan, parts=2 * plan.parts)
            if not _error(filtered, finer := halved.run(sensor)) > 1:
                break
            plan, filtered = halved, finer
            if plan.parts == SETTINGS.most_parts:
                raise OutOfReach("the SDE changes too fast between measurements for a filter")
        if (filtered.innovations.terms.sum((1, 2)) < -1e9).double().mean() > 0.5:
            raise OutOfReach("some value is measured without noise, and no noise reaches its state")
        steps, size = plan.grid(sde).clock.shape[1] - 1, sde.problem.size
        per_leg = plan.scheme(sde).noises * steps // max(gaps.shape[1], 1)
        members = len(design(size + (per_leg if plan.counts > 1 else min(per_leg, max(15, size)))))
        return replace(plan, work=steps * members * plan.counts * size)

    def grid(self, sde: SDE) -> Grid:
        return make_grid(sde.problem, sde.start, self.dt, _MOST_STEPS, self.parts)

    def scheme(self, sde: SDE) -> Scheme:
        return scheme_of(sde.terms, sde.problem, self.grid(sde), self.method, sde.compiled, True)

    def sensors(
        self, bound: BoundModel, shared: Values, own: Values, count: int
    ) -> Iterator[Sensor]:
        """``count`` copies of the subjects, in as few stacks as memory allows."""
        most = max(1, _AT_ONCE * 16 // (len(bound) * max(self.work, 4 * bound.size)))
        for start in range(0, count, most):
            part = {name: x[start : start + most] for name, x in own.items()}
            yield Sensor.of(bound, shared, part, min(most, count - start))

    def run(self, sensor: Sensor, seen: Tensor | None = None) -> Filtered:
        """By default on all that was measured."""
        sde, run = sensor.posed
        grid, scheme, (size, side, jacobian) = self.grid(sde), self.scheme(sde), _values(run)
        seen = join([site.measured for site in run.sites], False) if seen is None else seen
        state, gaussian, steps = at_rest(sde), is_gaussian(run), []
        for column, (first, last) in enumerate(zip([0, *grid.ends], grid.ends, strict=False)):
            clock, known = grid.clock[:, first : last + 1], seen[:, column]
            ahead = advance(sde, scheme, state, clock, self.counts)
            sides = None if side is None else side[:, column]
            moments = self._forecasts(sensor, ahead, column)
            standard, by_count = transform(*moments, known, sides, size[:, column])
            effective = torch.full_like(state.mean[:, 0], torch.inf)[None]
            if not gaussian and known.any():
                standard, by_count, effective = _weighed(
                    sensor, column, ahead, standard, by_count, known
                )
            mean = ahead.mean + times(ahead.root, standard.mean[..., None])[..., 0]
            after = State(mean, times(ahead.root, standard.root))
            state, merged, weights = _merged(after, by_count, _log_counts(sde, clock, self.counts))
            conditional = (
                x.transpose(0, 1)
                for x in (*by_count[:2], weights[..., None].expand_as(by_count.gap))
            )
            steps.append((*state, *merged, *conditional, effective.amax(0)))
        mean, root, gap, scale, terms, *given, effective = (
            torch.stack(x, 1) for x in zip(*steps, strict=True)
        )
        # A path that has failed is not seen in the values that follow, if there are none.
        terms = terms - jacobian * gaussian * seen + 0 * mean.sum(2, keepdim=True) * seen
        return Filtered(
            State(mean, root), Innovations(gap, scale, terms), Innovations(*given), effective
        )

    def _forecasts(
        self, sensor: Sensor, ahead: State, column: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The mean gaps, their slopes along the root's columns, and the variance that is left."""
        if self.linear:
            gap, scale, slopes = (x[:, column] for x in sensor.linear)
            gap = gap + times(ahead.mean[..., None, :], slopes)[..., 0, :]
            return gap, times(ahead.root.mT, slopes), scale.square()
        points = design(ahead.mean.shape[-1]).to(ahead.mean)
        gap, scale = (_apart(x, len(points)) for x in sensor.read(_abreast(ahead, points), column))
        mean, slopes = gap.mean(2), points.T @ gap / len(points)
        left = (gap - mean[:, :, None] - points @ slopes).square() + scale.square()
        return mean, slopes, left.mean(2)


def at_rest(sde: SDE) -> State:
    mean = sde.problem.flat(sde.problem.initial.double(), sde.problem.size)
    return State(mean, mean.new_zeros(*mean.shape, mean.shape[1]))


def _abreast(state: State, points: Tensor) -> Tensor:
    """``(B, counts * M, S)``: the members along the axis that a model takes for time."""
    return placed(state, points).flatten(0, 1).transpose(0, 1)


def _apart(values: Tensor, members: int) -> Tensor:
    """From ``(B, counts * M, ...)`` to ``(counts, B, M, ...)``."""
    return values.unflatten(1, (-1, members)).transpose(0, 1)


def _values(run: Run) -> tuple[Tensor, Tensor | None, Tensor]:
    """Each value's magnitude, the side on which it is censored, and its logarithm's Jacobian."""
    values, limits = join([x.recorded for x in run.sites]).double(), Study(run.sites).limits
    logs = join([x.measured & isinstance(x.base, LogNormal) for x in run.sites], False)
    side = None
    if limits is not None:
        side = (values <= limits[0]).double() - (values >= limits[1]).double()
    jacobian = torch.where(logs if side is None else logs & (side == 0), values.log(), 0.0)
    return torch.where(logs, 1.0, values.abs()).nan_to_num(), side, jacobian.nan_to_num(0, 0, 0)


def _counts(sde: SDE, gaps: np.ndarray) -> int:
    from scipy.stats import poisson

    if sde.terms.jump is None:
        return 1
    # The rate may yet double while it is fitted.
    expected = 2 * np.quantile(to_numpy(sde.rate), 0.9) * gaps.max(initial=0)
    if not (counts := poisson.isf(SETTINGS.rare_count, expected) + 1) <= SETTINGS.most_jumps:
        raise OutOfReach("too many jumps fall between two measurements for a filter")
    return max(2, int(counts))


def _log_counts(sde: SDE, clock: np.ndarray, counts: int) -> Tensor | None:
    if counts == 1:
        return None
    elapsed = torch.tensor(clock[:, -1] - clock[:, 0], device=sde.problem.device)
    expected = sde.problem.flat(sde.rate.to(elapsed)) * elapsed
    number = torch.arange(counts).to(expected)[:, None]
    return (torch.xlogy(number, expected) - (number + 1).lgamma()).log_softmax(0)


def _merged(
    after: State, by_count: Innovations, log_prior: Tensor | None
) -> tuple[State, Innovations, Tensor]:
    """The state and the innovations over all numbers of jumps, and the weights of those."""
    if log_prior is None:
        first = State(*(x[0] for x in after)), Innovations(*(x[0] for x in by_count))
        return *first, torch.ones_like(after.mean[..., 0])
    terms = (by_count.terms + 0 * after.mean[..., :1]).nan_to_num(-1e300, -1e300, -1e300)
    running = torch.cat([log_prior[..., None], terms], 2).cumsum(2)
    shares, (gap, scale) = running.softmax(0), (x.nan_to_num(0, 0, 0) for x in by_count[:2])
    before, weights = shares[..., :-1], shares[..., -1]
    centre = (before * gap).sum(0)
    spread = (before * (scale.square() + (gap - centre).square())).sum(0).sqrt()
    mean, root = (x.nan_to_num(0, 0, 0) for x in after)
    within = (weights[..., None, None] * times(root, root.mT)).sum(0)
    merged = Innovations(centre, spread, running.logsumexp(0).diff(dim=1))
    return gathered(mean, weights, within), merged, weights


def _weighed(
    sensor: Sensor,
    column: int,
    ahead: State,
    standard: State,
    innovations: Innovations,
    seen: Tensor,
) -> tuple[State, Innovations, Tensor]:
    """Correct the Gaussian answer by particles, half from it and half from the forecast."""
    points = _particles(ahead.mean.shape[-1]).to(ahead.mean)
    near = State(standard.mean.nan_to_num(0, 0, 0), 1.2 * standard.root.nan_to_num(0, 0, 0))
    near = gathered(placed(near, points), more=1e-6 * torch.eye(points.shape[1]).to(points))
    particles = placed(near, points).movedim(1, 2)
    particles = torch.cat([particles, points.expand_as(particles)], 2)
    white = times(particles - near.mean[:, :, None], torch.linalg.inv_ex(near.root).inverse.mT)
    ratio = (particles.square() - white.square()).sum(-1) / 2
    ratio = ratio - near.root.diagonal(0, 2, 3).log().sum(2, keepdim=True)
    states = ahead.mean[:, :, None] + times(particles, ahead.root.mT)
    run = sensor.run(states.transpose(0, 1).flatten(1, 2), column)
    terms = torch.where(seen[:, None], join([x.log_terms() for x in run.sites])[0], 0.0).sum(2)
    base = -torch.nn.functional.softplus(ratio)
    weights = _apart(terms.nan_to_num(-1e300, -1e300, -1e300), particles.shape[2]) + base
    total, weights = weights.logsumexp(2) - base.logsumexp(2), weights.softmax(2)
    mean, root = gathered(particles.movedim(2, 1), weights.mT)
    any_seen = seen.any(1, keepdim=True)
    corrected = State(
        mean.where(any_seen, standard.mean), root.where(any_seen[..., None], standard.root)
    )
    shared = total[..., None] * seen / seen.sum(1, keepdim=True).clamp(min=1)
    return corrected, innovations._replace(terms=shared), 1 / weights.square().sum(2)


@cache
def _particles(size: int) -> Tensor:
    """Normal Sobol points in opposite pairs, with exactly unit covariance."""
    count = SETTINGS.particles * min(size, 4) // 4
    uniform = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(max(count, 2 * size))
    half = torch.special.ndtri((uniform.argsort(0).argsort(0).double() + 0.5) / len(uniform) / 2)
    half = half * (design(size)[torch.arange(len(half)) % (len(design(size)) // 2)]).to(half)
    half = half @ torch.linalg.inv(torch.linalg.cholesky(half.T @ half / len(half))).T
    return torch.cat([half, -half])


def _error(coarse: Filtered, fine: Filtered) -> float:
    """Of the coarser filter, for all but the worst subjects, as a multiple of what is allowed."""
    pairs = [(x.innovations.gap, x.innovations.scale) for x in (coarse, fine)]
    if (fine.innovations.terms.sum((1, 2)) < -1e9).all():
        return 0.0
    sds = [x.state.root.norm(dim=-1) for x in (coarse, fine)]
    noisy = sds[1] > 1e-4 * fine.state.mean.abs()
    errors = (
        (pairs[0][0] - pairs[1][0]).abs() / pairs[1][1] / 4,
        (pairs[0][1] / pairs[1][1]).log().abs(),
        torch.where(noisy, (sds[0] / sds[1]).log().abs(), 0.0),
    )
    counts = [(x != 0).sum((1, 2)).clamp(min=1) for x in errors]
    worst = torch.stack([x.sum((1, 2)) / n for x, n in zip(errors, counts, strict=True)]).amax(0)
    # The error is of first order in the step, so it is twice the difference.
    return 2 * float(worst.nan_to_num(1e9, 1e9).quantile(0.8)) / SETTINGS.filter_error
