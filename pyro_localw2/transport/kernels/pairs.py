"""`debiased_w2` as kernels. A task is one cloud in one block, and tasks share no memory.

``points`` is ``(3, N, columns)`` for the data, a and b, and ``gradient`` is that of a and b. The
clouds lie side by side, from the column ``first``.
"""

from typing import NamedTuple

import numpy as np

from ..._kernels import Int1, Int2, Int3, Real1, Real2, Real3, kernel
from .simd import keep_small
from .solver import is_wild, magnitude, match, normalise
from .workspace import Workspace, carve, subroutine


class Comparison(NamedTuple):
    points: Real3
    gradient: Real3
    potential: Real3  # (clouds, 2, N)
    totals: Real2  # (tasks, 3): the costs of (a, data), (b, data) and (a, b)
    blocks: Int2
    first: int
    features: int
    share: float


@subroutine
def _match_pair(w: Workspace, x: np.ndarray, y: np.ndarray, members: np.ndarray, at: int) -> float:
    """Gives the unit of the potentials, which is infinite if a point is not finite."""
    keep_small()
    for i in range(w.n):
        row = np.uint64(members[i])
        for d in range(w.channels):
            w.x[d * w.width + i] = x[row, np.uint64(at + d)]
            w.y[d * w.width + i] = y[row, np.uint64(at + d)]
    for i in range(w.n, w.width):
        for d in range(w.channels):
            w.x[d * w.width + i] = w.y[d * w.width + i] = 0.0
    largest = magnitude(w.x, 2 * w.channels * w.width)
    if largest == np.inf:
        return largest
    unit = normalise(w, largest)
    match(w, w.channels > 1 and (is_wild(w, w.x) or is_wild(w, w.y)))
    return unit * unit


@kernel()
def match_clouds(job: Comparison, reals: Real1, integers: Int1, start: int, stop: int) -> None:
    """Add each pair's cost, and its pull and dual at every simulated point."""
    keep_small()
    points, gradient, potential, totals, blocks, first, features, share = job
    size = blocks.shape[1]
    w = carve(reals, integers, size, features)
    for task in range(start, stop):
        members, cloud = blocks[task // len(potential)], task % len(potential)
        at = first + cloud * features
        for pair in range(3):
            own, other, sign = pair % 2, 2 * (pair // 2), -share if pair == 2 else share
            unit = _match_pair(w, points[own + 1], points[other], members, at)
            if unit == np.inf:
                totals[task, pair] = np.nan
                break
            mean = total = 0.0
            for i in range(size):
                mean += w.potential[i] / size
            for i in range(size):
                row, partner = np.uint64(members[i]), np.uint64(members[w.partner[i]])
                dual, cost = (w.potential[i] - mean) * unit, 0.0
                for column in range(np.uint64(at), np.uint64(at + features)):
                    offset = points[own + 1, row, column] - points[other, partner, column]
                    cost += offset * offset
                    gradient[own, row, column] += sign * offset
                    if pair == 2:
                        gradient[1, partner, column] += share * offset
                potential[cloud, own, row] += sign * dual / 2
                if pair == 2:
                    potential[cloud, 1, partner] -= share * (cost - dual) / 2
                total += share * cost / 2
            totals[task, pair] = total
            for i in range(size if pair == 2 else 0):
                potential[cloud, 1, np.uint64(members[i])] += total / size


@kernel()
def list_lines(job: Comparison, bits: Int3, keys: Int3, start: int, mask: int) -> None:
    """``(3, tasks, n)`` integers in the order of the points, with each one's place in ``mask``.

    NumPy sorts these three times as fast as it would find the order of the points themselves.
    """
    blocks, clouds = job.blocks, len(job.potential)
    for task in range(keys.shape[1]):
        members, column = blocks[(start + task) // clouds], job.first + (start + task) % clouds
        for k in range(3):
            for i in range(len(members)):
                value = bits[k, np.uint64(members[i]), np.uint64(column)]
                keys[k, task, i] = (value ^ (value >> 63 & (2**63 - 1))) & ~mask | i


@kernel()
def match_lines(job: Comparison, keys: Int3, duals: Real2, start: int, mask: int) -> None:
    """As `match_clouds`, by rank. A dual's slope is twice the pull, integrated by trapezoids."""
    points, gradient, potential, totals, blocks, first, _, share = job
    size, u = blocks.shape[1], np.uint64
    for task in range(keys.shape[1]):
        members, cloud = blocks[(start + task) // len(potential)], (start + task) % len(potential)
        column = u(first + cloud)
        of_a = of_b = sum_a = sum_b = a_data = b_data = a_b = last = last_a = last_b = 0.0
        for rank in range(size):
            i, j = (
                u(members[u(keys[1, task, rank] & mask)]),
                u(members[u(keys[2, task, rank] & mask)]),
            )
            data = points[0, u(members[u(keys[0, task, rank] & mask)]), column]
            a, b = points[1, i, column], points[2, j, column]
            gradient[0, i, column] += share * (b - data)
            gradient[1, j, column] += share * (a - data)
            a_data, b_data = a_data + (a - data) ** 2, b_data + (b - data) ** 2
            a_b += (a - b) ** 2
            if rank:
                of_a += (b - data + (last_b - last)) * (a - last_a)
                of_b += (a - data + (last_a - last)) * (b - last_b)
            duals[0, rank], duals[1, rank], last, last_a, last_b = of_a, of_b, data, a, b
            sum_a, sum_b = sum_a + of_a, sum_b + of_b
        for k in range(2):
            mean = (sum_b if k else sum_a) / size
            for rank in range(size):
                row = u(members[u(keys[k + 1, task, rank] & mask)])
                potential[cloud, k, row] += share / 2 * (duals[k, rank] - mean)
        total = totals[start + task]
        total[0], total[1], total[2] = share / 2 * a_data, share / 2 * b_data, share / 2 * a_b
