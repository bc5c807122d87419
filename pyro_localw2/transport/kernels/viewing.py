"""From a subject's values, through its residuals, to its points in the default views, and back.

A subject passes through in one go, so no array of residuals is ever made. Its row of points has
the paths' `AXES` coordinates, as many projections of those, and then its time slices.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._kernels import Bool2, Float2, Float3, Int1, Int2, Int3, Real1, Real2, Real3, kernel
from .simd import LANES, Pointer, at, keep_small, load, pointer, splat, store
from .workspace import subroutine

AXES = 2 * LANES


class Viewing(NamedTuple):
    """Times and channels are one axis, of length ``M`` in the values and ``G`` on the grid."""

    values: Float3  # (K, N, M)
    centre: Float2  # (N or 1, M)
    scale: Float2
    data: Float2  # (N, G): its residuals
    shares: Float2  # (N, 2 G) of a `Regrid`, or no rows
    sources: Int2
    mask: Bool2  # (N, M), or no rows
    last: Int3  # (K, N, D), or no rows
    failed: Bool2  # (K, N): these count as residuals of 0
    peaks: Real2  # (K, N), for each one's largest residual if that is out of bounds
    places: Int2  # and for where that is
    channels: int
    linear: float
    bound: float
    reach: float  # a peak beyond it is pulled back
    columns: Int1  # of the time slices
    factor: float
    basis: Real2  # (G, AXES)
    transposed: Real2  # padded to whole vectors
    limits: Real1
    directions: Real3  # (2, AXES, AXES): they, and their transpose


@subroutine
def _combine(weights: Pointer, count: int, rows: Pointer, stride: int, out: Pointer) -> None:
    """The weighted sum of `AXES` columns of these rows."""
    a = b = c = d = splat(0.0)
    for i in range(0, count - 1, 2):
        row, one, other = at(rows, i * stride), splat(weights[i]), splat(weights[i + 1])
        a, b = a + one * load(row, 0), b + one * load(row, LANES)
        c, d = c + other * load(row, stride), d + other * load(row, stride + LANES)
    if count % 2:
        row, one = at(rows, (count - 1) * stride), splat(weights[count - 1])
        a, b = a + one * load(row, 0), b + one * load(row, LANES)
    store(out, 0, a + c)
    store(out, LANES, b + d)


@subroutine
def _standardise(job: Viewing, k: int, i: int, residual: np.ndarray) -> bool:
    """Gives whether any is in a tail."""
    values, own, far = job.values[k, i], i % len(job.centre), False
    centre, scale = job.centre[own], job.scale[own]
    for j in range(len(values)):
        residual[j] = (values[j] - centre[j]) / scale[j]
        far |= abs(residual[j]) > job.linear
    return far


@subroutine
def _compress(job: Viewing, residual: np.ndarray) -> None:
    keep_small()  # in vectors, it would take the logarithm of every value
    for j in range(job.values.shape[2]):
        if abs(residual[j]) > job.linear:
            growth = min(abs(residual[j]) - job.linear + 1, 1e30)
            residual[j] = math.copysign(job.linear + math.log(growth), residual[j])


@subroutine
def _clip(job: Viewing, k: int, i: int, residual: np.ndarray) -> None:
    keep_small()
    peak, place = 0.0, 0
    for j in range(job.values.shape[2]):
        if abs(residual[j]) > job.bound:
            if abs(residual[j]) > peak:
                peak, place = abs(residual[j]), j
            residual[j] = math.copysign(job.bound, residual[j])
    job.peaks[k, i], job.places[k, i] = peak, place


@subroutine
def _view(job: Viewing, path: np.ndarray, point: np.ndarray) -> None:
    _combine(pointer(path), len(job.basis), pointer(job.basis), AXES, pointer(point))
    for a in range(AXES):
        point[a] = min(max(point[a], -job.limits[a]), job.limits[a])
    _combine(pointer(point), AXES, pointer(job.directions), AXES, at(pointer(point), AXES))
    for c in range(len(job.columns)):
        point[2 * AXES + c] = job.factor * path[np.uint64(job.columns[c])]


@kernel()
def to_points(job: Viewing, points: Real3, memory: Real2, start: int, stop: int) -> None:
    """Fill ``(1 + K, N, columns)``."""
    residual, path = memory[0], memory[1]
    size, grid, channels, u = job.values.shape[2], len(job.basis), job.channels, np.uint64
    for i in range(start, stop):
        for j in range(grid):
            path[j] = job.data[i, j]
        _view(job, path, points[0, i])
        for k in range(len(job.values)):
            far = _standardise(job, k, i, residual)
            if far:
                _compress(job, residual)
            for d in range(channels if len(job.last) else 0):
                held = job.last[k, i, d] * channels + d
                for j in range(held + channels, size, channels):
                    residual[j] = residual[held]
            for j in range(size if len(job.mask) else 0):
                residual[j] = residual[j] if job.mask[i, j] else 0.0
            for j in range(size if job.failed[k, i] else 0):
                residual[j] = 0.0
            if far:
                _clip(job, k, i, residual)
            for j in range(grid if len(job.shares) else 0):
                left, right = residual[u(job.sources[i, j])], residual[u(job.sources[i, grid + j])]
                path[j] = left * job.shares[i, j] + right * job.shares[i, grid + j]
            _view(job, path if len(job.shares) else residual, points[1 + k, i])


@subroutine
def _unview(job: Viewing, point: np.ndarray, pull: np.ndarray, memory: np.ndarray) -> None:
    """From the gradient at a point, to that of the path in ``memory[1]``."""
    path, axes, width = memory[1], memory[2], job.transposed.shape[1]
    _combine(at(pointer(pull), AXES), AXES, pointer(job.directions[1]), AXES, pointer(axes))
    for a in range(AXES):
        axes[a] = axes[a] + pull[a] if abs(point[a]) < job.limits[a] else 0.0
    for j in range(0, width, AXES):
        _combine(pointer(axes), AXES, at(pointer(job.transposed), j), width, at(pointer(path), j))
    for c in range(len(job.columns)):
        path[np.uint64(job.columns[c])] += job.factor * pull[2 * AXES + c]


@kernel()
def from_points(
    job: Viewing,
    points: Real3,
    pulls: Real3,
    gradient: Float3,
    memory: Real2,
    start: int,
    stop: int,
) -> None:
    """From the ``(K, N, columns)`` gradient at the simulated points, to that of the values."""
    limit = min(job.bound, job.linear) + math.expm1(max(job.bound - job.linear, 0.0))
    path, residual = memory[1], memory[0 if len(job.shares) else 1]
    size, grid, channels, u = job.values.shape[2], len(job.basis), job.channels, np.uint64
    for i in range(start, stop):
        centre, scale = job.centre[i % len(job.centre)], job.scale[i % len(job.centre)]
        for k in range(len(job.values)):
            _unview(job, points[1 + k, i], pulls[k, i], memory)
            if len(job.shares):
                for j in range(size):
                    residual[j] = 0.0
                for j in range(grid):
                    residual[u(job.sources[i, j])] += path[j] * job.shares[i, j]
                    residual[u(job.sources[i, grid + j])] += path[j] * job.shares[i, grid + j]
            for j in range(size if len(job.mask) else 0):
                residual[j] = residual[j] if job.mask[i, j] else 0.0
            for d in range(channels if len(job.last) else 0):
                held = job.last[k, i, d] * channels + d
                for j in range(held + channels, size, channels):
                    residual[held], residual[j] = residual[held] + residual[j], 0.0
            values, out = job.values[k, i], gradient[k, i]
            for j in range(size):  # the slope is 1 / (scale * growth)
                beyond = abs(values[j] - centre[j]) - job.linear * scale[j]
                out[j] = residual[j] / (scale[j] + max(beyond, 0.0))
            for j in range(size if job.peaks[k, i] or job.failed[k, i] else 0):
                if job.failed[k, i] or abs(values[j] - centre[j]) > limit * scale[j]:
                    out[j] = 0.0
            if job.peaks[k, i] > job.reach:
                j = job.places[k, i]
                gap = values[j] - centre[j]
                growth = abs(gap) + (1 - job.linear) * scale[j]
                out[j] += math.copysign(1 / job.peaks.size, gap) / growth
