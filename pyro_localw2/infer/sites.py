"""What a model's latent sites are: whose they are, their supports and their priors' scales."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Independent

from ..dynamics.solution import collecting
from .plates import Message, Trace, frame_of, is_latent, subject_plate
from .supports import Support, describe_support, transform_onto

_PRIOR_DRAWS = 4096


@dataclass(frozen=True)
class Site:
    """One latent site, as plain data. Shapes are those of a single subject's value."""

    name: str
    shape: list[int]
    layout: list[int]
    """The shape of the value in the model, with -1 for the subjects."""
    event_dim: int
    support: Support
    free_shape: list[int]
    """The shape in unconstrained space; of a discrete site, that of its log probabilities."""
    loc: list[float]
    """The prior's median in unconstrained space, or its log probabilities."""
    scale: list[float]

    @property
    def per_subject(self) -> bool:
        return -1 in self.layout

    @property
    def discrete(self) -> bool:
        return self.support["kind"] in ("bernoulli", "categorical")

    def arrange(self, value: Tensor, outer: tuple[int, ...], subjects: int) -> Tensor:
        """Lay ``(count, *shape)`` draws out as the model has them, inside plates ``outer``."""
        lead = outer[: max(len(outer) - len(self.layout) + self.event_dim, 0)]
        axis = self.layout.index(-1)
        value = value.reshape(*lead, subjects, *self.layout[:axis], *self.layout[axis + 1 :])
        return value.movedim(len(lead), len(lead) + axis) if axis else value


def by_subject(site: Message, plate: str, value: Tensor | None = None) -> Tensor:
    """The site's value, or a tensor shaped like it, with the subjects on the first axis."""
    frame = frame_of(site, plate)
    assert frame is not None and frame.dim is not None
    value = site["value"] if value is None else value
    return value.movedim(frame.dim - len(site["fn"].event_shape), 0)


def describe(site: Message, plate: str | None) -> Site:
    """Describe a site from its prior; inside ``plate``, from that of the first subject."""
    prior, name = site["fn"], site["name"]
    layout, event_dim = list(prior.shape()), len(prior.event_shape)
    frame = frame_of(site, plate) if plate else None
    axis = None if frame is None or frame.dim is None else len(layout) - event_dim + frame.dim
    subjects = 1 if axis is None else layout[axis]
    if axis is not None:
        layout[axis] = -1
    shape = [n for n in layout[: len(layout) - event_dim] if n > 1] + list(prior.event_shape)

    def of_subjects(values: Tensor, trailing: tuple[int, ...] = ()) -> Tensor:
        values = values if axis is None else values.movedim(axis + 1, 1)
        return values.detach().reshape(-1, *shape, *trailing)

    support = describe_support(prior.support)
    if support is None:
        kind, logits = _classes(site, axis is not None)
        logits = of_subjects(logits[None], logits.shape[-1:])[0].clamp(min=-30)
        free_shape, loc = list(logits.shape), logits.flatten().tolist()
        return Site(name, shape, layout, event_dim, {"kind": kind}, free_shape, loc, [])
    with torch.no_grad():
        draws = of_subjects(prior.sample((math.ceil(_PRIOR_DRAWS / subjects),)))[:_PRIOR_DRAWS]
    bounds = [torch.as_tensor(x, dtype=torch.float64) for x in support["bounds"]]
    bounds = [of_subjects(x.expand(prior.shape())[None])[0] for x in bounds]
    support["bounds"] = [
        x.flatten()[0].item() if x.min() == x.max() else x.tolist() for x in bounds
    ]
    free = transform_onto(support, draws).inv(draws).double().nan_to_num(posinf=80, neginf=-80)
    levels = free.new_tensor([0.1587, 0.5, 0.8413])
    low, median, high = free.reshape(len(free), -1).quantile(levels, dim=0)
    scale = ((high - low) / 2).clamp(min=1e-30).tolist()
    return Site(
        name, shape, layout, event_dim, support, list(free.shape[1:]), median.tolist(), scale
    )


def _classes(site: Message, per_subject: bool) -> tuple[str, Tensor]:
    prior = site["fn"]
    while isinstance(prior, Independent):
        prior = prior.base_dist
    if per_subject and isinstance(prior, Bernoulli):
        return "bernoulli", torch.stack([1 - prior.probs, prior.probs], -1).log()
    if per_subject and isinstance(prior, Categorical):
        return "categorical", prior.logits
    where = "inside" if per_subject else "outside"
    raise ValueError(
        f"Site {site['name']!r}, a {type(prior).__name__} {where} the subject plate, cannot be "
        "learned. A site must be continuous, or a Bernoulli or Categorical inside the plate. Pass "
        f"keep_prior=[{site['name']!r}] to draw it from the model's own distribution."
    )


class _Typical(Messenger):
    """Give each latent site a value near its prior's median, the same for every subject."""

    def __init__(self, plate: str | None, learned: Callable[[str], bool]) -> None:
        super().__init__()
        self.plate, self.learned = plate, learned
        self.sites: dict[str, Site] = {}

    def _pyro_sample(self, msg: Message) -> None:
        if not is_latent(msg) or msg["value"] is not None:
            return
        if self.plate is None or not self.learned(msg["name"]):
            draws = msg["fn"].sample((1 if msg["fn"].event_shape else 9,))
            value = draws.median(0).values
            if self.plate and frame_of(msg, self.plate):
                value = value.clone()
                by_subject(msg, self.plate, value)[:] = by_subject(msg, self.plate, value)[
                    0
                ].clone()
            msg["value"] = value
            return
        site = self.sites[msg["name"]] = describe(msg, self.plate)
        like = msg["fn"].sample()
        if site.discrete:
            value = torch.tensor(site.loc).view(site.free_shape).argmax(-1).to(like)
        else:
            # A little off the median, where the prior's score is not zero by symmetry.
            free = like.new_tensor(site.loc) + 0.1 * site.per_subject * like.new_tensor(site.scale)
            value = transform_onto(site.support, like)(free.view(site.free_shape))
        if site.per_subject:
            subjects = by_subject(msg, self.plate, like).shape[0]
            msg["value"] = site.arrange(value.expand(subjects, *site.shape), (), subjects)
        else:
            msg["value"] = value.reshape(site.layout).requires_grad_()


@dataclass(frozen=True)
class Survey:
    """The learned sites of a model, and a run in which all subjects had the same parameters."""

    plate: str
    sites: list[Site]
    trace: Trace


def survey(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    plate: str | None,
    learned: Callable[[str], bool],
) -> Survey:
    """Run the model twice: to find the subject plate, then to describe the sites."""
    with poutine.block(), pyro.validation_enabled(False), collecting():
        with torch.no_grad():
            first = poutine.trace(_Typical(None, learned)(model)).get_trace(*args, **kwargs)
        typical = _Typical(subject_plate(first, plate), learned)
        with torch.enable_grad():
            trace = poutine.trace(typical(model)).get_trace(*args, **kwargs)
    assert typical.plate is not None
    return Survey(typical.plate, list(typical.sites.values()), trace)
