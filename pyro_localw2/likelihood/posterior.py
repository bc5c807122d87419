"""Draws from each subject's posterior, and its marginal likelihood.

A subject may have several solutions, such as both of a flip-flop, or each alias of a frequency. The
search for them widens only for subjects that are seen to be rugged, so it costs the others little.
"""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray as Array
from torch import Tensor

from .._process import default_device
from ..model.bound import BoundModel, as_far_as
from ..model.run import Run, Source, Values
from .integral import Integral, settled
from .joint import IMPOSSIBLE, Joint
from .modes import Patches, cholesky, distinct, firsts, flipped, polished, search
from .parameters import Parameters
from .rules import sobol

PROPOSALS = 4
"""So many nodes are weighed for each draw that is returned."""
_ROUNDS = ((128, 6), (1024, 24), (4096, 64), (16_384, 128))
"""The draws from the population that each round scores, and how many of them it climbs from."""
_MATTERS, _NEWS = 7.0, 0.01
"""Nats behind the best solution, and the share of mass that a round must add for one more."""
_PILOTS, _LENGTH, _WARMUP = 4, 64, 60
"""Chains for each unit, and their steps. They start at equilibrium, so they only have to tune."""


class Sampled(NamedTuple):
    values: Values
    """``(draws, N, ...)``, equally weighted."""
    log_likelihood: Tensor
    effective: Tensor
    from_population: Tensor
    """The share of the population's own draws that would have been effective."""
    modes: Values
    """``(1, N, ...)``, if they were asked for."""


