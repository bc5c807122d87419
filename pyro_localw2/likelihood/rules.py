"""Rules that integrate against a standard Normal: Gauss-Hermite in few dimensions, else Sobol."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce

import numpy as np
import torch
from numpy import ndarray as Array

_ORDERS = {1: (7, 13, 25, 49, 97), 2: (3, 5, 8, 13, 21, 33, 53), 3: (3, 4, 6, 9, 14, 21)}
"""Of Gauss-Hermite's rule along each axis, level by level."""
_SOBOL_LEVELS = 6
_TAILS = 8
"""The degrees of freedom of the Student's t from which Sobol's points are drawn."""


@dataclass(frozen=True, eq=False)
class Rule:
    """``(K, d)`` nodes with weights that add up to 1. It is exact for polynomials of degree 3."""

    nodes: Array
    weights: Array
    exact: int
    """Along so many of the first axes it is a product rule, exact up to degree 5."""

    def __len__(self) -> int:
        return len(self.weights)

    def __mul__(self, other: "Rule") -> "Rule":
        nodes = self.nodes.repeat(len(other), 0), np.tile(other.nodes, (len(self), 1))
        weights = np.outer(self.weights, other.weights).ravel()
        return Rule(np.hstack(nodes), weights, self.exact + other.exact)

    @cached_property
    def log_volumes(self) -> Array:
        """The weights for a plain integral, without the Normal density."""
        squares = np.square(self.nodes).sum(1) + self.nodes.shape[1] * math.log(2 * math.pi)
        return np.log(self.weights) + squares / 2

    @cached_property
    def fourth_moments(self) -> tuple[Array, Array]:
        """What makes the covariance of two quadratics exact: ``(P f)' E (P g)`` is to be added.

        ``P`` takes a function's values to its Hermite coefficients of degree 2, and ``E`` is what
        the rule misses of the covariance of those polynomials.
        """
        i, j = np.tril_indices(self.nodes.shape[1])
        hermite = (self.nodes[:, i] * self.nodes[:, j] - (i == j)) / np.sqrt(1 + (i == j))
        weighted = hermite.T * self.weights
        gram = weighted @ hermite
        return np.linalg.pinv(gram, 1e-9, hermitian=True) @ weighted, np.eye(len(gram)) - gram


def levels(size: int) -> int:
    return len(_ORDERS[size]) if size in _ORDERS else _SOBOL_LEVELS if size else 1


@lru_cache(maxsize=64)
def rule_at(size: int, level: int, thin: int = 0) -> Rule:
    """Along ``thin`` first axes the data say so little that Sobol's error would drown it."""
    if size <= max(_ORDERS):
        return _hermite(size, _ORDERS[size][level] if size else 1)
    quadratics = (size - thin) * (size - thin + 1) / 2
    count = max(8, 2 ** math.ceil(math.log2(2.25 * quadratics)))
    return _hermite(thin, 3) * sobol(size - thin, max(count, (count << 2 * level) >> thin))


def _hermite(size: int, order: int) -> Rule:
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    point = Rule(np.zeros((1, 0)), np.ones(1), 0)
    line = Rule(nodes[:, None], weights / weights.sum(), 1)
    return reduce(Rule.__mul__, [line] * size, point)


@lru_cache(maxsize=16)
def sobol(size: int, count: int) -> Rule:
    """In opposite pairs, from a heavier tail than the Normal's, and with an exact covariance."""
    from scipy.special import chdtri, ndtri

    engine = torch.quasirandom.SobolEngine(size + 1, scramble=True, seed=0)
    uniform = engine.draw(count // 2, dtype=torch.float64).numpy().clip(1e-9, 1 - 1e-9)
    half = ndtri(uniform[:, 1:]) * np.sqrt(_TAILS / chdtri(_TAILS, uniform[:, :1]))
    squares = np.square(half).sum(1)
    weights = np.exp((_TAILS + size) / 2 * np.log1p(squares / _TAILS) - squares / 2)
    weights = (weights / weights.sum()).clip(1e-300)
    # Only the bulk is moved to that end. In the tail, a small move would spoil a node's weight.
    bulk = 1 / (1 + (squares[:, None] / (1.5 * size + 3)) ** 4)
    for _ in range(30):
        variances, axes = np.linalg.eigh(half.T * weights @ half)
        half = half + bulk * half @ (axes * (variances**-0.5 - 1) @ axes.T)
    return Rule(np.vstack([half, -half]), np.tile(weights / 2, 2), 0)


@lru_cache(maxsize=8)
def rotations(size: int, count: int) -> Array:
    """One for each unit, so that the errors of Sobol's points average out over the subjects."""
    normal = np.random.default_rng(0).standard_normal((count, size, size))
    return np.linalg.qr(normal)[0]
