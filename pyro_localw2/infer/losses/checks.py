"""What a loss checks in a study and a model when it first meets them."""

import torch
from torch import Tensor
from torch.distributions import Normal

from ..._process import aside
from ...model.dropout import informative_dropout
from ...model.params import belongs_to_module
from ...model.plates import is_occasion
from ...model.run import Run
from ...model.study import Study, join
from ..notices import Notices


def check_study(study: Study, notices: Notices) -> None:
    measured = study.measured.flatten(1).any(1)
    if int(measured.sum()) < (1 if study.sites[0].alone else 2):
        raise ValueError(
            f"Site {study.sites[0].name!r} has measurements for {int(measured.sum())} subject(s), "
            "so the spread between subjects cannot be learned. Give it at least 2, or infer a "
            "single subject's parameters with NUTS or Trace_ELBO."
        )
    if not measured.all():
        rows = (~measured).nonzero()[:, 0].tolist()
        notices.say(
            "unmeasured",
            f"{len(rows)} subject(s) have no measurements and are left out of the loss: "
            "{subjects}.",
            map(study.subject, rows),
        )
    if events := [site.name for site in study.sites if site.is_event]:
        notices.say(
            "events",
            f"The loss leaves out the events of {events}, whose very times are the outcome. Only "
            "the likelihood stage of fit learns from them.",
        )
    if unrecorded := [site.name for site in study.sites if site.unrecorded]:
        notices.say(
            "unrecorded",
            f"No value of {unrecorded} meets its rule until=, yet subjects leave as they near it. "
            "A subject that ends early is taken to have met it at the next visit.",
        )
    if study.last is None and informative_dropout(study.times, study.observed, study.mask):
        notices.say(
            "dropout",
            "A subject's last value predicts that it stops being observed. The loss then compares "
            "survivors with everyone, which can bias the population. State the stopping rule, as "
            "in observe(..., until=lambda y: y > limit).",
        )


def check_noise(study: Study, runs: list[Run]) -> None:
    """Refuse a measurement that the model says is exactly 0, with no noise, in every draw."""
    silent = []
    for index, site in enumerate(study.sites):
        exact = site.mask
        for drawn in (run.sites[index] for run in runs):
            normal = isinstance(drawn.base, Normal)
            exact = exact & (normal and ((drawn.simulated == 0) & (drawn.gaps()[1] == 0)).all(0))
        # After a prediction that is not 0, it is a decline that has underflowed.
        silent.append(exact & ((site.mask & ~exact).cumsum(1) == 0))
    if (noiseless := join(silent, False)).any():
        raise ValueError(
            f"{study.locate(*noiseless.nonzero()[0].tolist())} is predicted to be exactly 0 with "
            "an SD of 0, as proportional noise gives before a dose takes effect. Look for a lost "
            "dose row; or add a noise floor, as in Normal(mean, floor + noise * mean), or leave "
            "those values out."
        )


def check_sites(run: Run, notices: Notices) -> list[str]:
    """Name the sites that the data cannot tell apart, and return those that get no gradient."""

    def learned(per_subject: bool) -> dict[str, torch.Tensor]:
        sites = (x for x in run.latent(per_subject) if x["infer"].get("learned"))
        return {x["name"]: x["value"] for x in sites if x["value"].requires_grad}

    own, shared = learned(True), learned(False)
    params = {
        name: site["value"]
        for name, site in run.nodes.items()
        if site["type"] == "param"
        and site["value"].numel() == 1
        and not belongs_to_module(name, site["value"])
    }
    simulated = torch.cat([site.simulated.flatten(2) for site in run.sites], 2)[..., None]
    priors = [site["fn"].log_prob(site["value"].detach()).sum() for site in run.latent(True)]
    with aside():
        idle, confounded = _inspect_gradients(simulated, own, shared | params, priors)
    if confounded:
        notices.say(
            "confounded",
            f"The shared sites {confounded} are not identified: the learned population of "
            f"{list(own)} can take over their effect, as in k = exp(mu + tau * eta). Only the "
            "combination k is identified. Report it with pyro.deterministic('k', k), sample k "
            f"itself in the plate, or pass keep_prior={list(own)} to fit the model's own family.",
        )
    if {x["infer"]["occasion"] for x in run.latent(True) if is_occasion(x)} == {0}:
        notices.say(
            "occasion",
            "No subject has a second occasion, so by_occasion's spread cannot be told from that "
            "between subjects. Name the column of occasions, as in read_table(occasion='OCC').",
        )
    if scaled := [x["name"] for x in run.measurements if torch.as_tensor(x["scale"]).numel() > 1]:
        notices.say(
            "scale",
            f"Transport ignores the weights that poutine.scale gives to {scaled}, and counts every "
            "subject the same. Only the likelihood stage of fit uses them. For transport alone, "
            "leave subjects out with poutine.mask, or repeat them in the data.",
        )
    auxiliary = (x for x in run.nodes.values() if x.get("infer", {}).get("is_auxiliary"))
    if factors := [x["name"] for x in auxiliary if x["is_observed"]]:
        notices.say(
            "factor",
            f"Transport ignores the factors {factors}, because it compares simulations and uses no "
            "log density. Only the likelihood stage of fit counts them. For transport alone, add "
            "a penalty to differentiable_loss.",
        )
    return idle


