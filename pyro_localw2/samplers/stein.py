"""The optimal metric of a mixture of Student's t, which is fitted to pilot draws.

The metric whose Poincaré constant is 1 is a Stein kernel: ``div(p W) = -(x - m) p``, where ``m`` is
the mean (Cui, Tong and Zahm, arXiv 2404.02554). For one t it is ``(df + r^2) / (df + d - 2)`` times
the scale matrix. A mixture adds a bridge between each two components, along the line that joins
them. That is exact where they have one shape, and close where they do not.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .density import squared

_DEGREES = torch.tensor([2, 2.5, 3, 4, 5, 7, 10, 15, 30, 100, 1e4], dtype=torch.float64)
"""The tails to choose from. The last is a Gaussian's."""
_MOST_COMPONENTS, _MOST_DIMENSIONS = 3, 16
"""More of either have more parameters than a warm-up has draws, so the shape stays round."""
_MOST_DRAWS, _ROUNDS = 1000, 20
"""Of the EM algorithm. A rough metric costs only speed."""
_DEPENDENCE = 2.0
"""So many pilot draws count as one in the BIC."""
_PLANKS = 16
"""Points of the quadrature along a bridge, which serve for modes up to about 25 SDs apart."""
_LONGEST_BRIDGE = 12.0
"""The log of the largest factor by which a bridge may exceed the distance that it spans."""


