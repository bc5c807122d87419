"""A first look at a model: its subject plate, its sites, and priors that cannot be kept."""

import warnings
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from .params import weights_in
from .plates import (
    Message,
    Nodes,
    frame_of,
    is_kept,
    is_latent,
    is_occasion,
    subject_dim,
    subject_plate,
)
from .run import Model, Recorder
from .sites import Site, arranged, by_subject, describe
from .supports import describe_support, transform_onto


@dataclass(frozen=True)
class Survey:
    """The learned sites of a model, and a run in which all subjects had the same parameters."""

    plate: str
    sites: list[Site]
    nodes: Nodes


def survey(
    model: Model,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    plate: str | None = None,
    learned: Callable[[Message], bool] = lambda site: not is_kept(site),
    etas: Container[str] = (),
) -> Survey:
    """Run the model twice: to find the subject plate, then to describe the sites."""
    with poutine.block():
        with torch.no_grad():
            try:
                nodes = _Typical(None, learned).record(model, args, kwargs)
            except Exception:  # perhaps only on an extreme draw
                nodes = _Typical(None, learned, draws=255).record(model, args, kwargs)
            plate = subject_plate(nodes, plate)
        try:
            with torch.enable_grad(), warnings.catch_warnings():
                warnings.filterwarnings("error", "Converting a tensor with requires_grad")
                nodes = (typical := _Typical(plate, learned, etas)).record(model, args, kwargs)
        except (RuntimeError, UserWarning):  # a simulator, such as NumPy's, that takes no gradient
            with torch.no_grad():
                nodes = (typical := _Typical(plate, learned, etas)).record(model, args, kwargs)
    return Survey(plate, typical.sites, nodes)


class _Typical(Recorder):
    """Give each latent site a value near its prior's median, the same for every subject."""

    def __init__(
        self,
        plate: str | None,
        learned: Callable[[Message], bool],
        etas: Container[str] = (),
        draws: int = 9,
    ) -> None:
        super().__init__(plate, etas=etas)
        self.learned, self.draws = learned, draws
        self.sites: list[Site] = []

    def _assign(self, msg: Message) -> None:
        super()._assign(msg)
        if not is_latent(msg) or msg["value"] is not None:
            return
        if self.plate is None or is_occasion(msg) or not self.learned(msg):
            count = 1 if msg["fn"].event_shape else self.draws
            value = msg["fn"].sample((count,)).median(0).values
            if self.plate and frame_of(msg, self.plate):
                rows = by_subject(msg, self.plate, value)
                value = arranged(rows[:1].expand_as(rows), msg, self.plate, ())
            msg["value"] = value
            return
        site, like = describe(msg, self.plate), msg["fn"].sample()
        self.sites.append(site)
        if site.discrete:
            value = torch.tensor(site.loc).view(site.free_shape).argmax(-1).to(like)
        else:
            # A little off the median, where the prior's score is not zero by symmetry.
            free = like.new_tensor(site.loc) + 0.1 * site.per_subject * like.new_tensor(site.scale)
            value = transform_onto(site.support, like)(free.view(site.free_shape))
        if site.per_subject:
            subjects = len(by_subject(msg, self.plate, like))
            msg["value"] = arranged(value.expand(subjects, *site.shape), msg, self.plate, ())
        else:
            msg["value"] = value.reshape(site.layout).requires_grad_()


def check_supports(surveyed: Survey) -> None:
    """Refuse a support that one population for all subjects cannot keep."""
    for described in surveyed.sites:
        site, name = surveyed.nodes[described.name], described.name
        support = describe_support(site["fn"].support) or {"bounds": []}
        bounds = [x for x in support["bounds"] if isinstance(x, Tensor)]
        if any(x.requires_grad for x in bounds) or any(
            described.per_subject
            and _varies(by_subject(site, surveyed.plate, x.expand(site["fn"].shape())))
            for x in bounds
        ):
            raise ValueError(
                f"The support of site {name!r} depends on another site or on the subject. Sample "
                f"a fraction instead, as in {name} = low + (high - low) * pyro.sample('fraction', "
                f"dist.Uniform(0, 1)), or pass keep_prior=[{name!r}]."
            )


def with_covariates(surveyed: Survey) -> list[str]:
    """The sites whose priors differ between subjects. One population cannot take their place."""
    leaves = [site["value"] for site in surveyed.nodes.values() if is_latent(site)]
    leaves = [leaf for leaf in leaves + weights_in(surveyed.nodes) if leaf.requires_grad]
    sites = [surveyed.nodes[x.name] for x in surveyed.sites if x.per_subject]
    return [site["name"] for site in sites if _differs(site, surveyed.plate, leaves)]


@torch.enable_grad()
def with_hyperparameters(surveyed: Survey) -> list[str]:
    """The per-subject sites whose priors depend on shared values."""
    sites = [surveyed.nodes[x.name] for x in surveyed.sites if x.per_subject]
    return [x["name"] for x in sites if x["fn"].log_prob(x["value"]).requires_grad]


def _varies(values: Tensor) -> bool:
    return not torch.allclose(values, values[:1], rtol=1e-4, atol=0, equal_nan=True)


def _differs(site: Message, plate: str, leaves: list[Tensor]) -> bool:
    """Whether the prior varies by subject now, or would once a coefficient left zero."""
    with torch.enable_grad():
        terms = site["fn"].log_prob(site["value"]).movedim(subject_dim(site, plate), 0)
        terms = terms.reshape(len(terms), -1).sum(1)
        if not torch.allclose(terms, terms[:1], rtol=1e-4, atol=1e-5):
            return True
        if not terms.requires_grad:
            return False
        weights = torch.rand_like(terms) ** 8

        def slopes(weights: Tensor) -> Tensor:
            grads = torch.autograd.grad(
                terms, leaves, weights / weights.sum(), retain_graph=True, materialize_grads=True
            )
            return torch.cat([grad.flatten() for grad in grads])

        return not torch.allclose(slopes(weights), slopes(1 - weights), rtol=1e-3, atol=1e-5)
