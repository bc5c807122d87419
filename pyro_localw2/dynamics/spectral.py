"""Orthonormal bases that turn a PDE or SPDE into a system for the coefficients of its field."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Rule = tuple[np.ndarray, np.ndarray]  # nodes and weights


class _Axis(NamedTuple):
    values: Callable[[np.ndarray], np.ndarray]  # (P,) points to (P, modes)
    grid: Rule  # few nodes, for products inside a right-hand side
    fine: Rule  # many, for projections that are made once
    first: np.ndarray  # Galerkin matrices of the derivatives
    second: np.ndarray


def _hermite_values(modes: int, scale: float, points: np.ndarray) -> np.ndarray:
    x = points / scale
    values = [np.zeros_like(x), np.exp(-x * x / 2) / (math.pi**0.25 * scale**0.5)]
    for k in range(1, modes):
        values.append(math.sqrt(2 / k) * x * values[-1] - math.sqrt((k - 1) / k) * values[-2])
    return np.stack(values[1:], -1)


def _hermite_axis(modes: int, scale: float) -> _Axis:
    def rule(count: int) -> Rule:
        nodes = scale * np.linalg.eigvalsh(np.diag(np.sqrt(np.arange(1, count) / 2), -1))
        return nodes, 1 / np.square(_hermite_values(count, scale, nodes)).sum(-1)

    # The derivative of the last mode lies partly outside the basis, and comes back into it.
    ladder = np.diag(np.sqrt(np.arange(1, modes + 1) / 2), 1) / scale
    first = ladder - ladder.T
    values = partial(_hermite_values, modes, scale)
    fine = rule(2 * modes + 100)
    return _Axis(values, rule(2 * modes), fine, first[:-1, :-1], (first @ first)[:-1, :-1])


def _sine_values(modes: int, length: float, points: np.ndarray) -> np.ndarray:
    if ((points < -1e-6 * length) | (points > (1 + 1e-6) * length)).any():
        raise ValueError(
            f"points must lie in [0, {length:g}], but run from {points.min():g} to "
            f"{points.max():g}. Shift them, or give SineBasis another length."
        )
    waves = np.arange(1, modes + 1) * math.pi / length
    return math.sqrt(2 / length) * np.sin(points[:, None] * waves)


def _sine_axis(modes: int, length: float) -> _Axis:
    k, spacing = np.arange(1, modes + 1), length / (2 * modes + 1)
    j, odd = k[:, None], (k[:, None] + k) % 2 == 1
    nodes, weights = np.polynomial.legendre.leggauss(2 * modes + 64)
    return _Axis(
        partial(_sine_values, modes, length),
        (spacing * np.arange(1, 2 * modes + 1), np.full(2 * modes, spacing)),
        ((nodes + 1) * length / 2, weights * length / 2),
        odd * 4 * j * k / (length * np.where(odd, j * j - k * k, 1)),
        np.diag(-((k * math.pi / length) ** 2)),
    )


class Basis:
    """The product of one basis for each axis."""

    size: int
    grid: tuple[Tensor, ...]
    laplacian: Tensor
    gradient: tuple[Tensor, ...]

    def __init__(self, axes: Sequence[_Axis], dtype: torch.dtype | None, device: Any) -> None:
        self._axes, self._modes = axes, tuple(len(axis.first) for axis in axes)
        self._like = torch.empty(0, dtype=dtype, device=device)
        self.size = math.prod(self._modes)
        self.grid = tuple(self._tensor(axis.grid[0]) for axis in axes)
        self.gradient = tuple(self._tensor(self._along(i, a.first)) for i, a in enumerate(axes))
        self.laplacian = self._tensor(sum(self._along(i, a.second) for i, a in enumerate(axes)))
        sampled = [axis.values(axis.grid[0]) for axis in axes]
        self._synthesis = [self._tensor(values.T) for values in sampled]
        self._analysis = [
            self._tensor(values * axis.grid[1][:, None])
            for axis, values in zip(axes, sampled, strict=True)
        ]

    def to_field(self, coefficients: Tensor, points: Tensor | None = None) -> Tensor:
        """From ``(..., size)`` to the field on the grid, or at ``(P,)`` or ``(P, 2)`` points."""
        _check_shape("coefficients", coefficients, (self.size,))
        if points is not None:
            return coefficients @ self._tensor(self._at(points).T).to(coefficients.dtype)
        unfolded = coefficients.reshape(*coefficients.shape[:-1], *self._modes)
        return _transform(unfolded, self._synthesis)

    def to_coefficients(self, field: Tensor, points: Tensor | None = None) -> Tensor:
        """The inverse of `to_field`: by quadrature on the grid, or by least squares at points."""
        if points is None:
            _check_shape("field", field, tuple(map(len, self.grid)))
            result = _transform(field, self._analysis)
            return result.reshape(*field.shape[: -len(self.grid)], self.size)
        values = self._at(points)
        _check_shape("field", field, values.shape[:1])
        if (rank := np.linalg.matrix_rank(values, tol=1e-6 * np.abs(values).max())) < self.size:
            raise ValueError(
                f"These {len(values)} points determine only {rank} of {self.size} coefficients. "
                "Use fewer modes, or observe to_field(coefficients, points) instead."
            )
        return field @ self._tensor(np.linalg.pinv(values).T).to(field.dtype)

    def project(self, function: Callable[..., Tensor]) -> Tensor:
        """The coefficients of ``function(x)`` or ``function(x, y)``, with any batch dimensions."""
        field, modes = self._weighted(function)
        return (field @ modes).to(self._like.dtype)

    def multiplier(self, function: Callable[..., Tensor]) -> Tensor:
        """The matrix that multiplies a field by ``function(x)`` or ``function(x, y)``."""
        field, modes = self._weighted(function)
        return (modes.T @ (field[..., None] * modes)).to(self._like.dtype)

    def _weighted(self, function: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        exact = partial(torch.tensor, dtype=torch.float64, device=self._like.device)
        nodes = [x.ravel() for x in np.meshgrid(*(a.fine[0] for a in self._axes), indexing="ij")]
        weights = reduce(np.kron, [axis.fine[1] for axis in self._axes])
        modes = reduce(np.kron, [axis.values(axis.fine[0]) for axis in self._axes])
        return function(*map(exact, nodes)) * exact(weights), exact(modes)

    def _at(self, points: Tensor) -> np.ndarray:
        array = torch.as_tensor(points, dtype=torch.float64).numpy(force=True)
        array = array[:, None] if array.ndim == 1 else array
        if array.ndim != 2 or array.shape[1] != len(self._axes):
            wanted = "(P,)" if len(self._axes) == 1 else "(P, 2)"
            raise ValueError(f"points must have shape {wanted}, but got {np.shape(points)}.")
        by_axis = [axis.values(x) for axis, x in zip(self._axes, array.T, strict=True)]
        return reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), by_axis)

    def _along(self, axis: int, matrix: np.ndarray) -> np.ndarray:
        factors = [matrix if i == axis else np.eye(n) for i, n in enumerate(self._modes)]
        return reduce(np.kron, factors)

    def _tensor(self, array: Any) -> Tensor:
        return self._like.new_tensor(np.ascontiguousarray(array))


def _transform(x: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """One axis at a time, which in two dimensions is far cheaper than one large matrix."""
    x = x @ matrices[-1].to(x.dtype)
    return x if len(matrices) == 1 else matrices[0].T.to(x.dtype) @ x


def _check_shape(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    if tuple(x.shape[-len(shape) :]) != shape:
        raise ValueError(f"{name} must end in shape {shape}, but has shape {tuple(x.shape)}.")


def _check_axis(modes: int, name: str, extent: float) -> None:
    if not isinstance(modes, int) or not 1 <= modes <= 256 or not 0 < extent < math.inf:
        raise ValueError(
            f"modes must be a whole number from 1 to 256 and {name} a positive number, but got "
            f"modes={modes!r} and {name}={extent!r}."
        )


class HermiteBasis(Basis):
    """Hermite functions on the line, ``H_k(x / scale) exp(-(x / scale)² / 2)``, normalised.

    A field is ``sum(coefficients[k] * mode_k(x))``.

    Attributes:
        size: The number of coefficients.
        grid: For each axis, the points at which fields are sampled by default.
        laplacian: ``laplacian @ coefficients`` are the coefficients of the field's Laplacian.
        gradient: For each axis, the same for its first derivative.

    >>> basis = HermiteBasis(4)
    >>> basis.project(lambda x: x / 2 * torch.exp(-x * x / 2)).abs().round(decimals=4)
    tensor([0.0000, 0.4707, 0.0000, 0.0000])
    """

    def __init__(
        self,
        modes: int,
        scale: float = 1.0,
        *,
        dtype: torch.dtype | None = None,
        device: Any = None,
    ) -> None:
        _check_axis(modes, "scale", scale)
        super().__init__([_hermite_axis(modes, scale)], dtype, device)


class SineBasis(Basis):
    """``sqrt(2 / length) sin(k π x / length)``, k from 1: fields that vanish on the boundary.

    A pair of ``modes`` gives a rectangle, whose coefficients are flattened row by row. It has the
    attributes of `HermiteBasis`, and ``eigenvalues``, the diagonal of its diagonal Laplacian.

    >>> SineBasis((2, 2), length=torch.pi).eigenvalues
    tensor([-2., -5., -5., -8.])
    """

    eigenvalues: Tensor

    def __init__(
        self,
        modes: int | tuple[int, int],
        length: float | tuple[float, float] = 1.0,
        *,
        dtype: torch.dtype | None = None,
        device: Any = None,
    ) -> None:
        counts = tuple(modes) if isinstance(modes, Sequence) else (modes,)
        lengths = tuple(length) if isinstance(length, Sequence) else (length,) * len(counts)
        if len(counts) not in (1, 2) or len(lengths) != len(counts):
            raise ValueError(
                f"SineBasis has one or two axes, with a length for each, but got modes={modes!r} "
                f"and length={length!r}."
            )
        for count, extent in zip(counts, lengths, strict=True):
            _check_axis(count, "length", extent)
        super().__init__(list(map(_sine_axis, counts, lengths)), dtype, device)
        self.eigenvalues = self.laplacian.diagonal().clone()