@dataclass(frozen=True)
class Students:
    """``B`` mixtures of ``K`` components, with ``(B, 1, 1)`` degrees of freedom."""

    log_weight: Tensor
    mean: Tensor
    root: Tensor
    """``(B, K, d, d)`` Cholesky factors, or ``(B, 1, 1, 1)`` for one round component."""
    df: Tensor

    @cached_property
    def whitener(self) -> Tensor:
        return torch.linalg.inv(self.root)

    @cached_property
    def centre(self) -> Tensor:
        return self.log_weight.exp()[:, None] @ self.mean

    @cached_property
    def log_peak(self) -> Tensor:
        size = self.mean.shape[2]
        volume = size * self.root.diagonal(0, 2, 3).log().mean(2)
        return (self.log_weight - volume)[..., None] + _log_constant(self.df, size)

    def terms(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of ``(B, C, d)``: ``(B, K, C)`` log densities and squared radii, and the white points."""
        white = times(points[:, None] - self.mean[:, :, None], self.whitener.mT)
        radius, power = squared(white), (self.df + points.shape[2]) / 2
        return self.log_peak - power * (radius / self.df).log1p(), radius, white

    def geometry(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The metric's Cholesky factor, as `times` takes it, and the log density's gradient."""
        terms, radius, white = self.terms(points)
        share, total = terms.softmax(1), terms.logsumexp(1, keepdim=True)
        pull = share * (self.df + points.shape[2]) / (self.df + radius)
        score = -(pull[..., None] * times(white, self.whitener)).sum(1)
        size = share * (self.df + radius) / (self.df + points.shape[2] - 2)
        metric = torch.einsum("bkc,bkij->bcij", size, self.root @ self.root.mT)
        if self.mean.shape[1] > 1:
            planks, span, stretch = self._bridges
            terms, _, white = planks.terms(points)
            speed = 1 + (white * stretch[:, :, None]).sum(3)
            flow = (terms - total).clamp(max=_LONGEST_BRIDGE).exp() * speed
            flow = flow.unflatten(1, (-1, _PLANKS))
            metric = metric + torch.einsum("bpc,bpi,bpj->bcij", flow.sum(2).relu(), span, span)
        return torch.linalg.cholesky_ex(metric).L, score

    @cached_property
    def _bridges(self) -> tuple["Students", Tensor, Tensor]:
        """Components on the way from each to each, their spans, and how they widen along these."""
        first, second = torch.triu_indices(self.mean.shape[1], self.mean.shape[1], 1)
        along = ((torch.arange(_PLANKS) + 0.5) / _PLANKS).to(self.mean)[:, None]
        span, growth = (x[:, second] - x[:, first] for x in (self.mean, self.root))
        mean = self.mean[:, first, None] + along * span[:, :, None]
        root = self.root[:, first, None] + along[..., None] * growth[:, :, None]
        weight = self.log_weight[:, first] + self.log_weight[:, second] - math.log(_PLANKS)
        stretch = (span[:, :, None] @ growth)[:, :, 0] / squared(span).clamp(min=1e-12)[..., None]
        weight, stretch = (x.repeat_interleave(_PLANKS, 1) for x in (weight, stretch))
        return Students(weight, mean.flatten(1, 2), root.flatten(1, 2), self.df), span, stretch


@dataclass(frozen=True)
class Axes:
    """A product of ``B * d`` mixtures in one dimension, in which each axis has tails of its own."""

    each: Students
    size: int

    @property
    def centre(self) -> Tensor:
        return self.each.centre.view(-1, 1, self.size)

    def geometry(self, points: Tensor) -> tuple[Tensor, Tensor]:
        by_axis = self.each.geometry(points.mT.flatten(0, 1)[..., None])
        root, score = (x.reshape(points.mT.shape).mT for x in by_axis)
        return root[:, :, None], score


def times(rows: Tensor, matrix: Tensor) -> Tensor:
    """``rows @ matrix``, where a matrix of one row stands for a diagonal."""
    return rows * matrix if matrix.shape[-2] == 1 else rows @ matrix


def learn_metric(draws: Tensor) -> Students | Axes:
    """The best by BIC, of ``(B, n, d)`` draws in a frame that is nearly round."""
    draws, size = draws[:, torch.randperm(draws.shape[1])[:_MOST_DRAWS]], draws.shape[2]
    small = size <= _MOST_DIMENSIONS
    whole, score = _best(draws, _MOST_COMPONENTS if small else 0)
    if size > 1:
        by_axis, axes_score = _best(draws.mT.flatten(0, 1)[..., None], 2 if small else 0)
        # Each further axis has a width and a tail, and both kinds have its mean.
        if axes_score - 2 * _price(draws) * len(draws) * (size - 1) > score:
            return Axes(by_axis, size)
    return whole


def _price(draws: Tensor) -> float:
    """Of one parameter, in nats."""
    return _DEPENDENCE * math.log(draws.shape[1]) / 2


def _best(draws: Tensor, most: int) -> tuple[Students, float]:
    """For each density, the round fit or one of up to ``most`` components; and their score."""
    count, size = draws.shape[1:]
    fits, costs = [_fit(draws, 1, round_=True)], [0.0]
    for components in range(1, most + 1):
        if 10 * (parameters := components * (size + 1) * (size + 2) / 2 - size - 2) < count:
            fits.append(_fit(draws, components, round_=False))
            costs.append(parameters * _price(draws))
    scores, best = torch.stack([x[1] - cost for x, cost in zip(fits, costs, strict=True)]).max(0)
    if not best.any():
        return fits[0][0], float(scores.sum())
    padded = [_padded(x[0], int(best.max())) for x in fits[: int(best.max()) + 1]]
    fields = zip(*padded, strict=True)
    chosen = (torch.stack(field)[best, torch.arange(len(best))] for field in fields)
    return Students(*chosen), float(scores.sum())


def _padded(fit: Students, components: int) -> tuple[Tensor, ...]:
    present, size = fit.mean.shape[1:]
    index = torch.arange(components).clamp(max=present - 1)
    root = times(torch.eye(size).to(fit.root), fit.root)
    weight = fit.log_weight[:, index].masked_fill(torch.arange(components) >= present, -math.inf)
    return weight, fit.mean[:, index], root[:, index], fit.df


def _fit(draws: Tensor, components: int, round_: bool) -> tuple[Students, Tensor]:
    """By EM, from slices along the longest axis. Also returns the log-likelihoods."""
    count, size = draws.shape[1:]
    share = pull = draws.new_ones(len(draws), 1, count)
    if components > 1:
        axis = torch.linalg.eigh(draws.mT @ draws).eigenvectors[..., -1:]
        part = (draws @ axis)[..., 0].argsort(1).argsort(1) * components // count
        share = pull = torch.nn.functional.one_hot(part).mT.to(draws)
    df = draws.new_full((len(draws), 1, 1), 7.0)
    for turn in range(_ROUNDS if components > 1 else _ROUNDS // 2):
        mass = share.sum(2) + 1e-9
        mean = pull @ draws / (pull.sum(2, keepdim=True) + 1e-9)
        away = draws[:, None] - mean[:, :, None]
        # One more draw, of a small round Gaussian, keeps a component from collapsing.
        if round_:
            scatter = (pull * squared(away)).sum(2)[..., None, None] / size + 0.1
        else:
            scatter = (pull[..., None] * away).mT @ away + 0.1 * torch.eye(size)
        root = torch.linalg.cholesky(scatter / (pull.sum(2) + 1)[..., None, None])
        fit = Students((mass / mass.sum(1, keepdim=True)).log(), mean, root, df)
        terms, radius, _ = fit.terms(draws)
        share = terms.softmax(1)
        if turn % 2:
            df = _best_degrees(share, radius, size)
        pull = share * (df + size) / (df + radius)
    return fit, terms.logsumexp(1).sum(1)


def _best_degrees(share: Tensor, radius: Tensor, size: int) -> Tensor:
    scores = [
        (share * (_log_constant(df, size) - (df + size) / 2 * (radius / df).log1p())).sum((1, 2))
        for df in _DEGREES
    ]
    return _DEGREES[torch.stack(scores).argmax(0)][:, None, None]


def _log_constant(df: Tensor, size: int) -> Tensor:
    return ((df + size) / 2).lgamma() - (df / 2).lgamma() - size / 2 * (math.pi * df).log()
