"""The Fisher information of a study, with the model linearised around a typical subject.

A subject's measurements are then Gaussian, with covariance ``J Omega J' + diag(noise)``. All
derivatives come from autograd, since finite differences would blur an exact redundancy.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from ..infer.moments.flat import COVARIANCE_UNIT, Information, Unknown
from ..likelihood.shared import Shared
from ..model.columns import labels
from ..model.run import Run, Values
from ..model.study import Study
from ..model.supports import is_logarithmic
from ..population.population import Population
from .running import Fitted

_MOST_SUBJECTS = 128
_MOST_MEASUREMENTS = 160
_DRAWS = 512


@torch.enable_grad()
def information(fitted: Fitted) -> Information:
    count, populations = len(fitted.bound), fitted.fit.learned.populations
    fitted = fitted.on(torch.randperm(count)[:_MOST_SUBJECTS])
    standard, covariance, values = _typical(fitted)
    kept = [x["name"] for x in fitted.bound.plain.latent(True) if x["name"] not in values]
    run = _run_with_gradients(fitted, values, kept)
    model = _Linearised(run, standard, covariance, [run.nodes[name] for name in kept])
    fitted_nodes = {k: x for k, x in run.nodes.items() if k in fitted.fit.learned.roles}
    common = Shared(populations, fitted_nodes)
    leaves, units = common.leaves, torch.from_numpy(common.units)
    shared = [Unknown(*each) for each in zip(common.names, common.logs, common.scales, strict=True)]
    sites = [site for each in populations for site in each.varying]
    per_subject = [
        Unknown(label, is_logarithmic(site.support), unit)
        for site in sites
        for label, unit in zip(labels(site.name, site.free_shape), site.scale, strict=True)
    ]
    probes = 96 + 4 * (len(shared) + len(per_subject) * (len(per_subject) + 3) // 2)
    scores = [model.score(leaves) for _ in range(probes)]
    centres, slopes, spreads = (torch.stack(part) for part in zip(*scores, strict=True))
    # A hyperparameter is fitted to the learned population, and the data never see it.
    learned = [run.nodes[site.name] for site in sites]
    priors = [node["fn"].log_prob(node["value"].detach()) for node in learned]
    in_prior = _flat(_gradients(priors, [torch.randn_like(x) for x in priors], leaves)) != 0
    seen = ~in_prior.cpu() | slopes.any(0)
    shared = [unknown for unknown, keep in zip(shared, seen, strict=True) if keep]
    spreads = _spread_scores(populations, spreads, covariance.diagonal().cpu())
    joined = torch.cat([centres, (slopes * units)[:, seen], spreads], 1)
    matrix = joined.T @ joined / probes * count / len(fitted.bound)
    return Information(matrix, per_subject + shared, len(per_subject))


def _run_with_gradients(fitted: Fitted, values: Values, kept: list[str]) -> Run:
    """Autograd reaches the kept sites, though nothing that they follow from may need a gradient."""

    def draw(site: Any) -> Any:
        if site["name"] in kept and site["fn"].has_rsample:
            site["value"] = site["fn"].rsample().requires_grad_()
        return {}

    bound = replace(fitted.bound, model=poutine.infer_config(fitted.bound.model, draw))
    return bound.run(fitted.fit.learned.source(bound.subjects.table)[0], values)


class _Linearised:
    """Draws the score of a whole study, whose covariance is the information."""

    def __init__(self, run: Run, standard: Tensor, covariance: Tensor, kept: list[dict]) -> None:
        self.standard, (chosen, used) = standard, _measurements(Study(run.sites))
        self.mean, self.noise = (
            run.moment(name)[0].flatten(1).gather(1, chosen) for name in ("mean", "variance")
        )
        mean, noise = self.mean.detach().double(), self.noise.detach().double()
        self.used = used & mean.isfinite() & noise.isfinite() & ~run.failed()[0, :, None]
        if not self.used.any():
            raise ValueError(
                "The model could not be solved for a typical subject, or all values are censored, "
                "so there is nothing to linearise. Check the fit with predictive_check."
            )
        self.slopes, nuisance = self._jacobians(run, kept)
        spread = self.slopes @ covariance @ self.slopes.mT + nuisance @ nuisance.mT
        # A model without noise is still known only to its solver's precision.
        floor = 1e-6 * spread.diagonal(0, 1, 2) + 1e-10 * mean.square() + 1e-60
        total = spread + torch.diag_embed(torch.where(self.used, noise + floor, 1.0))
        self.root = torch.linalg.cholesky(total)
        precision = torch.cholesky_inverse(self.root)
        self.diagonal = precision.diagonal(0, 1, 2)
        self.expected = (self.slopes.mT @ precision @ self.slopes).sum(0)

    def score(self, leaves: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """For the centres, the shared leaves and ``Omega``, at one simulated study."""
        white = torch.randn_like(self.diagonal)[..., None]
        pull = torch.linalg.solve_triangular(self.root.mT, white, upper=True)[..., 0]
        weights = [x * self.used for x in (pull, (pull.square() - self.diagonal) / 2)]
        centres, *shared = _gradients([self.mean, self.noise], weights, [self.standard, *leaves])
        along = (pull[:, None] @ self.slopes)[:, 0]
        return (
            centres.sum(0).cpu(),
            _flat(shared).cpu(),
            (along.T @ along - self.expected).cpu() / 2,
        )

    def _jacobians(self, run: Run, kept: list[dict]) -> tuple[Tensor, Tensor]:
        """``(N, M, ·)`` slopes in the learned sites, and in the kept ones per SD of their own."""
        kept = [x for x in kept if x["value"].requires_grad]
        sds = [x["fn"].sample((64,)).std(0) for x in kept]
        leaves, slopes = [self.standard, *(x["value"] for x in kept)], []
        for pick in torch.eye(self.mean.shape[1], device=self.mean.device):
            learned, *others = _gradients([self.mean], [pick * self.used], leaves)
            triples = zip(kept, others, sds, strict=True)
            others = [run.by_subject(x, g * sd, len(x["fn"].event_shape)) for x, g, sd in triples]
            slopes.append(torch.cat([learned, *(x.reshape(len(learned), -1) for x in others)], 1))
        joined, width = torch.stack(slopes, 1), self.standard.shape[1]
        return joined[..., :width], joined[..., width:]


def _gradients(outputs: list[Tensor], weights: list[Tensor], leaves: list[Tensor]) -> list[Tensor]:
    """In float64, and zero wherever there is none."""
    pairs = [(x, w.to(x)) for x, w in zip(outputs, weights, strict=True) if x.requires_grad]
    if not pairs or not leaves:
        return [torch.zeros_like(leaf, dtype=torch.float64) for leaf in leaves]
    live, cotangents = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(
        live, leaves, cotangents, retain_graph=True, materialize_grads=True
    )
    return [gradient.double().nan_to_num(0, 0, 0) for gradient in gradients]


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten() for x in tensors]) if tensors else torch.zeros(0).double()


def _typical(fitted: Fitted) -> tuple[Tensor, Tensor, Values]:
    """Each subject's median in prior units, the covariance around it, and the sites' values.

    Classes are drawn at random, so that what only a rare class uses is still seen.
    """
    populations, subjects, parts = fitted.fit.learned.populations, len(fitted.bound), []
    with torch.no_grad():
        values = fitted.own(torch.arange(subjects), 1).values
        for population in populations:
            inputs = population.encoding.of_values(fitted.bound.subjects.table, subjects * _DRAWS)
            parts.append(population.standard(subjects * _DRAWS, inputs).points)
    draws = torch.cat(parts, 1).view(_DRAWS, subjects, -1)
    offsets = (draws - draws.mean(0)).flatten(0, 1).double()
    conditional = any(population.encoding.width for population in populations)
    median = (draws if conditional else draws.flatten(0, 1)).median(0).values
    median = median.expand(subjects, -1).clone().requires_grad_()
    pieces = median.split([x.width for x in populations], 1)
    for population, part in zip(populations, pieces, strict=True):
        values |= population.constrain(part)
    return median, offsets.T @ offsets / len(offsets), values


def _measurements(study: Study) -> tuple[Tensor, Tensor]:
    """``(N, M)`` indices of the uncensored values, thinned evenly, and which of them are real."""
    mask = study.measured
    if study.limits is not None:
        mask = mask & (study.observed > study.limits[0]) & (study.observed < study.limits[1])
    mask = mask.mT.flatten(1)
    counts = mask.sum(1, keepdim=True)
    slots = torch.arange(int(counts.max().clamp(1, _MOST_MEASUREMENTS)), device=mask.device)
    ranks = slots * counts.clamp(min=len(slots)) // len(slots)
    chosen = (~mask).int().argsort(dim=1, stable=True).gather(1, ranks)
    _, times, channels = study.mask.shape
    return chosen % times * channels + chosen // times, slots < counts


def _spread_scores(populations: list[Population], scores: Tensor, variances: Tensor) -> Tensor:
    """From ``(R, P, P)`` to the variances, and then the covariances that the guide can learn."""
    units = variances.clamp(min=1).sqrt()
    scores = scores * units * units[:, None]
    blocks = [
        torch.full((population.width, population.width), population.options.get("correlated", True))
        for population in populations
    ]
    free = torch.block_diag(*blocks).triu(1)
    return torch.cat([scores.diagonal(0, 1, 2), 2 * COVARIANCE_UNIT * scores[:, free]], 1)
