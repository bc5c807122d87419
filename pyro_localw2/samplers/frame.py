"""Coordinates in which a density is nearly round, learned from draws and their gradients.

The covariance is the geometric mean of that of the draws and the inverse of that of the gradients,
as in nutpie. For a Gaussian it is exact after ``d + 1`` draws, however badly they have mixed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .density import Density, State, squared

_MOST_DENSE = 1000
"""In more dimensions a frame only scales the axes, since a matrix would cost more than a model."""
_RIDGE = 1e-7
"""Leaves a direction that no draw has explored as it was."""
_LARGEST_CHANGE = 100.0
"""Of a scale at one update. Where the gradient is constant, the estimate would be infinite."""
_PLENTY, _NOISE = 10, 2.0
"""With fewer draws than this for each dimension, variances within this factor of 1 are noise."""


class Frame(NamedTuple):
    """``x = centre + root @ z``. ``root`` is ``(B, d, d)``, or ``(B, 1, d)`` for its diagonal."""

    centre: Tensor
    root: Tensor

    @staticmethod
    def of_scales(centre: Tensor, scales: Tensor) -> "Frame":
        dense = scales.shape[-1] <= _MOST_DENSE
        return Frame(centre, scales[:, 0].diag_embed() if dense else scales)

    @property
    def dense(self) -> bool:
        return self.root.shape[1] == self.root.shape[2]

    def place(self, z: Tensor) -> Tensor:
        return self.centre + (z @ self.root.mT if self.dense else z * self.root)

    def locate(self, x: Tensor) -> Tensor:
        away = x - self.centre
        return torch.linalg.solve(self.root, away.mT).mT if self.dense else away / self.root

    def pull(self, gradient: Tensor) -> Tensor:
        return gradient @ self.root if self.dense else gradient * self.root

    def inside(self, density: Density) -> Density:
        """The density of ``z``, up to a constant."""

        def with_gradient(z: Tensor) -> tuple[Tensor, Tensor]:
            value, gradient = density.with_gradient(self.place(z))
            return value, self.pull(gradient)

        return Density(lambda z: density.log_prob(self.place(z)), with_gradient)

    def carry(self, state: State) -> State:
        return State(self.locate(state.point), state.value, self.pull(state.gradient))

    def then(self, inner: "Frame") -> "Frame":
        root = self.root @ inner.root if self.dense else self.root * inner.root
        return Frame(self.place(inner.centre), root)


def learn_frame(points: Tensor, gradients: Tensor) -> Frame:
    """From ``(B, chains, draws, d)``. Each chain has its own mean, since modes may part them."""
    x, g = (draws - draws.mean(2, keepdim=True) for draws in (points, gradients))
    # A chain that is still falling from far away must not outweigh the others.
    size = (squared(x).mean(2) * squared(g).mean(2)) ** 0.25
    weight = (1 / size.maximum(size.median(1, keepdim=True).values)).nan_to_num(0, 0, 0)
    x, g = ((draws * weight[..., None, None]).flatten(1, 2) for draws in (x, g))
    scales = (x.square().sum(1, keepdim=True) / g.square().sum(1, keepdim=True)) ** 0.25
    scales = scales.nan_to_num(1.0).clamp(1 / _LARGEST_CHANGE, _LARGEST_CHANGE)
    frame = Frame.of_scales(points.mean((1, 2))[:, None], scales)
    if not frame.dense:
        return frame
    spread, gradient_scatter = _scatter(x / scales), _scatter(g * scales)
    half, inverse = _powers(gradient_scatter, 0.5, -0.5)
    variances, axes = torch.linalg.eigh(inverse @ _powers(half @ spread @ half, 0.5)[0] @ inverse)
    variances = variances.clamp(_LARGEST_CHANGE**-2, _LARGEST_CHANGE**2)
    if x.shape[1] < _PLENTY * x.shape[2]:
        variances = variances.masked_fill((variances > 1 / _NOISE) & (variances < _NOISE), 1.0)
    frame = Frame(frame.centre, frame.root @ (axes * variances.sqrt()[:, None]) @ axes.mT)
    # The mean gradient, which is 0 at equilibrium, tells how far the draws' mean is off.
    off = frame.pull(gradients.mean((1, 2))[:, None]).nan_to_num(0.0).clamp(-1, 1)
    return Frame(frame.place(off), frame.root)


def _scatter(rows: Tensor) -> Tensor:
    scatter = (rows.mT @ rows).nan_to_num(0, 0, 0)
    typical = scatter.diagonal(0, 1, 2).mean(1).clamp(min=1e-100)[:, None, None]
    return scatter / typical + _RIDGE * torch.eye(rows.shape[2], dtype=rows.dtype)


def _powers(matrix: Tensor, *exponents: float) -> list[Tensor]:
    values, axes = torch.linalg.eigh(matrix)
    values = values.clamp(min=_RIDGE**2)[:, None]
    return [(axes * values**exponent) @ axes.mT for exponent in exponents]
