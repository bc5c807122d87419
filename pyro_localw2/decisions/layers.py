"""Deep importance sampling: layers of tensor trains, each towards a rarer event than the last.

The method of Cui, Dolgov and Scheichl, arXiv:2209.01941. Here each layer's event is a quantile of
the margin. A Gaussian train moves the draws most of the way, along the axes that they favour, and a
cross approximation takes up what is left.

Layers only lead downhill from where they begin, so each separate mode of the density has its own.
They also have a Normal's tails, and narrow by chance, which starves a skewed target and hides that
in the error. So a Student's t is fitted to the event beside them. A draw of any of these is weighed
against the mixture of all (Veach and Guibas, 1995).
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit, logsumexp, ndtri, softmax
from scipy.stats import qmc

from .trains import Student, Train

Evaluate = Callable[[np.ndarray, bool], tuple[np.ndarray, np.ndarray]]
"""From ``(M, d)`` points to their margins and their log density over a standard Normal's.

If it is told to be steady, it holds still whatever else is random.
"""

_STEP, _SOFTNESS = 0.04, 0.25
"""Each layer's event has this probability under the last, and an edge so much of its own depth."""
_MOST_LAYERS = 14
_REFITS = 3
"""Of a Student's t, each of which may reach about twice as far as the last."""


class Draws(NamedTuple):
    normal: np.ndarray
    points: np.ndarray
    margin: np.ndarray
    log_weight: np.ndarray

    @staticmethod
    def joined(parts: "list[Draws]") -> "Draws":
        return Draws(*map(np.concatenate, zip(*parts, strict=True)))

    def log_mass(self, event: np.ndarray | slice = slice(None)) -> float:
        """The log of the density's integral over the event."""
        return float(np.logaddexp.reduce(self.log_weight[event]) - np.log(len(self.margin)))


class NeverReached(ValueError):
    """No draw arrived at the event."""


def _never_reached(least: float) -> NeverReached:
    return NeverReached(
        f"The event was never reached: the least margin was {least:.3g}. Either it is too rare "
        "for so few solves, or impossible, or the margin does not fall steadily towards it. "
        "Raise solves, or give a margin that measures the distance from failure."
    )


