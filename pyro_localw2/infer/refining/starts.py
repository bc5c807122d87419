"""Let the likelihood choose the basin, among transport's answer and starts around the priors."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...likelihood.bank import quasi_random
from ...likelihood.family import Family
from ...likelihood.joint import Joint
from ...likelihood.marginal import Marginal, search
from ...likelihood.maximising import maximise
from ...population.population import Population
from ...population.shapes import Form, Shape
from ...settings import SETTINGS

_DRAWS = 2048


def find_basins(joint: Joint, form: Form) -> list[Marginal]:
    """The distinct maxima of Laplace's likelihood on some of the subjects, the best first."""
    count = min(len(joint), SETTINGS.search_subjects)
    if count < len(joint) and joint.bound.divisible:
        joint = joint.on(torch.randperm(len(joint))[:count])
    found: list[Marginal] = []
    for family, shared in _starts(joint, form):
        known = partial(_is_known, found)
        start = search(joint, family, shared, quick=True)
        peak = _roughly(start, known)
        if not known(peak, 0):
            found.append(peak)
    found.sort(key=lambda x: -x.value)
    found = [x for i, x in enumerate(found) if not any(_explains(y, x) for y in found[:i])]
    return sorted(found, key=lambda x: -x.value - plausibility(x))


def settle(joint: Joint, basin: Marginal) -> Marginal:
    """A basin on all subjects, searched well, since its modes were found under a past start."""
    if basin.joint is not joint:
        basin = search(joint, basin.family, basin.shared, quick=True)
    for _ in range(2):
        found = search(joint, basin.family, basin.shared, basin)
        if found.value < basin.value + SETTINGS.tie + len(joint) / 10:
            return found
        basin = _roughly(found)
    return basin


def _roughly(
    start: Marginal, give_up: Callable[[Marginal, float], bool] = lambda marginal, gain: False
) -> Marginal:
    rule = SETTINGS.search_barrier, SETTINGS.search_tolerance, give_up, SETTINGS.search_rounds
    return maximise(start, 0, *rule).marginal


def _explains(first: Marginal, second: Marginal) -> bool:
    """Whether the modes of the first serve the second's population about as well as its own."""
    there = first.at(torch.cat([second.family.vector, second.shared - first.anchor]))
    return there.value > second.value - 5 - len(first.joint) / 4


def _is_known(found: list[Marginal], marginal: Marginal, gain: float) -> bool:
    return any(same_basin(x, marginal) and x.value + SETTINGS.tie > marginal.value for x in found)


def centre_and_spread(marginal: Marginal) -> tuple[Tensor, Tensor]:
    """Of the population, in SDs of the priors, for its average subject."""
    prior = marginal.family.prior(marginal.joint)[0].base.merged()
    return prior.mean.mean((0, 1)), prior.root.norm(dim=-1).mean((0, 1))


def plausibility(marginal: Marginal) -> float:
    """The log prior of the centres. It decides between solutions that the data cannot."""
    return -float(centre_and_spread(marginal)[0].square().sum()) / 2


def same_basin(first: Marginal, second: Marginal) -> bool:
    (one, sd), (other, other_sd) = centre_and_spread(first), centre_and_spread(second)
    close = (one - other).abs() < 0.2 + 0.5 * sd.minimum(other_sd)
    return bool(close.all() and ((first.shared - second.shared).abs() < 0.5).all())


def _starts(joint: Joint, form: Form) -> list[tuple[Family, Tensor]]:
    populations, shared = joint.populations, joint.shared.read()
    shapes = [
        like_draws(x, own, form) for x, own in zip(populations, joint.covariates, strict=True)
    ]
    starts = [(Family.of(populations, [*shapes]), shared)]
    # A param has no prior to go back to.
    sites = torch.arange(len(shared)) < sum(len(x.loc) - x.width for x in populations)
    signs = (quasi_random(1, SETTINGS.starts, joint.width + 1)[0, :, 1:] - 0.5).sign()
    centres = [
        torch.zeros(joint.width),
        *(x * signs[i // 2] for i, x in enumerate((1.5, -1.5) * SETTINGS.starts)),
    ]
    for centre in centres[: SETTINGS.starts - 1]:
        shapes = [Shape(x.width, x.inputs, form).double() for x in populations]
        for shape, part in zip(shapes, centre.split([x.width for x in populations]), strict=True):
            shape.unpack(shape.weights.data)["mean"].copy_(part)
        starts.append((Family.of(populations, [*shapes]), shared.masked_fill(sites, 0.0)))
    # The priors go first, so that a seed changes the answer only by finding a better basin.
    return [*starts[1:2], starts[0], *starts[2:]]


@torch.no_grad()
def like_draws(population: Population, covariates: Tensor, form: Form) -> Shape:
    """The independent Gaussian that is nearest to what a population now draws."""
    rows = covariates[torch.arange(_DRAWS) % len(covariates)]
    drawn = population.standard(_DRAWS, rows)
    shape = Shape(population.width, population.inputs, form).double()
    family = Family.of([population], [shape])
    free = torch.zeros(len(family.weights), dtype=torch.bool).index_fill(0, family.free, True)
    used = shape.unpack(family.split(free)[0])["slope"].any(1)
    points, inputs = drawn.points.cpu().double(), drawn.inputs.cpu().double()[:, used]
    design = torch.cat([points.new_ones(_DRAWS, 1), inputs], 1)
    solution, weights = torch.linalg.pinv(design) @ points, shape.unpack(shape.weights.data)
    weights["mean"].copy_(solution[0])
    weights["slope"][used] = solution[1:]
    weights["log_sd"].copy_(
        (points - design @ solution).square().mean(0).sqrt().clamp(min=0.03).log()
    )
    return shape
