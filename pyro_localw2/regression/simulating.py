"""Cohorts of a model and a design, each from a population of its own.

A population is Gaussian in unconstrained space. In SDs of the priors its truth is one vector: the
means of the subjects' sites, the shared sites, the log SDs, and Fisher's z of the correlations.
"""

import math
from typing import NamedTuple

import torch
from pyro.distributions import LKJCholesky
from torch import Tensor

from .._process import default_device
from ..data import Trajectories
from ..model.bound import bind
from ..model.coordinates import Coordinates
from ..model.observations import unwrapped
from ..model.observe import Measured
from ..model.run import Model, Recorder, Run
from ..model.study import Study, before_stop
from ..model.subjects import Subjects
from ..model.survey import Survey, check_supports, survey, with_covariates

_CONCENTRATION = 2.0
"""Of the LKJ law of correlations: two sites are within 0.8 of 0 in 94% of cohorts."""
_ELEMENTWISE = ["real", "greater_than", "greater_than_eq", "less_than", "interval"]
_ELEMENTWISE += ["half_open_interval", "softplus_positive"]


class Simulated(NamedTuple):
    truth: Tensor
    values: Tensor
    """``(n, T, D)`` of the subjects that could be solved, with NaN in the gaps."""
    own: Tensor
    """``(n, sites)``: their parameters, and then the shared ones."""
    rows: Tensor
    """Their rows of the design."""
    failed: int


def sites_of(model: Model, design: Trajectories, plate: str | None) -> Survey:
    """Refuses a model whose population a few numbers cannot describe."""
    if design.values is None:  # a survey knows the measurements by their values
        nodes = Recorder(None).record(model, (design,), {})
        drawn = [unwrapped(x["fn"]) for x in Run(nodes, (), "", []).measurements]
        names = tuple(name for x in drawn if isinstance(x, Measured) for name in x.record.channels)
        count = len(design.channels) or sum(
            x.event_shape[-1] for x in drawn if isinstance(x, Measured)
        )
        ones = torch.ones(*design.mask.shape[:2], max(count, 1), device=design.times.device)
        design = design.replace(values=ones, channels=design.channels or names or None)
    surveyed = survey(model, (design,), {}, plate)
    if params := [name for name, x in surveyed.nodes.items() if x["type"] == "param"]:
        raise ValueError(
            f"The params {params} have no prior to simulate them from. Make each a sample site "
            "outside the plate, or a constant."
        )
    if unsuitable := [x.name for x in surveyed.sites if x.support["kind"] not in _ELEMENTWISE]:
        raise ValueError(
            f"The sites {unsuitable} are discrete or have linked components, so a median and an "
            "SD do not describe them. Use fit for this model."
        )
    if not any(site.per_subject for site in surveyed.sites):
        raise ValueError(
            f"No latent site is inside the plate {surveyed.plate!r}, so there is no population. "
            "Sample the parameters that vary by subject inside it."
        )
    check_supports(surveyed)
    if with_covariates(surveyed):
        raise ValueError(
            "The prior of a site differs between subjects, as with a covariate, so one median and "
            "one SD do not describe it. Move the covariate out of the prior, or use fit."
        )
    return surveyed


class Simulator:
    def __init__(
        self, model: Model, design: Trajectories, surveyed: Survey, spread: tuple[float, float]
    ) -> None:
        like = surveyed.nodes[surveyed.sites[0].name]["value"].detach()
        self.own, self.shared = (
            Coordinates([x for x in surveyed.sites if x.per_subject == flag], like)
            for flag in (True, False)
        )
        self.bound = bind(model, Subjects.of(design), {}, surveyed.plate, {}, None, batch=False)
        if not self.bound.divisible:
            raise ValueError(
                f"The plate {surveyed.plate!r} does not follow the number of subjects that the "
                "model is given. Take its size from the data, as in pyro.plate(name, len(data))."
            )
        self.study, self.spread = Study(self.bound.plain.sites), spread
        self.device = torch.get_default_device()
        self.planned = self.study.mask | (design.values is None)

    def __call__(self, count: int, missing: float) -> Simulated:
        """A cohort of ``count`` subjects, from which up to this share of values is missing."""
        size, (low, high), total = len(self.own), map(math.log, self.spread), len(self.bound)
        centres = torch.randn(size + len(self.shared))
        log_sd = torch.empty(size).uniform_(low, high)
        factor = LKJCholesky(size, _CONCENTRATION).sample() if size > 1 else torch.ones(1, 1)
        parameters = centres[:size] + log_sd.exp() * (torch.randn(count, size) @ factor.T)
        rows = torch.randperm(total).repeat(math.ceil(count / total))[:count]
        pairs = (self.shared, centres[size:]), (self.own, parameters[None])
        shared, sites = (coordinates.constrain(coordinates.free(x)) for coordinates, x in pairs)
        with torch.no_grad(), default_device(self.device):
            outcomes = self.bound.on(rows).run(shared, sites).outcomes()
        values, seen = outcomes["values"][0], self.planned[rows]
        if "last" in outcomes:
            seen = seen & before_stop(seen, outcomes["last"][0])
        values = self.study.censored(values, rows)
        solved = ~(outcomes["failed"][0] | (seen & ~values.isfinite()).flatten(1).any(1)).cpu()
        seen = seen.cpu() & (torch.rand(seen.shape) >= missing * torch.rand(()) ** 2)
        values = values.cpu().masked_fill(~seen, torch.nan)[..., self.study.channels[1]]
        kept = solved & seen.flatten(1).any(1)
        first, second = torch.triu_indices(size, size, 1)
        truth = torch.cat([centres, log_sd, (factor @ factor.T)[first, second].atanh()])
        parameters = torch.cat([parameters, centres[size:].expand(count, -1)], 1)
        return Simulated(
            truth.float(), values[kept], parameters[kept].float(), rows[kept], int((~solved).sum())
        )
