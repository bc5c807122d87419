"""A map from a standard Normal towards a target, by a tensor train of the target's square root.

The squared inverse Rosenblatt transport of Cui and Dolgov, Found. Comput. Math. 22 (2022) 1863.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import betainc, betaincinv, betaln, chdtrc, chdtri, gammaln, ndtr, ndtri

_NODES = np.linspace(-4.2, 4.2, 15)
_EDGES = np.concatenate([[0], ndtr(np.linspace(-4.4, 4.4, 45)), [1]])
_MASS, _CENTRES = np.diff(_EDGES), np.linspace(-4.5, 4.5, 46)
_BETWEEN = np.stack([np.interp(_CENTRES, _NODES, unit) for unit in np.eye(len(_NODES))], 1)
_ROOT = np.exp(-(_NODES**2) / 4)
_DEFENCE = 0.03
"""The share of the Normal itself, which bounds every weight."""
_DEGREES = 5.0


class Student:
    """Stretches the radius so that a standard Normal becomes a Student's t."""

    def __call__(self, normal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size, squares = normal.shape[1], np.square(normal).sum(1)
        stretched = _DEGREES * (1 / betaincinv(_DEGREES / 2, size / 2, chdtrc(size, squares)) - 1)
        return normal * np.sqrt(stretched / squares)[:, None], self._log_ratio(stretched, size)

    def inverse(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size, stretched = points.shape[1], np.square(points).sum(1)
        squares = chdtri(size, betainc(_DEGREES / 2, size / 2, _DEGREES / (_DEGREES + stretched)))
        return points * np.sqrt(squares / stretched)[:, None], self._log_ratio(stretched, size)

    @staticmethod
    def _log_ratio(squares: np.ndarray, size: int) -> np.ndarray:
        peak = gammaln(size / 2) - betaln(_DEGREES / 2, size / 2) - size / 2 * np.log(_DEGREES / 2)
        return peak - (_DEGREES + size) / 2 * np.log1p(squares / _DEGREES) + squares / 2


@dataclass(frozen=True)
class Train:
    """Its density over the Normal's is the square of the train, plus the defensive share."""

    cores: list[np.ndarray]
    rotation: np.ndarray

    @staticmethod
    def of(
        log_ratio: Callable[[np.ndarray], np.ndarray], size: int, solves: int, seed: int
    ) -> "Train":
        """By cross approximation of a ratio whose mean is about 1."""
        import teneva

        def root(indices: np.ndarray) -> np.ndarray:
            ratio = np.exp(np.minimum(log_ratio(_NODES[indices]), 60) / 2)
            return ratio * _ROOT[indices].prod(1)

        random = np.random.default_rng(seed)
        if size == 1:
            cores = [root(np.arange(len(_NODES))[:, None])[None, :, None]]
        else:  # from a guess that leads the search to the bulk of the Normal
            rank = int(np.clip((solves / (3 * size * len(_NODES))) ** 0.5, 2, 8))
            ranks = [1, *[rank] * (size - 1), 1]
            shapes = zip(ranks, [len(_NODES)] * size, ranks[1:], strict=False)
            guess = [random.normal(size=shape) * _ROOT[:, None] ** 3 for shape in shapes]
            cores = teneva.cross(
                root, guess, solves, 1e-2, 2, dr_min=0, dr_max=0, info={}, cache={}
            )
        return Train._normalised(
            [_BETWEEN @ (core / _ROOT[:, None]) for core in cores], np.eye(size)
        )

    @staticmethod
    def gaussian(mean: np.ndarray, variance: np.ndarray, rotation: np.ndarray) -> "Train":
        """The train of rank one that has these moments along the rotated axes."""
        logs = _CENTRES**2 - (_CENTRES - mean[:, None]) ** 2 / variance[:, None]
        return Train._normalised(list(np.exp(logs / 4)[:, None, :, None]), rotation)

    @staticmethod
    def _normalised(cores: list[np.ndarray], rotation: np.ndarray) -> "Train":
        for index in range(len(cores) - 1, 0, -1):  # so that the axes to the right integrate to 1
            weighted = cores[index] * _MASS[:, None] ** 0.5
            q, r = np.linalg.qr(weighted.reshape(len(weighted), -1).T)
            cores[index] = q.T.reshape(-1, *weighted.shape[1:]) / _MASS[:, None] ** 0.5
            cores[index - 1] = cores[index - 1] @ r.T
        cores[0] = cores[0] / max(np.linalg.norm(cores[0] * _MASS[:, None] ** 0.5), 1e-300)
        return Train(cores, rotation)

    def __call__(self, normal: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points that ``(M, d)`` Normal ones go to, and their log density over the Normal's."""
        points, log_ratio = self._carry(normal, forwards=True)
        return points @ self.rotation.T, log_ratio

    def inverse(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The Normal points that go to these, and the same log ratio."""
        return self._carry(points @ self.rotation, forwards=False)

    def _carry(self, points: np.ndarray, forwards: bool) -> tuple[np.ndarray, np.ndarray]:
        """Match quantiles along each axis in turn, given the cells of the axes before."""
        left, rows = np.ones((len(points), 1)), np.arange(len(points))
        carried, log_ratio = np.empty_like(points), np.zeros(len(points))
        for axis, core in enumerate(self.cores):
            products = (left @ core.reshape(len(core), -1)).reshape(len(left), *core.shape[1:])
            shares = ((products**2).sum(2) + _DEFENCE) * _MASS
            shares /= shares.sum(1, keepdims=True)
            # The upper tail is mirrored, since a probability near 1 ends at 8 SDs.
            upper, level = points[:, axis] > 0, ndtr(-abs(points[:, axis])).clip(1e-300)
            shares = np.where(upper[:, None], shares[:, ::-1], shares)
            edges = np.pad(shares.cumsum(1), ((0, 0), (1, 0)))
            cell = ((edges if forwards else _EDGES)[..., 1:-1] < level[:, None]).sum(1)
            ratio = shares[rows, cell] / _MASS[cell]
            if forwards:
                level = _EDGES[cell] + (level - edges[rows, cell]) / ratio
            else:
                level = edges[rows, cell] + (level - _EDGES[cell]) * ratio
            carried[:, axis] = np.where(upper, -1, 1) * ndtri(level.clip(max=1 - 1e-16))
            log_ratio += np.log(ratio)
            left = products[rows, np.where(upper, -1 - cell, cell)]
        return carried, log_ratio
