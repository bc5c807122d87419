"""Minus the log priors of a model, each with its gradient in the vector of `Parameters`."""

import numpy as np
import torch
from numpy import ndarray as Array
from pyro.distributions import TorchDistribution
from torch import Tensor

from ..._process import default_device, seeded
from ...likelihood.joint import Joint
from ...likelihood.parameters import Parameters
from ...likelihood.rules import sobol
from ...model.bound import as_far_as
from ...model.run import Values
from ...population.shapes import Form

Cost = tuple[float, Array]
_WIDTHS = {"mean": 1.0, "shift": 1.0, "slope": 1.0, "fan": 1.0, "offset": 1.0, "logit": 1.5}
"""The SDs of a population's Normal hyperpriors, in SDs of its sites' priors or in log odds."""
_SUBJECTS = 32


def _priors_at(joint: Joint, values: Values, gradient: bool) -> dict[str, TorchDistribution]:
    with seeded(0):
        head = as_far_as(joint.bound, [*values], gradient=gradient)
        nodes = head.run(joint.runner.fixed | values, None).nodes
    return {name: nodes[name]["fn"] for name in values}


@torch.enable_grad()
def constant_priors(joint: Joint) -> dict[str, TorchDistribution] | None:
    """Of the shared sites, unless any depends on a shared value, so that the model need not run."""
    with joint.shared.at(joint.shared.read(), True) as values, default_device(joint.runner.device):
        priors = _priors_at(joint, values, True)
        terms = [
            fn.log_prob(values[name].detach().reshape(fn.shape())) for name, fn in priors.items()
        ]
    return None if any(x.requires_grad for x in terms) else priors


def of_shared(
    at: Parameters,
    known: dict[str, TorchDistribution] | None,
    unconstrained: bool,
    gradient: bool = True,
) -> Cost:
    """Of the shared sites: the density of their values, or of their ``unconstrained`` ones."""
    joint, slope = at.joint, np.zeros(len(at.vector))
    if not joint.shared.sites:
        return 0.0, slope
    with joint.shared.at(at.shared, gradient) as values, default_device(joint.runner.device):
        with torch.set_grad_enabled(gradient):
            fns = known or _priors_at(joint, values, gradient)
            terms = [fn.log_prob(values[name].reshape(fn.shape())) for name, fn in fns.items()]
            for each in joint.populations if unconstrained else ():
                if each.shared is not None:
                    frame = each.coordinates[1]
                    terms.append(frame.log_volume(frame.free(each.shared), values))
            total = 0 * joint.shared.leaves[0].sum() - sum(x.double().sum() for x in terms)
        if gradient:
            slope[len(at.free) :] = np.nan_to_num(joint.shared.gradient(total)[at.used])
    return float(total.detach().nan_to_num(1e30, 1e30)), slope


def of_one_subject(at: Parameters) -> Cost:
    """The cross-entropy of the priors to the population, as if a subject were drawn from them."""
    layout, rule = at.joint.layout, sobol(max(at.joint.layout.size, 1), 256)
    subjects = np.unique(np.linspace(0, len(at.joint) - 1, _SUBJECTS).astype(int))
    logits = [
        x for site in layout.discrete for x in np.reshape(site.loc, (-1, site.free_shape[-1]))
    ]
    shares = np.exp(sum((x[own] for x, own in zip(logits, layout.labels.T, strict=True)), 0.0))
    units, shares = at.joint.units(subjects), np.tile(shares / np.sum(shares), len(subjects))
    weights = shares[:, None] * rule.weights / len(subjects)
    points = np.tile(rule.nodes[:, : layout.size], (len(units), 1, 1))
    slope = np.pad(at.mean_scores(units, points, weights).sum(0), (0, len(at.used)))
    return -float((weights * at.log_prob(units, points)).sum()), -slope


def of_population(at: Parameters, gradient: bool = True) -> Cost:
    """The hyperpriors of `baselines.hierarchical`: Normal centres, half-Normal SDs, and LKJ(1)."""
    with torch.set_grad_enabled(gradient):
        weights = torch.from_numpy(at.weights).requires_grad_(gradient)
        total = (weights[at.family.named(*at.family.places[-1])] / _WIDTHS["logit"]).square().sum()
        for name, width in _WIDTHS.items():
            total = total + (weights[at.family.named(name)] / width).square().sum()
        each = zip(at.family.parts, at.family.places, at.family.coordinates, strict=False)
        for part, places, own in each:
            log_sd, pinned = weights[places[part.spread_name]], at.family.pins.spread[own]
            coupled = (at.family.form or Form()).coupled(len(log_sd))
            if coupled.any():
                squares = weights[places["mix"]].tril(-1).square().sum(1) + (2 * log_sd).exp()
            else:
                squares = (2 * log_sd).exp()
            total = total + _of_spreads(log_sd, squares, torch.from_numpy(pinned), coupled)
        slope = torch.autograd.grad(total / 2, weights)[0].numpy() if gradient else 0 * at.weights
    return float(total.detach()) / 2, np.pad(slope[at.free], (0, len(at.used)))


def _of_spreads(log_sd: Tensor, squares: Tensor, pinned: Tensor, coupled: Tensor) -> Tensor:
    """Twice the cost, with the Jacobian from SDs and correlations to the covariance's root."""
    size, before = coupled.sum(), (coupled.cumsum(0) - 1) * coupled
    log_cosine = log_sd - squares.log() / 2
    free = squares - 2 * (log_sd + (size - before) * log_cosine) + before * squares.log()
    return torch.where(pinned, -2 * (size + 1) * log_cosine, free).sum()
