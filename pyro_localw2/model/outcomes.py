"""Outcomes that are no quantity: a yes or no, a grade, and the time of an event."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution

_TINY = 1e-30


class Hazard(TorchDistribution):
    """The distribution of an event's records, for `observe`.

    A value of 1 says that the event happened, and 0 that it had not since the subject's record
    before. So a subject who is censored ends with a 0, and a repeated event is several 1s.

    Args:
        cumulative: The hazard, integrated from the start to each time, ``(..., N, T)``.
        rate: The hazard at each time, if an event's record is at its exact time. Without it, the
            event is only known to have happened since the record before.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.boolean

    def __init__(self, cumulative: Tensor, rate: Tensor | float | None = None) -> None:
        self.exact = rate is not None
        pace = torch.as_tensor(1.0 if rate is None else rate).to(cumulative)
        self.cumulative, self.rate = torch.broadcast_tensors(cumulative, pace)
        self.increment = self.cumulative
        super().__init__(self.cumulative.shape, validate_args=False)

    def between(self, records: Tensor, axis: int) -> "Hazard":
        """With each time's increment counted from the record before it, along ``axis``."""
        twin, position = copy(self), torch.ones_like(records, dtype=torch.long).cumsum(axis)
        latest = (position * records).cummax(axis).values.roll(1, axis) * (position > 1)
        shape = torch.broadcast_shapes(self.batch_shape, records.shape)
        earlier = self.cumulative.expand(shape).gather(axis, (latest - 1).relu().expand(shape))
        twin.increment = (self.cumulative - earlier * (latest > 0)).clamp(min=_TINY)
        return twin.expand(shape)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Hazard":
        twin = copy(self)
        for name in ("cumulative", "rate", "increment"):
            setattr(twin, name, getattr(self, name).expand(*batch_shape))
        TorchDistribution.__init__(twin, torch.Size(batch_shape), validate_args=False)
        return twin

    @property
    def mean(self) -> Tensor:
        """The probability of an event since the record before."""
        return -(-self.increment).expm1()

    @property
    def variance(self) -> Tensor:
        return self.mean * (-self.increment).exp()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        mean = self.mean.detach().expand(*sample_shape, *self.batch_shape)
        return (torch.rand_like(mean) < mean).to(mean.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        if self.exact:
            return value * self.rate.clamp(min=_TINY).log() - self.increment
        return torch.where(value > 0, self.mean.log(), -self.increment)


def log_student_cdf(value: Tensor, df: Tensor) -> Tensor:
    """Which torch lacks: by the incomplete beta function's continued fraction (DLMF 8.17.22)."""
    t, df = value.double(), df.double()
    tail = t * t > 3 * df / (df + 2)  # nearer the centre, that of the complement converges faster
    x = torch.where(tail, df, t * t) / (df + t * t)
    a, b = torch.where(tail, df / 2, 0.5), torch.where(tail, 0.5, df / 2)
    fraction = torch.ones_like(x)
    for m in reversed(range(12)):
        even = (m + 1) * (b - (m + 1)) * x / ((a + (2 * m + 1)) * (a + (2 * m + 2)))
        odd = (a + m) * (a + b + m) * x / ((a + 2 * m) * (a + (2 * m + 1)))
        fraction = 1 - odd / (1 + even / fraction)
    constant = ((df + 1) / 2).lgamma() - (df / 2).lgamma() - (math.pi * df).log() / 2
    log_share = constant - (df + 1) / 2 * (t * t / df).log1p() - (2 * a * fraction).log()
    beyond = (log_share + torch.where(tail, t, 1.0).abs().log()).clamp(max=-0.7)
    central = (0.5 + torch.where(tail, 0.0, t * log_share.exp())).log()
    return torch.where(tail, torch.where(t < 0, beyond, (-beyond.exp()).log1p()), central).to(value)


def class_probabilities(fn: Distribution) -> Tensor | None:
    """``(..., classes)``, or None for a distribution of quantities."""
    if isinstance(fn, Bernoulli | Hazard):
        return torch.stack([1 - fn.mean, fn.mean], -1)
    return fn.probs if isinstance(fn, Categorical) else None


def class_moments(probs: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of the grade."""
    grades = torch.arange(probs.shape[-1]).to(probs)
    mean = probs @ grades
    return mean, (probs * (grades - mean[..., None]).square()).sum(-1).clamp(min=1e-12)


def draw_class(probs: Tensor) -> Tensor:
    """An exact grade, with the gradient of steps that are smoothed on the logit scale."""
    below = probs.cumsum(-1)[..., :-1].logit(1e-6)
    excess = torch.rand_like(below[..., :1]).logit(1e-7) - below
    smooth = excess.sigmoid().sum(-1)
    return (excess > 0).sum(-1) + (smooth - smooth.detach())


def information_axes(fn: Distribution, value: Tensor) -> Tensor | None:
    """``(..., A)`` quantities whose squared changes add up to an outcome's information."""
    if isinstance(fn, Hazard) and fn.exact:
        # Half from the events that were expected, and half from those seen, which show the shape.
        seen = value * fn.rate.clamp(min=_TINY).log()
        return torch.stack([2 * fn.increment.sqrt(), seen], -1) / 2**0.5
    probs = class_probabilities(fn)
    return None if probs is None else 2 * probs.sqrt()
