"""Draws from each subject's posterior, and its marginal likelihood."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._process import default_device
from ..model.bound import BoundModel
from ..model.run import Run, Source, Values
from .family import Family
from .joint import Joint
from .marginal import banked, search
from .maximising import visit
from .modes import IMPOSSIBLE

PROPOSALS = 4
"""So many draws are weighed for each that is returned."""


class Sampled(NamedTuple):
    values: Values
    """``(draws, N, ...)``, equally weighted."""
    log_likelihood: Tensor
    effective: Tensor
    from_population: Tensor
    """The share of the population's own draws that would have been effective."""


def around_modes(joint: Joint, family: Family, shared: Tensor, draws: int) -> Sampled:
    """Importance sampling from a first bank's improvement on each subject's modes."""
    count, subjects = 2 ** math.ceil(math.log2(PROPOSALS * draws)), len(joint)
    marginal = banked(search(joint, family, shared), max(64, count // 8))
    for _ in range(3):
        if marginal.variances.max() < 0.5:  # or one draw carries a subject, whose mode is elsewhere
            break
        marginal = visit(marginal, 64)
    marginal = visit(marginal, count)
    assert marginal.bank is not None
    share, weights, _ = marginal.weights

    def by_subject(x: Tensor) -> Tensor:
        return x.unflatten(0, (-1, subjects)).transpose(0, 1).flatten(1, 2)

    weights, evidence = by_subject(share[:, None] * weights), marginal.terms(marginal.vector[None])
    index = _resample(weights, draws)
    points = by_subject(marginal.bank.points)[torch.arange(subjects)[:, None], index]
    with default_device(joint.device):
        values = joint.values(points.transpose(0, 1), index.T // count)[0]
    sharpness = (weights.log() + by_subject(marginal.bank.density)).logsumexp(1) - evidence
    evidence = evidence.masked_fill(~(evidence > IMPOSSIBLE / 2), -math.inf)
    return Sampled(values, evidence, 1 / weights.square().sum(1), (-sharpness).exp())


def from_population(bound: BoundModel, shared: Values, own: Source, draws: int) -> Sampled:
    """Importance sampling from the population, which serves for random dynamics too."""

    def read(run: Run) -> Values:
        values = {site["name"]: run.value_of(site) for site in run.latent(per_subject=True)}
        return values | {"": run.log_likelihood()}

    count = 2 * PROPOSALS * draws
    found = bound.map(read, shared, own, count)
    log_weights = found.pop("").T.cpu()
    weights = log_weights.softmax(1).nan_to_num(1 / count)
    index, effective = _resample(weights, draws).T, 1 / weights.square().sum(1)
    values = {name: x[index, torch.arange(len(bound))] for name, x in found.items()}
    evidence = log_weights.logsumexp(1) - math.log(count)
    return Sampled(values, evidence, effective, torch.ones_like(effective))


def _resample(weights: Tensor, count: int) -> Tensor:
    """``(N, count)`` indices by systematic resampling, in a random order."""
    levels = (torch.randperm(count) + torch.rand(len(weights), 1)).to(weights) / count
    cumulative = weights.nan_to_num(1.0).cumsum(-1)
    chosen = torch.searchsorted(cumulative, levels * cumulative[:, -1:] * (1 - 1e-12), right=True)
    return chosen.clamp(max=weights.shape[-1] - 1)
