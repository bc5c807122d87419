"""Plain words about the data and the model, each said once."""

import warnings
from collections import Counter

import torch

from .dropout import informative_dropout
from .hierarchy import inspect_gradients
from .observations import gaussian_moments
from .params import belongs_to_module
from .simulation import Run
from .study import Study, join

_MOST_OF_A_KIND = 3
_NAME_SUBJECTS = ("unmeasured", "failed", "wild")


class Confidential(str):
    """A notice that names a subject or one of its values, and so is never saved."""


class Notices:
    """Warns of each thing once, and keeps what it said."""

    def __init__(self) -> None:
        self.said: list[str] = []
        self._kinds: Counter[str] = Counter()

    def say(self, kind: str, message: str, most: int = _MOST_OF_A_KIND) -> None:
        if message not in self.said and self._kinds[kind] < most:
            self._kinds[kind] += 1
            self.said.append(Confidential(message) if kind in _NAME_SUBJECTS else message)
            warnings.warn(message, stacklevel=2)


def check_study(study: Study, notices: Notices) -> None:
    measured = study.mask.flatten(1).any(1)
    if int(measured.sum()) < 2:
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
            f"{', '.join(study.subject(row) for row in rows[:10])}{', ...' * (len(rows) > 10)}.",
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
    if sum(run.copies for run in runs) < 4:
        return  # one extreme draw can underflow to 0
    silent = []
    for index, site in enumerate(study.sites):
        exact = site.mask
        for run in runs:
            moments = gaussian_moments(run.sites[index])
            exact = exact & (((moments[0] == 0) & (moments[1] == 0)).all(0) if moments else False)
        silent.append(exact)
    if (found := join(silent, False)).any():
        raise ValueError(
            f"{study.locate(*found.nonzero()[0].tolist())} is predicted to be exactly 0 with an SD "
            "of 0, as proportional noise gives before a dose takes effect. Add a noise floor, as "
            "in Normal(mean, floor + noise * mean), or leave those values out."
        )


def check_sites(run: Run, notices: Notices) -> None:
    """Name the sites that the data cannot train, and those that it cannot tell apart."""

    def learned(per_subject: bool) -> dict[str, torch.Tensor]:
        sites = run.latent(per_subject)
        return {
            x["name"]: x["value"]
            for x in sites
            if x["infer"].get("learned") and x["value"].requires_grad
        }

    own, shared = learned(True), learned(False)
    params = {
        name: site["value"]
        for name, site in run.trace.nodes.items()
        if site["type"] == "param" and site["value"].numel() == 1 and not belongs_to_module(name)
    }
    simulated = torch.cat([site.simulated.flatten(2) for site in run.sites], 2)[..., None]
    priors = [site["fn"].log_prob(site["value"].detach()).sum() for site in run.latent(True)]
    with torch.random.fork_rng():
        idle, confounded = inspect_gradients(simulated, own, shared | params, priors)
    if idle:
        notices.say(
            "idle",
            f"No gradient reaches {idle}, so what is reported there is only the prior. A site that "
            "is unused, detached, or used only in a comparison or as an index cannot be learned; "
            "for a delay, use solve_ode's lag= or onset=.",
        )
    if confounded:
        notices.say(
            "confounded",
            f"The shared sites {confounded} are not identified: the learned population of "
            f"{list(own)} can take over their effect, as in k = exp(mu + tau * eta). Only the "
            "combination k is identified. Report it with pyro.deterministic('k', k), sample k "
            f"itself in the plate, or pass keep_prior={list(own)} to fit the model's own family.",
        )
    factors = [
        n
        for n, site in run.trace.nodes.items()
        if site.get("infer", {}).get("is_auxiliary") and site["is_observed"]
    ]
    if factors:
        notices.say(
            "factor",
            f"The factors {factors} are ignored, because this loss compares simulations and uses "
            "no log density. Add a penalty to differentiable_loss instead.",
        )
