"""What a model's latent sites are: whose they are, their supports and their priors' scales."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, LogNormal, Normal

from .observations import unwrapped
from .plates import Message, frame_of, subject_dim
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


def arranged(value: Tensor, site: Message, plate: str | None, outer: tuple[int, ...]) -> Tensor:
    """Lay subjects' draws, subject after subject, out as the model has them, inside ``outer``."""
    event = site["fn"].event_shape
    batch = list(site["fn"].batch_shape)
    if outer:  # the prior may have been batched by other sites
        batch = [1] * len(outer) + batch
        batch = [max(pair) for pair in zip(outer, batch[-len(outer) :], strict=True)]
    dim = subject_dim(site, plate)
    lead = max((axis + 1 for axis, size in enumerate(outer) if size > 1), default=0)
    subjects = batch.pop(dim)
    value = value.reshape(*batch[:lead], subjects, *batch[lead:], *event)
    return value.movedim(lead, dim - len(event))


def by_subject(site: Message, plate: str, value: Tensor | None = None) -> Tensor:
    """The site's value, or a tensor shaped like it, with the subjects on the first axis."""
    value = site["value"] if value is None else value
    return value.movedim(subject_dim(site, plate) - len(site["fn"].event_shape), 0)


def describe(site: Message, plate: str | None) -> Site:
    """Describe a site from its prior; inside ``plate``, from that of the first subject."""
    prior, name = site["fn"], site["name"]
    layout, event_dim = list(prior.shape()), len(prior.event_shape)
    frame = frame_of(site, plate)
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
    base = unwrapped(prior)
    if isinstance(base, Normal | LogNormal):
        moments = [of_subjects(x.expand(prior.shape())[None]) for x in (base.loc, base.scale)]
        if all((x == x[0]).all() for x in moments):
            loc, scale = (x[0].flatten().tolist() for x in moments)
            support["bounds"] = [float(x) for x in support["bounds"]]
            return Site(name, shape, layout, event_dim, support, shape, loc, scale)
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
    loc, scale = median.tolist(), ((high - low) / 2).clamp(min=1e-30).tolist()
    return Site(name, shape, layout, event_dim, support, list(free.shape[1:]), loc, scale)


def _classes(site: Message, per_subject: bool) -> tuple[str, Tensor]:
    prior = unwrapped(site["fn"])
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
