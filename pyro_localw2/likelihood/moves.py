"""Shared values that only shift, stretch or mix a subject's sites.

Such are a covariate's effect, ``mu`` and ``sd`` of ``mu + sd * z``, and a stream's THETAs and
OMEGAs. A change of one is undone by moving the point along ``v(x) = c + B x``, so it acts as a
weight of the population does: its score is ``v . grad log p(x) + tr B``, and needs no solve. The
moves are read off what the model computes, and so are the same for every spelling of it.
"""

from dataclasses import replace

import numpy as np
from numpy import ndarray as Array

from .joint import Joint
from .modes import around, flipped

_SPAN, _SAME = 0.5, 1e-3
_MOST = 48
"""With more shared values, finding their moves costs more than solving does."""


def moves_of(joint: Joint, units: Array, point: Array, shared: Array, which: Array) -> Array:
    """``(R, len(which), d, 1 + d)``: ``c`` and ``B`` of these shared values, near each point."""
    count, size = point.shape
    moves = np.zeros((count, len(which), size, 1 + size))
    if len(which):
        offsets = _SPAN * np.eye(1 + size * joint.stretching, size, -1)
        ways, _ = _undoing(joint, units, point[:, None] + offsets, shared, which)
        ways = ways.transpose(0, 3, 2, 1)
        moves[..., 1 : ways.shape[3]] = (ways[..., 1:] - ways[..., :1]) / _SPAN
        moves[..., 0] = ways[..., 0] - (moves[..., 1:] @ point[:, None, :, None])[..., 0]
    return moves


def along(moves: Array, points: Array) -> Array:
    """``(R, K, d)``: one move of each unit, ``(R, d, 1 + d)``, at its points."""
    return moves[:, None, :, 0] + points @ flipped(moves[..., 1:])


def flow(moves: Array) -> Array:
    """The map ``(R, d, 1 + d)`` that following each move for a unit of time makes."""
    step = np.pad(moves, [(0, 0), (1, 0), (0, 0)]) / 16
    return np.linalg.matrix_power(np.eye(step.shape[1]) + step + step @ step / 2, 16)[:, 1:]


@np.errstate(all="ignore")
def _undoing(
    joint: Joint, units: Array, points: Array, shared: Array, which: Array
) -> tuple[Array, Array]:
    """``(R, n, d, m)`` by least squares; and the share of each value's effect that is left."""
    (count, number, size), step = points.shape, 1e-4 if joint.kernels else 5e-3
    flat = points.reshape(count * number, size)
    stencil = around(flat, np.broadcast_to(step * np.eye(size), (len(flat), size, size)))[:, 1:]
    own = joint.features(units, stencil.reshape(count, -1, size), shared)
    own = own.reshape(len(flat), 2, size, -1)
    changes = [
        joint.features(units, points, shared + x) - joint.features(units, points, shared - x)
        for x in step * np.eye(len(shared))[which]
    ]
    both = np.concatenate(
        [own[:, 0] - own[:, 1], np.stack(changes, 2).reshape(len(flat), len(which), -1)], 1
    )
    length = np.sqrt(np.square(both).sum(1, keepdims=True))
    rounding = 1e-300 if joint.kernels else 1e-3 * step
    own, others = np.split(np.where(length < np.inf, both / length.clip(rounding), 0.0), [size], 1)
    ways = -np.linalg.solve(own @ flipped(own) + 1e-10 * np.eye(size), own @ flipped(others))
    left = np.square(others + flipped(ways) @ own).sum((0, 2)) / np.square(others).sum((0, 2))
    return ways.reshape(count, number, size, -1), np.sqrt(left)


def with_moves(joint: Joint, units: Array, point: Array, shared: Array, seen: Array) -> Joint:
    """The joint, knowing which of the ``seen`` values are moves, at random points around these."""
    moving, size = np.zeros(len(shared), bool), point.shape[1]
    if not (size and 0 < len(seen) <= _MOST) or joint.runner.filter:
        return replace(joint, moving=moving)
    random = np.random.default_rng(0)
    shared = shared + 0.2 * random.standard_normal(len(shared))  # a 0 could hide a term
    points = point[:, None] + 0.7 * random.standard_normal((len(point), 2, size))
    ways, left = _undoing(joint, units, points, shared, seen)
    undone, ways = seen[left < _SAME], ways[..., left < _SAME]
    moves = moves_of(replace(joint, stretching=True), units, point, shared, undone)
    for index, own, actual in zip(
        undone, moves.swapaxes(0, 1), np.moveaxis(ways, 3, 0), strict=True
    ):
        miss = np.linalg.norm(along(own, points) - actual)
        moving[index] = miss < 3 * _SAME * np.linalg.norm(actual)
    kept = moves[:, moving[undone]]
    slope, whole = (np.sqrt(np.square(x).sum((0, 2, 3))) for x in (kept[..., 1:], kept))
    return replace(joint, moving=moving, stretching=bool((slope > _SAME * whole).any()))
