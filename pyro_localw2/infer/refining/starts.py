"""Let the likelihood choose the basin, among transport's answer and starts around the priors."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array

from ...likelihood.marginal import Marginal
from ...likelihood.modes import Patches, distinct, search
from ...likelihood.parameters import Parameters
from ...likelihood.rules import rule_at
from ...population.population import Population
from ...population.shapes import Form, Shape
from ...settings import SETTINGS
from .maximum import History, climb_to_top
from .newton import HOPELESS, Maximum
from .scattering import best_of_many
from .spelling import absorbed

_DRAWS = 2048
Basin = Maximum[Marginal]


def searched(at: Parameters, subjects: Array, earlier: Patches | None = None) -> Marginal:
    """Around the modes of a thorough search, and any that were known."""
    modes = search(at, subjects, *SETTINGS.search)
    return Marginal.of(
        at, distinct(modes if earlier is None else Patches.joined(modes, earlier), most=3)
    )


def find_basins(transported: Parameters, history: History) -> list[Basin]:
    """The distinct maxima on some of the subjects and the coarsest rule, the best first."""
    everyone = np.flatnonzero(transported.joint.weights)
    (fewest, most), joint = SETTINGS.search_subjects, transported.joint
    count = SETTINGS.work // 32 // (joint.cost * joint.classes * len(rule_at(joint.layout.size, 0)))
    count = max(min(max(count, fewest), most), 2 * len(transported.used))
    subjects = np.sort(np.random.default_rng(0).permutation(everyone)[:count])
    basins: list[Basin] = []

    def follow(name: str, at: Parameters) -> None:
        at = replace(at, barrier=SETTINGS.search_barrier)
        start = Marginal.of(at, search(at, subjects, SETTINGS.search[0] // 4, 1))
        top = _roughly(start, history.of(f"from {name}"), give_up=partial(_is_known, basins))
        if top.reason != HOPELESS and not _is_known(basins, top.surface, 0):
            basins[:] = [x for x in basins if not same_basin(x.surface.at, top.surface.at)] + [top]
            basins.sort(key=lambda x: -x.surface.merit - max(plausibility(x.surface.at), -10))

    for name, at in _starts(transported):
        follow(name, at)
    if (mirror := _mirrored(basins[0].surface)) is not None:
        follow("the subjects' other modes", mirror)
    return basins


def settle(basin: Basin, history: History) -> Basin:
    """On all subjects, and searched well, since its modes were found under a past start."""
    everyone = np.flatnonzero(basin.surface.at.joint.weights)
    for _ in range(3):
        known = basin.surface
        marginal = searched(known.at, everyone, known.patches)
        gain = (
            marginal.each("terms")[np.searchsorted(everyone, known.subjects)] - known.each("terms")
        ).sum()
        if gain < SETTINGS.tie + len(known.subjects) / 10:
            scaled = basin.information * (marginal.counts.sum() / known.counts.sum())
            return basin._replace(surface=marginal, information=scaled, exact=False)
        basin = _roughly(marginal, history.of("from better modes"))
    return basin


def with_spreads_restored(basin: Basin, start: Parameters) -> list[Marginal]:
    """Another start for all subjects, if the search's few let a spread or a noise fall to 0.

    The likelihood is level there, so the others could not raise it again.
    """
    here, at = basin.surface, basin.surface.at
    lift = np.concatenate([0 * at.free, start.shared[at.used].clip(0)]) - at.vector
    few = SETTINGS.search_subjects[1] / len(here.subjects)
    vague = basin.information.diagonal() * few < 10 * at.logarithms**2
    lift = lift * vague * (lift * at.logarithms > 0.7)
    return [searched(at.moved(lift), here.subjects)] if few < 1 and lift.any() else []


def _roughly(start: Marginal, note: object, **options: Any) -> Basin:
    return climb_to_top(start, SETTINGS.search_tolerance, note=note, **options)


def _is_known(basins: list[Basin], here: Marginal, gain: float) -> bool:
    """Whether it is in a basin that has been climbed, or has stopped far below one."""
    value = here.merit
    return any(
        value < x.surface.merit + SETTINGS.tie
        and (
            value + 20 * gain < x.surface.merit - len(here.subjects)
            or same_basin(x.surface.at, here.at)
        )
        for x in basins
    )


def centre_and_spread(at: Parameters) -> tuple[Array, Array]:
    """Of a Gaussian population, in SDs of the priors, where its covariates are typical."""
    return at.placed[at.family.named("mean")], np.exp(at.placed[at.family.named("log_sd")])


def plausibility(at: Parameters) -> float:
    """The log prior of the centres. It decides between solutions that the data cannot."""
    return (
        -float(np.square(centre_and_spread(at)[0]).sum() + np.square(at.shared[at.used]).sum() / 4)
        / 2
    )


def same_basin(first: Parameters, second: Parameters) -> bool:
    (one, sd), (other, other_sd) = centre_and_spread(first), centre_and_spread(second)
    close = abs(one - other) < 0.25 + 0.5 * np.minimum(sd, other_sd)
    # A logarithm that is far down in both is one that the data take to 0.
    low = np.array(first.joint.shared.logs, bool) & (np.maximum(first.shared, second.shared) < -2)
    return bool(close.all() and ((abs(first.shared - second.shared) < 0.5) | low)[first.used].all())


def at_priors(transported: Parameters) -> Parameters:
    joint, form = transported.joint, transported.family.form
    assert form is not None
    sites = np.arange(len(joint.shared)) < joint.shared.sites  # a param has no prior to go back to
    priors = transported.with_parts(
        [Shape(x.width, x.inputs, form).double() for x in joint.populations]
    )
    return replace(priors, shared=transported.shared * ~sites)


def _starts(transported: Parameters) -> Iterator[tuple[str, Parameters]]:
    joint, priors = transported.joint, at_priors(transported)
    # The priors go first, so that a seed changes the answer only by finding a better basin.
    yield "the priors", priors
    yield "transport", transported
    if (best := best_of_many(priors)) is not None:
        yield "the best of many", best
    # Kept sites have their centres among the shared values.
    located = np.isin(priors.free, priors.family.named("mean")) * 1.5
    located = np.append(located, np.full(len(priors.used), float(len(joint.layout.etas) > 0)))
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(located))
    for sign in (1, -1) if located.any() else ():
        yield "around the priors", priors.moved(sign * signs * located)


def _mirrored(marginal: Marginal) -> Parameters | None:
    """A start where most subjects have another mode, as after a swap of two rates."""
    at, size = marginal.at, marginal.at.joint.layout.size
    if not size:
        return None
    subjects, classes = marginal.subjects[: SETTINGS.mirror_subjects], at.joint.classes
    main = marginal.patches.best(classes).take(slice(len(subjects)))
    spread = at.gaussians(main.unit).merged().root[:, 0].norm(dim=-1).mean(0).numpy()
    width = SETTINGS.wide_search * max(1.0, float(np.median(0.5 / spread)))
    wide = distinct(search(at, subjects, SETTINGS.search[0], 4, width))
    own = np.searchsorted(subjects, wide.unit // classes)
    fits = at.joint.density(wide.unit, wide.mean[:, None], at.shared)[:, 0]
    before = at.joint.density(main.unit, main.mean[:, None], at.shared)[own, 0]
    white = np.linalg.solve(wide.root, (main.mean[own] - wide.mean)[..., None])
    apart = np.square(white).sum((1, 2)) > 4 + size
    apart &= (abs(wide.mean - main.mean[own]) > 3 * spread).any(1) & (fits > before - 1)
    if not apart.any() or 2 * len((other := wide.take(apart).best(classes)).unit) <= len(subjects):
        return None
    shift = np.median(other.mean - main.mean[np.searchsorted(subjects, other.unit // classes)], 0)
    weights, width = at.weights.copy(), at.joint.layout.width
    weights[at.family.named("mean")] += shift[:width]
    at, shift[:width] = replace(at, weights=weights), 0
    if shift.any() and len(at.used):
        return replace(at, shared=absorbed(at, shift, np.ones(size), at.used))
    return at


@torch.no_grad()
def like_draws(population: Population, covariates: Array, form: Form) -> Shape:
    """The independent Gaussian that is nearest to what a population now draws."""
    drawn = population.standard(
        _DRAWS, torch.from_numpy(covariates[np.arange(_DRAWS) % len(covariates)])
    )
    shape, encoding = Shape(population.width, population.inputs, form).double(), population.encoding
    later = [i > 0 and form.by_class for x in population.odds for i in range(x.shape[1])]
    used = torch.tensor(encoding.informative + later, dtype=torch.bool)
    used[: encoding.width] &= encoding.reaches(population.labels).any(1)
    points, inputs = drawn.points.cpu().double(), drawn.inputs.cpu().double()[:, used]
    design = torch.cat([points.new_ones(_DRAWS, 1), inputs], 1)
    solution, weights = torch.linalg.pinv(design) @ points, shape.unpack(shape.weights.data)
    weights["mean"].copy_(solution[0])
    weights["slope"][used] = solution[1:]
    weights["slope"][: encoding.width] *= encoding.reaches(population.labels)
    weights["log_sd"].copy_(
        (points - design @ solution).square().mean(0).sqrt().clamp(min=0.03).log()
    )
    return shape
