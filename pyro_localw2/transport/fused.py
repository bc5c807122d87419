"""The default views of a simulation, their divergences and the gradient, all in kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels import run_in_chunks
from . import residuals as maps
from .debiased import Debiased, compare
from .residuals import BOUND, Regrid, Residuals
from .views import Paths, Projections, TimeSlices, View, basis_of, evenly_spaced

_VALUES_PER_THREAD = 100_000
_MOST_AXES = 16


class Compared(NamedTuple):
    """What a simulation is compared with, and how."""

    residuals: Residuals
    regrid: Regrid | None
    mask: Tensor | None
    data: Tensor
    reach: float
    views: Sequence[View]
    blocks: Callable[[int], list[np.ndarray]]


def covers(given: Compared, values: Tensor) -> bool:
    tensors = values, given.residuals.centre, given.residuals.scale, given.data
    if not values.is_cpu or {x.dtype for x in tensors} not in ({torch.float32}, {torch.float64}):
        return False
    if [*map(type, given.views)] != [TimeSlices, Paths, Projections]:
        return False
    paths, lines = given.views[1:]
    return lines.view is paths and max(paths.axes, lines.count) <= _MOST_AXES  # type: ignore[attr-defined]


def divergences(
    given: Compared, values: Tensor, last: Tensor | None, failed: Tensor
) -> tuple[Tensor, list[tuple[int, Debiased]], np.ndarray]:
    """Compare ``(K, N, T, D)`` simulated values with the data, two simulations at a time.

    Returns:
        The loss's gradient in the values, which includes that of the mean excess. Each view's
        divergence, with the index of the first simulation of its pair. The ``(K, N)`` excess of
        each draw's largest residual over ``reach``.
    """
    from .kernels.viewing import AXES, from_points, to_points

    views: Any = given.views
    (count, subjects, _, channels), (slices, paths, lines) = values.shape, views
    job, axes = _job(given, values, last, failed)
    points = np.empty((1 + count, subjects, 2 * AXES + len(job.columns)))
    room, grain = (3, max(job.values.shape[2], job.transposed.shape[1])), _grain(values)
    run_in_chunks(lambda *x: to_points(job, points, np.empty(room), *x), subjects, grain=grain)
    pulls, parts, pairs = np.zeros((count, *points.shape[1:])), [], count // 2
    places = (2 * AXES, len(job.columns) // channels, channels), (0, 1, axes)
    places += ((AXES, lines.count if axes > 1 else 1, 1),)  # type: ignore[assignment]
    for view, place in zip((slices, paths, lines), places, strict=True):
        blocks = given.blocks(view.neighbours)
        weight = view.weight / pairs / sum(x.size for x in blocks)
        for pair in range(0, count, 2):
            triple = points if pairs == 1 else points[[0, pair + 1, pair + 2]]
            for block in blocks:
                parts.append((pair, compare(triple, pulls[pair : pair + 2], *place, block, weight)))
    gradient = np.empty_like(job.values)
    arrays = points, pulls, gradient
    run_in_chunks(lambda *x: from_points(job, *arrays, np.empty(room), *x), subjects, grain=grain)
    return torch.from_numpy(gradient.reshape(values.shape)), parts, (job.peaks - job.reach).clip(0)


def _grain(values: Tensor) -> int:
    return 1 + _VALUES_PER_THREAD * values.shape[1] // values.numel()


def _rows(tensor: Tensor, axes: int = 1) -> np.ndarray:
    array = np.ascontiguousarray(tensor.numpy(force=True))
    return array.reshape(*array.shape[:axes], -1)


def _job(given: Compared, values: Tensor, last: Tensor | None, failed: Tensor) -> tuple[Any, int]:
    """The kernels' inputs and the number of axes, from the views' own random numbers."""
    from .kernels.viewing import AXES, Viewing

    views: Any = given.views
    (slices, paths, lines), (times, channels) = views, given.data.shape[1:]
    chosen = np.array(evenly_spaced(slices.count, times))
    columns = (chosen[:, None] * channels + np.arange(channels)).ravel()
    learned, reach = (x.numpy() for x in basis_of(paths) if x is not None)
    grid, axes = learned.shape
    basis, limits = np.zeros((-(-grid // AXES) * AXES, AXES)), np.zeros(AXES)
    basis[:grid, :axes], limits[:axes] = learned, reach[1]
    directions = np.zeros((2, AXES, AXES))
    if axes > 1:
        directions[0, :axes, : lines.count] = values.new_empty(axes, lines.count).normal_().numpy()
    else:
        directions[0, 0, 0] = 1
    directions[1], data = directions[0].T, _rows(given.data)
    shares, sources = data[:0], np.empty((0, 0), np.int64)
    if given.regrid is not None:
        shares, sources = _rows(given.regrid.shares), _rows(given.regrid.positions)
    return Viewing(
        _rows(values, 2), _rows(given.residuals.centre), _rows(given.residuals.scale), data,
        shares, sources, np.empty((0, 0), bool) if given.mask is None else _rows(given.mask),
        np.empty((0, 0, 0), np.int64) if last is None else _rows(last, 2), _rows(failed),
        np.zeros(failed.shape), np.zeros(failed.shape, np.int64), channels, maps.LINEAR, BOUND,
        given.reach, columns, channels**-0.5, basis[:grid], basis.T.copy(), limits, directions,
    ), axes  # fmt: skip
