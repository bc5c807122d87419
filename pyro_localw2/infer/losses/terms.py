"""What a population loss adds to its distance between data and simulation."""

import torch
from torch import Tensor
from torch.distributions import biject_to

from ...model.plates import Message
from ...model.run import Run
from ...population.moves import shared_scalars
from ...population.population import Population


def gradient_only(term: Tensor) -> Tensor:
    return term - term.detach()


def hyperparameter_term(run: Run) -> Tensor | float:
    """Fit ``mu`` and ``tau`` in ``k ~ LogNormal(mu, tau)`` to the learned population of ``k``.

    The draws are detached, so the prior does not pull on them in return.
    """
    terms = []
    for site in run.latent(per_subject=True):
        if site["infer"].get("learned"):
            term = site["fn"].log_prob(site["value"].detach())
            terms += [-term.nan_to_num(neginf=0).mean()] if term.requires_grad else []
    return gradient_only(torch.stack(terms).sum()) if terms else 0.0


def log_weights(run: Run) -> Tensor | None:
    """``(copies, N)`` log probabilities of the discrete choices behind each simulated subject."""
    terms = []
    for site in run.latent(per_subject=True):
        if site["infer"].get("log_weight") is not None:
            terms.append(site["infer"]["log_weight"].view(run.copies, -1))
        elif not site["infer"].get("learned") and not site["fn"].has_rsample:
            terms.append(run.by_subject(site, site["fn"].log_prob(site["value"]), 0).sum(-1))
    return torch.stack(terms).sum(0) if terms else None


def retreat_term(run: Run, failed: Tensor) -> Tensor | float:
    """Draw the parameters of failed subjects towards those that could be solved."""
    sites = run.latent(per_subject=True)
    return retreat([run.by_subject(x, x["value"], len(x["fn"].event_shape)) for x in sites], failed)


def retreat(sites: list[Tensor], failed: Tensor) -> Tensor | float:
    total: Tensor | float = 0.0
    for values in (x for x in sites if x.requires_grad and not failed.all()):
        solved = values.detach()[~failed]
        centre = solved.median(0).values
        spread = (solved - centre).abs().median(0).values.clamp(min=1e-20)
        distance = ((values[failed] - centre) / spread).abs().log1p().nan_to_num(posinf=0)
        total = total + gradient_only(distance.sum()) / failed.numel()
    return total


def prior_term(run: Run) -> Tensor | float:
    """How far the shared values and the population are from their priors, in the priors' SDs."""
    total: Tensor | float = 0.0
    for site in run.latent(per_subject=False):
        if site["infer"].get("learned"):
            onto = biject_to(site["fn"].support)
            volume = onto.log_abs_det_jacobian(onto.inv(site["value"]), site["value"])
            total = total - 2 * (site["fn"].log_prob(site["value"]).sum() + volume.sum())
    for site in run.latent(per_subject=True):
        if site["infer"].get("learned") and site["value"].requires_grad:
            total = total + _distance_to_prior(run, site)
    return total


def start_term(population: Population, labels: list[str]) -> Tensor:
    """``mean² + (sd - 1)²`` of these labels in units of their priors, or ``value²`` if shared."""
    total, shared = population.loc.new_zeros(()), shared_scalars([population], {})
    columns = [index for index, label in enumerate(population.labels) if label in labels]
    if columns and population.options["kind"] == "network":
        sd, mean = torch.std_mean(population.standard(256).points[:, columns], 0)
        total = (mean.square() + (sd - 1).square()).sum()
    return total + sum(x.leaf[x.position].square() for x in shared if x.label in labels)


def _distance_to_prior(run: Run, site: Message) -> Tensor:
    """The squared Wasserstein distance of each marginal, in unconstrained space."""
    fn, value = site["fn"], site["value"]
    event_dim = len(fn.event_shape)

    def marginals(draws: Tensor) -> Tensor:
        free = biject_to(fn.support).inv(draws)
        trailing = event_dim + free.dim() - draws.dim()
        return run.by_subject(site, free, trailing).flatten(0, 1).sort(0).values

    prior = marginals(fn.expand(value.shape[: value.dim() - event_dim]).sample())
    return ((marginals(value) - prior).square().mean(0) / prior.var(0)).sum()