@dataclass(eq=False)
class Sampler:
    """Draws are ``centre + root @ u``, where ``u`` is a standard Normal after the layers."""

    evaluate: Evaluate
    centre: np.ndarray
    root: np.ndarray
    budget: int
    random: np.random.Generator
    layers: list[Train | Student] = field(default_factory=list)
    used: int = 0

    @property
    def size(self) -> int:
        return len(self.centre)

    def log_prob(self, points: np.ndarray) -> np.ndarray:
        """The density of the draws, less the Normal's constant."""
        normal = np.linalg.solve(self.root, (points - self.centre).T).T
        log_prob = _log_normal(normal) - np.linalg.slogdet(self.root)[1]
        for layer in self.layers:
            normal, log_ratio = layer.inverse(normal)
            log_prob += log_ratio
        return log_prob

    def pilot(self) -> Draws:
        return self._at(self.random.normal(size=(self.budget // 60, self.size)), True)

    def stratified(self, count: int) -> Draws:
        """At most so many scrambled Sobol points, with all else random."""
        engine = qmc.Sobol(self.size, seed=self.random)
        uniform = engine.random_base2(int(np.log2(count))).clip(1e-15, 1 - 1e-15)
        return self._at(ndtri(uniform), False)

    def student(self, centre: np.ndarray, root: np.ndarray) -> "Sampler":
        return replace(self, centre=centre, root=root, layers=[Student()], used=0)

    def proposals(self) -> list["Sampler"]:
        """The layers and a Student's t of the event; or the t alone, if the layers degenerate."""
        if self._descend():
            return [self, self._student_of_event(self)]
        return [self._student_of_event(self.student(self.centre, self.root))]

    def _student_of_event(self, sampler: "Sampler") -> "Sampler":
        """By cross-entropy: refit it to its own draws of ever smaller margins, and then of all."""
        arrived, least, stepwise = list[Draws](), np.inf, sampler is not self
        while len(arrived) < _REFITS and self.used < 0.85 * self.budget:
            draws = sampler.stratified(self.budget // 32)
            self.used += 0 if sampler is self else len(draws.margin)
            margins = np.sort(draws.margin[np.isfinite(draws.log_weight)])
            if len(margins) < 4 * self.size:
                break
            least = min(least, margins[0])
            level = margins[max(len(margins) // 10, 4 * self.size - 1)]
            if level < 0 or not stepwise:
                arrived.append(draws)
                draws, level = Draws.joined(arrived), 0.0
            chosen = (draws.margin <= level) & np.isfinite(draws.log_weight)
            if chosen.sum() >= 4 * self.size:
                centre, root = _moments(draws.points[chosen], draws.log_weight[chosen])
                if not arrived:  # no narrower than at the start, or it would stall on the way
                    axes, sds, _ = np.linalg.svd(np.linalg.solve(self.root, root))
                    root = self.root @ (axes * sds.clip(min=1))
                sampler = self.student(centre, root)
        if stepwise and not least < 0:
            raise _never_reached(least)
        return sampler

    def _descend(self) -> bool:
        """Add layers until the event is common among the draws. False if too few are effective."""
        level, width, draws = np.inf, 1.0, self.pilot()
        for _ in range(_MOST_LAYERS):
            weights = softmax(_smoothed(draws, level, width) if self.layers else draws.log_weight)
            if 1 / np.square(weights).sum() < min(2 * self.size, len(weights) / 20):
                return False
            order = np.argsort(draws.margin)
            ordered, shares = draws.margin[order], weights[order].cumsum()
            if np.interp(0, ordered, shares, left=0) > 0.25 and ordered[0] < 0:
                return True
            places = np.searchsorted(shares, [_STEP, 3 * _STEP]).clip(max=len(order) - 1)
            low, high = ordered[places]
            if not (low < level or low < 0) or self.used > 0.75 * self.budget or low == np.inf:
                break
            width = _SOFTNESS * (high - low if np.isfinite(high - low) else 0.0) or 1e-300
            level = max(low if low < high else np.nextafter(low, np.inf) * (1 + 1e-6), 0.0)
            draws = self._add(draws, level, width)
            if level == 0:
                return True
        raise _never_reached(ordered[0])

    def _add(self, draws: Draws, level: float, width: float) -> Draws:
        """Add a layer towards this level, and return draws through it."""

        def log_ratio(normal: np.ndarray) -> np.ndarray:
            return _smoothed(self._at(normal, True), level, width) - mean

        log_weight = _smoothed(draws, level, width)
        mean = logsumexp(log_weight) - np.log(len(log_weight))
        weights = softmax(log_weight)
        moments, axes = np.linalg.eigh((draws.normal.T * weights) @ draws.normal)
        axes = axes[:, np.argsort(-moments)]
        turned = draws.normal @ axes
        centre = weights @ turned
        # The lesser axes were sorted by chance, so their variances are pooled. Along the first, the
        # target keeps the Normal's far tail, which a narrower layer would starve.
        pooled = (weights @ (turned - centre) ** 2)[1:].sum() / max(self.size - 1, 1)
        variance = np.where(np.arange(self.size), np.clip(pooled, 0.5, 1), 1.0)
        self.layers.append(Train.gaussian(centre, variance, axes))
        plain, seed = self.pilot(), int(self.random.integers(2**31))
        self.layers.append(Train.of(log_ratio, self.size, self.budget // 22, seed))
        crossed = self.pilot()
        squares = [np.square(softmax(_smoothed(x, level, width))).sum() for x in (plain, crossed)]
        if squares[1] < squares[0]:
            return crossed
        self.layers.pop()  # in many dimensions, its own error can outweigh its gain
        return plain

    def _at(self, normal: np.ndarray, steady: bool) -> Draws:
        points, log_weight = normal, np.zeros(len(normal))
        for layer in reversed(self.layers):
            points, log_ratio = layer(points)
            log_weight -= log_ratio
        log_weight += np.linalg.slogdet(self.root)[1] - _log_normal(points)
        points = self.centre + points @ self.root.T
        margin, log_density = self.evaluate(points, steady)
        self.used += len(points)
        return Draws(normal, points, margin, log_weight + log_density + _log_normal(points))


def proposals(samplers: list[Sampler]) -> list[Sampler]:
    """Those of each mode from which the event can be reached."""
    reached, failures = [], []
    for sampler in samplers:
        try:
            reached += sampler.proposals()
        except NeverReached as failure:
            failures.append(failure)
    if not reached:
        raise failures[0]
    return reached


def pooled_draws(samplers: list[Sampler], count: int) -> Draws:
    """At most so many of each sampler, weighed as draws of their even mixture."""
    parts = [sampler.stratified(count) for sampler in samplers]
    for index, draws in enumerate(parts):
        log_probs = np.stack([sampler.log_prob(draws.points) for sampler in samplers])
        draws.log_weight[:] += log_probs[index] - logsumexp(log_probs, 0) + np.log(len(parts))
    return Draws.joined(parts)


def _moments(points: np.ndarray, log_weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the covariance's root. The heaviest draws are levelled, to keep its rank."""
    weights = softmax(log_weight.clip(max=np.sort(log_weight)[-2 * points.shape[1] - 1]))
    return weights @ points, np.linalg.cholesky(np.atleast_2d(np.cov(points.T, aweights=weights)))


def _log_normal(points: np.ndarray) -> np.ndarray:
    return -np.square(points).sum(1) / 2


def _smoothed(draws: Draws, level: float, width: float) -> np.ndarray:
    """Log weights under the event that the margin is below the level, with a soft edge."""
    with np.errstate(over="ignore"):
        return draws.log_weight + log_expit((level - draws.margin) / width)