def _inspect_gradients(
    simulated: Tensor, own: dict[str, Tensor], shared: dict[str, Tensor], priors: list[Tensor]
) -> tuple[list[str], list[str]]:
    """The sites that get no gradient, and the shared ones that a population can stand in for.

    In ``k = exp(mu + tau * eta)`` a change of ``mu`` or ``tau`` acts on the simulation exactly as
    a shift or a stretch of ``eta`` does. So along random directions of the simulation, the
    gradient of such a shared site is a fixed mix of the gradients of those moves.
    """
    values = [*own.values(), *shared.values()]
    if not values:
        return [], []
    if not simulated.requires_grad:
        simulated = simulated.detach().requires_grad_()
    scalars = [name for name, value in shared.items() if value.numel() == 1]
    plain = [name for name, value in own.items() if value.numel() == simulated.shape[:2].numel()]
    probes = 2 * len(plain) + 6 if scalars and len(plain) <= 16 else 1
    size = simulated.detach().abs().amax((-1, -2), keepdim=True)
    # A subject whose values are all 0, as counts can be, must not drown the others.
    size = size.clamp(min=max(0.1 * float(size[size > 0].nanmedian().nan_to_num(10.0)), 1e-30))
    rows = []
    for _ in range(probes):
        # As a sum, since torch imports SymPy to check a direction that is given.
        along = (simulated * (torch.randn_like(simulated) / size)).sum()
        grads = torch.autograd.grad(along, values, retain_graph=True, materialize_grads=True)
        rows.append({name: g.double() for name, g in zip([*own, *shared], grads, strict=True)})
    idle = [name for name, grad in rows[0].items() if not grad.any()]
    rows = [{name: grad.nan_to_num(0, 0, 0) for name, grad in row.items()} for row in rows]
    scalars = [name for name in scalars if name not in idle]
    if priors := [prior for prior in priors if prior.requires_grad]:
        # A hyperparameter is trained through the prior that it appears in.
        used = torch.autograd.grad(priors, values, retain_graph=True, allow_unused=True)
        hyper = [name for name, g in zip([*own, *shared], used, strict=True) if g is not None]
        idle = [name for name in idle if name not in hyper]
    if probes == 1 or not plain:
        return idle, []
    moves = torch.stack([torch.cat([_moves(own[k], row[k]) for k in plain]) for row in rows])
    moves = (moves / moves.norm(dim=0).clamp(min=1e-300)).cpu()
    confounded = []
    for name in scalars:
        target = torch.stack([row[name].reshape(1) for row in rows]).cpu()
        mix = torch.linalg.lstsq(moves, target, driver="gelsd", rcond=1e-6).solution
        if (moves @ mix - target).norm() < 1e-4 * target.norm():
            confounded.append(name)
    return idle, confounded


def _moves(value: Tensor, grad: Tensor) -> Tensor:
    """The gradients of a shift and of a stretch of a population, on the log scale if positive."""
    value = value.detach().double()
    if value.min() > 0:
        grad, value = grad * value, value.log()
    return torch.stack([grad.sum(), (grad * value).sum()])