def solutions(at: Parameters, subjects: Array) -> Patches:
    """Every mode that matters."""
    joint = at.joint

    def counted(patches: Patches) -> Array:
        by_unit = np.bincount(patches.unit, minlength=len(joint) * joint.classes)
        return by_unit.reshape(len(joint), -1).max(1)

    def mass(patches: Patches) -> Array:
        return np.logaddexp.reduceat(patches.log_mass, firsts(patches.unit // joint.classes))

    modes = distinct(search(at, subjects, *_ROUNDS[0]), math.inf)
    # One poor second solution is common and harmless. A third says that there may be many.
    wanted = ((counted(distinct(modes, _MATTERS)) > 1) | (counted(modes) > 2))[subjects]
    wanted |= wanted.mean() > 0.25  # the model is rugged, and the others were only unlucky
    for draws, starts in _ROUNDS[1:]:
        if draws == _ROUNDS[-1][0]:  # which costs more than all the others, and is for aliases
            wanted &= counted(distinct(modes))[subjects] > 3
        if wanted.any():
            before = mass(modes)
            modes = distinct(Patches.joined(modes, search(at, subjects[wanted], draws, starts)))
            wanted = mass(modes) > before + _NEWS
    return distinct(modes)


def weighed(at: Parameters, modes: Patches, count: int) -> list[Integral]:
    """About ``count`` nodes for each unit, in a group for each number of patches."""
    size, classes = modes.mean.shape[1], at.joint.classes
    pilot = sobol(size, max(64, 2 ** math.ceil(math.log2(32 * size + 1))))
    patches = settled(Integral.of(at, modes, rule=pilot), 6)
    number = np.bincount(patches.unit // classes)[patches.unit // classes] // classes
    # Several solutions get their weights to about 0.01.
    sizes = np.where(number > 1, max(2 * count, 1024) >> np.log2(number).astype(int), count)
    sizes = sizes.clip(64)
    return [
        Integral.of(at, patches.take(sizes == x), rule=sobol(size, int(x)))
        for x in np.unique(sizes)
    ]


def draw_points(integral: Integral, draws: int) -> tuple[Array, Array]:
    """``(n, draws, d)`` equally weighted points of each subject, and their units."""
    patch, node = _resample(integral, integral.weights, len(integral.subjects), draws)
    return integral.points[patch, node], integral.patches.unit[patch]


def around_modes(
    at: Parameters, subjects: Array, draws: int, sampler: Any = None, with_modes: bool = False
) -> Sampled:
    """Importance sampling around each subject's solutions, from which a ``sampler`` goes on."""
    joint, modes, parts = at.joint, solutions(at, subjects), []
    groups = weighed(at, modes, 2 ** math.ceil(math.log2(PROPOSALS * draws)))
    for integral in groups:
        points, units = draw_points(integral, draws)
        squares = integral.by_subject(np.square(integral.weights).sum(1))
        effective, possible = 1 / squares, integral.terms > IMPOSSIBLE / 2
        if sampler is not None:
            walked, sizes = _walk(integral, modes, draws, sampler)
            place = np.searchsorted(np.unique(integral.patches.unit), units)
            points[possible] = walked[place, np.arange(draws)][possible]
            effective = sizes[place].mean(1)
        with np.errstate(all="ignore"):
            density = (
                joint.density(units[:, 0], points[:, :32], at.shared) - integral.terms[:, None]
            )
            sharpness = np.where(units[:, :32] == units[:, :1], np.exp(density.clip(max=700)), 1)
        numbers = np.where(possible, integral.terms, -np.inf), effective, 1 / sharpness.mean(1)
        values = site_values(joint, integral.subjects, points, units)
        peaks = Values()
        if with_modes:
            best = modes.take(np.isin(modes.unit // joint.classes, integral.subjects)).best(
                joint.classes
            )
            peaks = site_values(
                joint, integral.subjects, polished(at, best)[:, None], best.unit[:, None]
            )
        evidence, effect, share = map(torch.from_numpy, numbers)
        parts.append(Sampled(values, evidence, effect, share, peaks))
    return joined(parts, torch.from_numpy(np.concatenate([x.subjects for x in groups]).argsort()))


def site_values(joint: Joint, subjects: Array, points: Array, units: Array) -> Values:
    """``(K, n, ...)``, from ``(n, K, d)`` points and their units."""
    with default_device(joint.runner.device):
        given = torch.from_numpy(points).transpose(0, 1), units.T % joint.classes
        values = joint.layout.values(*given)[0]
        if not (centred := joint.layout.centred):
            return values

        def read(run: Run) -> Values:
            return {name: run.value_of(run.nodes[name]) for name in centred}

        bound = as_far_as(joint.bound.on(torch.from_numpy(subjects)), centred)
        with joint.shared.at(joint.shared.read()) as shared:
            kept = bound.map(read, joint.runner.fixed | shared, values, points.shape[1])
    etas = {site.name for site in joint.layout.etas.sites}
    return {name: x for name, x in values.items() if name not in etas} | kept


def joined(parts: list[Sampled], order: Tensor | slice = slice(None)) -> Sampled:
    def whole(each: tuple[Any, ...]) -> Any:
        if isinstance(each[0], Tensor):
            return torch.cat(each)[order]
        return {name: torch.cat([x[name] for x in each], 1)[:, order] for name in each[0]}

    return Sampled(*map(whole, zip(*parts, strict=True)))


def _resample(integral: Integral, weights: Array, groups: int, count: int) -> tuple[Array, Array]:
    """The patches and nodes of ``(groups, count)`` draws, whose weights add up to 1 in a group."""
    # In the order of one coordinate, each solution gets its share of the draws almost exactly.
    order = integral.points[..., :1].sum(2).argsort(1)
    index = _systematic(np.take_along_axis(weights, order, 1).ravel(), groups, count)
    return index // order.shape[1], order.ravel()[index]


def _systematic(weights: Array, groups: int, count: int) -> Array:
    """In a random order within each group."""
    strata = torch.rand(groups, count, device="cpu").argsort(1).numpy()
    within = 0.001 + 0.998 * torch.rand(groups, 1, device="cpu").double().numpy()
    return np.searchsorted(weights.cumsum(), np.arange(groups)[:, None] + (strata + within) / count)


def _walk(integral: Integral, modes: Patches, draws: int, sampler: Any) -> tuple[Array, Array]:
    """The ``(U, draws, d)`` points of each unit's Markov chains, and their least effective size."""
    from pyro.ops.stats import effective_sample_size

    from ..samplers.density import Density  # only now, so that importing the package stays quick
    from ..samplers.frame import Frame
    from ..samplers.leaping import LeapChains
    from ..samplers.running import chains_of, run_chains

    at, kind = integral.at, chains_of(sampler)
    units, owner = np.unique(integral.patches.unit, return_inverse=True)
    modes = modes.take(np.isin(modes.unit, units))
    heads, numbers = firsts(modes.unit), np.bincount(modes.unit)[units]
    peaks = modes.mean[
        heads[:, None] + np.arange(numbers.max()) * (np.arange(numbers.max()) < numbers[:, None])
    ]
    frame = Frame(*map(torch.from_numpy, (peaks[:, :1], _lower(modes.root[heads]))))
    possible = torch.from_numpy(modes.log_mass[heads, None] > IMPOSSIBLE / 2)

    def log_prob(z: Tensor) -> Tensor:
        points = frame.place(z).nan_to_num(0.0).contiguous().numpy()
        value = at.joint.density(units, points, at.shared) + at.log_prob(units, points)
        return torch.where(possible, torch.from_numpy(value), -z.square().sum(2) / 2)

    if kind is not LeapChains and len(distinct(modes, _MATTERS).unit) > len(units):
        warnings.warn(
            "Some subjects have several solutions, between which this sampler does not leap, so "
            "their weights are wrong. Leave sampler out, or pass 'leap_point'.",
            stacklevel=2,
        )
    weights = integral.weights + 1e-300
    weights /= np.bincount(owner, weights.sum(1))[owner, None]
    start = integral.points[_resample(integral, weights, len(units), _PILOTS)]
    given = (frame.locate(torch.from_numpy(x)) for x in (start, peaks))
    count = max(_PILOTS, draws // _LENGTH)
    chains = kind(Density.by_differences(log_prob), *given)
    drawn = run_chains(chains, _WARMUP, count, math.ceil(draws / count))
    lost = f"{int(drawn.diverged.sum())} of the sampler's {drawn.diverged.numel()} draws diverged."
    for message in drawn.doubts + [lost] * bool(drawn.diverged.any()):
        warnings.warn(message, stacklevel=2)
    # The estimate is negative for a chain so antithetic that it beats independent draws.
    sizes = effective_sample_size(drawn.points, 1, 2).nan_to_num(1.0)
    effective = sizes.masked_fill(sizes < 0, draws).amin(1).clamp(max=draws)
    return frame.place(drawn.points.flatten(1, 2)[:, :draws]).numpy(), effective.numpy()


def _lower(root: Array) -> Array:
    return cholesky(root @ flipped(root))


def from_population(bound: BoundModel, shared: Values, own: Source, draws: int) -> Sampled:
    """Importance sampling from the population, which serves for random dynamics too."""

    def read(run: Run) -> Values:
        values = {site["name"]: run.value_of(site) for site in run.latent(per_subject=True)}
        return values | {"": run.log_likelihood()}

    count = 2 * PROPOSALS * draws
    drawn = bound.map(read, shared, own, count)
    log_weights = drawn.pop("").T.cpu()
    weights = log_weights.softmax(1).nan_to_num(1 / count)
    index = torch.from_numpy(_systematic(weights.numpy().ravel(), len(weights), draws).T % count)
    values = {name: x[index, torch.arange(len(bound))] for name, x in drawn.items()}
    evidence, effective = log_weights.logsumexp(1) - math.log(count), 1 / weights.square().sum(1)
    middle = {name: x.median(0, keepdim=True).values for name, x in values.items()}
    return Sampled(values, evidence, effective, torch.ones_like(effective), middle)
