"""The Fisher information of a study, with the model linearised around a typical subject.

A subject's measurements are then Gaussian, with covariance ``J Omega J' + diag(noise)``. All
derivatives come from autograd, since finite differences would blur an exact redundancy.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import pyro
import torch
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import constraints

from ..infer.columns import labels
from ..infer.plates import Message
from ..infer.sites import Site
from ..infer.study import Study
from ..infer.supports import describe_support
from .reading import (
    failures,
    is_positive,
    measured_mask,
    moment,
    nodes,
    observations,
    subject_first,
)
from .running import Runner, Values, kept_sites

_MOST_SUBJECTS = 128
_MOST_MEASUREMENTS = 160
_DRAWS = 4096
_COVARIANCE_UNIT = 0.6
"""About the SD of a correlation of which nothing is known."""


@dataclass(frozen=True)
class Unknown:
    """A scalar in unconstrained space: the centre of a population, or a shared value."""

    label: str
    log: bool
    unit: float
    """Its prior's SD."""


@dataclass(frozen=True)
class Information:
    """The matrix is in prior units, over ``unknowns``, the variances, and then the covariances."""

    matrix: Tensor
    unknowns: list[Unknown]
    varying: int
    """So many of the first unknowns have a population, and so a variance."""


@torch.enable_grad()
def information(runner: Runner) -> Information:
    rows = torch.randperm(runner.subjects.count)[:_MOST_SUBJECTS]
    standard, covariance, values = _typical(runner, rows)
    leaves, units, shared = _shared(runner)
    with _Differentiable(list(kept_sites(runner, runner.probe()))):
        trace = runner.trace(rows, values)
    model = _Linearised(runner, trace, standard, covariance)
    sites = [site for each in runner.fit._populations for site in each.varying]
    own = _unknowns(sites)
    probes = 96 + 4 * (len(shared) + len(own) * (len(own) + 3) // 2)
    scores = [model.score(leaves) for _ in range(probes)]
    centres, common, spreads = (torch.stack(part) for part in zip(*scores, strict=True))
    # A hyperparameter is fitted to the learned population, and the data never see it.
    learned = [nodes(trace)[site.name] for site in sites]
    priors = [node["fn"].log_prob(node["value"].detach()) for node in learned]
    in_prior = _flat(_gradients(priors, [torch.randn_like(x) for x in priors], leaves)) != 0
    seen = ~in_prior.cpu() | common.any(0)
    shared = [unknown for unknown, keep in zip(shared, seen, strict=True) if keep]
    spreads = _spread_scores(runner, spreads, covariance.diagonal().cpu())
    joined = torch.cat([centres, (common * units)[:, seen], spreads], 1)
    matrix = joined.T @ joined / probes * runner.subjects.count / len(rows)
    return Information(matrix, own + shared, len(own))


class _Differentiable(Messenger):
    """Let autograd reach these sites, though nothing that they follow from needs a gradient."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self.names = names

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.names and msg["fn"].has_rsample:
            msg["value"] = msg["fn"].rsample().requires_grad_()


class _Linearised:
    """Draws the score of a whole study, whose covariance is the information."""

    def __init__(self, runner: Runner, trace: Trace, standard: Tensor, covariance: Tensor) -> None:
        plate, self.standard = runner.plate, standard
        chosen, used = _measurements(Study(observations(trace, plate)))
        self.mean, self.noise = (
            moment(trace, plate, name).flatten(1).gather(1, chosen) for name in ("mean", "variance")
        )
        mean, noise = self.mean.detach().double(), self.noise.detach().double()
        self.used = used & mean.isfinite() & noise.isfinite() & ~failures(trace, plate)[:, None]
        if not self.used.any():
            raise ValueError(
                "The model could not be solved for a typical subject, or all values are censored, "
                "so there is nothing to linearise. Check the fit with predictive_check."
            )
        self.slopes, nuisance = self._jacobians(runner, trace)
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
        own, *shared = _gradients([self.mean, self.noise], weights, [self.standard, *leaves])
        along = (pull[:, None] @ self.slopes)[:, 0]
        return own.sum(0).cpu(), _flat(shared).cpu(), (along.T @ along - self.expected).cpu() / 2

    def _jacobians(self, runner: Runner, trace: Trace) -> tuple[Tensor, Tensor]:
        """``(N, M, ·)`` slopes in the learned sites, and in the kept ones per SD of their own."""
        kept = [x for x in kept_sites(runner, trace).values() if x["value"].requires_grad]
        sds = [x["fn"].sample((64,)).std(0) for x in kept]
        leaves, slopes = [self.standard, *(x["value"] for x in kept)], []
        for pick in torch.eye(self.mean.shape[1], device=self.mean.device):
            own, *others = _gradients([self.mean], [pick * self.used], leaves)
            triples = zip(kept, others, sds, strict=True)
            others = [subject_first(x, runner.plate, g * sd) for x, g, sd in triples]
            slopes.append(torch.cat([own, *(x.reshape(len(own), -1) for x in others)], 1))
        joined, width = torch.stack(slopes, 1), self.standard.shape[1]
        return joined[..., :width], joined[..., width:]


def _gradients(outputs: list[Tensor], weights: list[Tensor], leaves: list[Tensor]) -> list[Tensor]:
    """In float64, and zero wherever there is none."""
    pairs = [(x, w.to(x)) for x, w in zip(outputs, weights, strict=True) if x.requires_grad]
    if not pairs or not leaves:
        return [torch.zeros_like(leaf, dtype=torch.float64) for leaf in leaves]
    live, cotangents = zip(*pairs, strict=True)
    found = torch.autograd.grad(live, leaves, cotangents, retain_graph=True, materialize_grads=True)
    return [gradient.double().nan_to_num(0, 0, 0) for gradient in found]


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten() for x in tensors]) if tensors else torch.zeros(0).double()


def _typical(runner: Runner, rows: Tensor) -> tuple[Tensor, Tensor, Values]:
    """Each subject's median in prior units, the covariance around it, and the sites' values.

    Classes are drawn at random, so that what only a rare class uses is still seen.
    """
    conditional = any(inputs is not None for inputs in runner.inputs)
    count, chosen = (_DRAWS // 8, rows) if conditional else (_DRAWS, rows[:1])
    with torch.no_grad():
        draws = torch.cat([x.standard for x in runner.draws(chosen.repeat(count))], 1)
        values = runner.population(rows)
    draws = draws.view(count, len(chosen), draws.shape[1])
    offsets = (draws - draws.mean(0)).flatten(0, 1).double()
    median = draws.median(0).values.expand(len(rows), -1).clone().requires_grad_()
    return median, offsets.T @ offsets / len(offsets), values | runner.constrain(median)


def _unknowns(sites: list[Site]) -> list[Unknown]:
    return [
        Unknown(label, is_positive(site.support), unit)
        for site in sites
        for label, unit in zip(labels(site.name, site.free_shape), site.scale, strict=True)
    ]


def _shared(runner: Runner) -> tuple[list[Tensor], Tensor, list[Unknown]]:
    """The leaves behind the shared values, and the size of a prior unit in each element."""
    leaves: list[Tensor] = []
    unknowns = []
    for each in runner.fit._populations:
        if each.shared is not None:
            runner.shared |= each.shared_values()
            leaves.append(each.shared)
            unknowns += _unknowns(each.common)
    units, state = [1.0] * len(unknowns), pyro.get_param_store().get_state()
    for name in (name for name in runner.fit.params if name in runner.fit._roles):
        leaf, constraint = state["params"][name], state["constraints"][name]
        # A param has no prior. Its unit is 1, or if it is unbounded and larger, its own size.
        sizes = leaf.abs().flatten().clamp(1, None if constraint is constraints.real else 1)
        log = is_positive(describe_support(constraint))
        pairs = zip(labels(name, leaf.shape), sizes.tolist(), strict=True)
        unknowns += [Unknown(label, log, size) for label, size in pairs]
        leaves.append(leaf)
        units += sizes.tolist()
    return leaves, torch.tensor(units, dtype=torch.float64), unknowns


def _measurements(study: Study) -> tuple[Tensor, Tensor]:
    """``(N, M)`` indices of the uncensored values, thinned evenly, and which of them are real."""
    mask = measured_mask(study)
    if study.limits is not None:
        mask = mask & (study.observed > study.limits[0]) & (study.observed < study.limits[1])
    mask = mask.mT.flatten(1)
    counts = mask.sum(1, keepdim=True)
    slots = torch.arange(int(counts.max().clamp(1, _MOST_MEASUREMENTS)), device=mask.device)
    ranks = slots * counts.clamp(min=len(slots)) // len(slots)
    chosen = (~mask).int().argsort(dim=1, stable=True).gather(1, ranks)
    _, times, channels = study.mask.shape
    return chosen % times * channels + chosen // times, slots < counts


def _spread_scores(runner: Runner, scores: Tensor, variances: Tensor) -> Tensor:
    """From ``(R, P, P)`` to the variances, and then the covariances that the guide can learn."""
    units = variances.clamp(min=1).sqrt()
    scores = scores * units * units[:, None]
    blocks = [
        torch.full((each.width, each.width), each.options.get("correlated", True))
        for each in runner.fit._populations
    ]
    free = torch.block_diag(*blocks).triu(1)
    return torch.cat([scores.diagonal(0, 1, 2), 2 * _COVARIANCE_UNIT * scores[:, free]], 1)
