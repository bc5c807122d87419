"""Divergences between the data and a pair of simulations, for which the truth is stationary."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._kernels import as_array, run_in_chunks, thread_count
from ..settings import SETTINGS
from .assignment import ENTRIES_PER_THREAD, assign

_VALUES_AT_ONCE = 16_384
"""Lines are sorted in groups of about this size, which stay in a processor's cache."""
_NO_GRADIENT = torch.empty(0, device="cpu")


class Debiased(NamedTuple):
    """Sums over the points of the blocks, each averaged over the clouds, times a weight."""

    value: float
    gradient: Tensor
    """With respect to the points, and 0 for those of the data."""
    potential: Tensor
    """``(2, N)``: the change of the value with the mass at each simulated point."""
    chance: float
    """The value that a simulation in place of the data would have had."""


def debiased_w2(points: Tensor, blocks: np.ndarray, weight: float) -> Debiased:
    """``(W(data, a) + W(data, b) - W(a, b)) / 2`` within each of ``(blocks, n)`` sets of subjects.

    ``points`` is ``(3, clouds, N, features)`` and holds the data, ``a`` and ``b``. Plain ``W`` is
    least for a simulation that is too narrow. Here, when the data and ``b`` have one law, their
    pulls on ``a`` cancel in expectation, for any view and any block.
    """
    return (_with_kernels if points.is_cpu else _with_torch)(points.detach(), blocks, weight)


def _with_kernels(points: Tensor, blocks: np.ndarray, weight: float) -> Debiased:
    _, clouds, subjects, features = points.shape
    rows = as_array(points.transpose(1, 2)).reshape(3, subjects, -1)
    gradient = np.zeros(rows.shape)
    divergence = compare(rows, gradient[1:], 0, clouds, features, blocks, weight)
    pull = torch.from_numpy(gradient).view(3, subjects, clouds, features).transpose(1, 2)
    potential = divergence.potential.sum(0)
    return divergence._replace(gradient=pull.to(points.dtype), potential=potential)


def compare(
    points: np.ndarray,
    gradient: np.ndarray,
    first: int,
    clouds: int,
    features: int,
    blocks: np.ndarray,
    weight: float,
) -> Debiased:
    """`debiased_w2` of clouds that lie side by side in ``(3, N, columns)``, from column ``first``.

    It adds to the ``gradient`` of a and b, and gives each cloud's potential.
    """
    from .kernels.pairs import Comparison, list_lines, match_clouds, match_lines
    from .kernels.workspace import allocate

    size, potential = blocks.shape[1], np.zeros((clouds, 2, points.shape[1]))
    totals, blocks = np.zeros((len(blocks) * clouds, 3)), np.ascontiguousarray(blocks)
    job = Comparison(points, gradient, potential, totals, blocks, first, features, weight / clouds)

    def assignments(start: int, stop: int) -> None:
        match_clouds(job, *allocate(size, features), start, stop)

    def sorts(start: int, stop: int) -> None:
        mask, most = 2 ** size.bit_length() - 1, max(1, _VALUES_AT_ONCE // size)
        for task in range(start, stop, most):
            keys = np.empty((3, min(most, stop - task), size), np.int64)
            list_lines(job, points.view(np.int64), keys, task, mask)
            keys.sort()
            match_lines(job, keys, np.empty((2, size)), task, mask)

    # Blocks within a radius overlap, and threads would then write to one subject.
    overlap = thread_count() > 1 and np.bincount(blocks.ravel()).max() > 1
    entries = 3 * size * (size + 32 if features > 1 else 8)
    grain = len(totals) if overlap else 1 + ENTRIES_PER_THREAD // entries
    run_in_chunks(assignments if features > 1 else sorts, len(totals), grain=grain)
    a_data, b_data, a_b = totals.sum(0).tolist()
    if not math.isfinite(a_data + b_data) and not np.isfinite(points).all():
        raise ValueError("A view gave a point that is not finite, which cannot be matched.")
    return Debiased(a_data + b_data - a_b, _NO_GRADIENT, torch.from_numpy(potential), a_b)


def _with_torch(points: Tensor, blocks: np.ndarray, weight: float) -> Debiased:
    data, a, b = _gather(points, blocks)
    source, target = torch.cat([a, b, a]), torch.cat([data, data, b])
    partner, dual = assign(source, target)
    offset = source - target.gather(1, partner[..., None].expand_as(target))
    a_data, b_data, a_b = offset.chunk(3)
    cost = offset.square().sum(-1)
    partner_ab = partner.chunk(3)[2]
    b_a = torch.empty_like(a_b).scatter_(1, partner_ab[..., None].expand_as(a_b), -a_b)
    dual_a, dual_b, dual_ab = dual.chunk(3)
    dual_ba = torch.empty_like(dual_ab).scatter_(1, partner_ab, cost.chunk(3)[2] - dual_ab)
    dual_ba -= dual_ba.mean(1, keepdim=True)

    pull = torch.stack([a_data - a_b, b_data - b_a])
    mass = torch.stack([dual_a - dual_ab, dual_b - dual_ba]) / 2
    w_a, w_b, w_ab = cost.view(3, -1).sum(1) / 2
    return _scatter(points, blocks, weight, w_a + w_b - w_ab, pull, mass, w_ab)


@torch.no_grad()
def kernel_kl(points: Tensor, blocks: np.ndarray, weight: float) -> Debiased:
    """The mean of ``log(density of b / density of data)`` over ``a``, and the same over ``b``.

    The densities are Gaussian kernel estimates, for clouds whose total variance is about 1.
    """
    chosen = _gather(points, blocks)
    queries = chosen[1:]
    others = torch.stack([queries.flip(0), chosen[:1].expand_as(queries)])
    logits = torch.cdist(queries.expand_as(others), others).square() / (-2 * SETTINGS.bandwidth**2)
    simulated, data = logits.logsumexp(-1)
    towards_simulated, towards_data = logits.softmax(-1) @ others
    ratio = (simulated - data) / 2
    pull = (towards_simulated - towards_data) / (2 * SETTINGS.bandwidth**2)
    mass = ratio - ratio.mean(-1, keepdim=True)
    return _scatter(points, blocks, weight, ratio.sum(), pull, mass, ratio.new_tensor(torch.inf))


def _gather(points: Tensor, blocks: np.ndarray) -> Tensor:
    chosen = points.index_select(2, torch.from_numpy(blocks).flatten().to(points.device))
    return chosen.view(3, -1, blocks.shape[1], points.shape[-1])


def _scatter(
    points: Tensor,
    blocks: np.ndarray,
    weight: float,
    value: Tensor,
    pull: Tensor,
    mass: Tensor,
    chance: Tensor,
) -> Debiased:
    _, clouds, subjects, features = points.shape
    members = torch.from_numpy(blocks).flatten().to(points.device)
    pull, mass = pull.view(2, clouds, -1, features), mass.view(2, clouds, -1).mean(1)
    gradient, share = points.new_zeros(points.shape), weight / clouds
    gradient[1:].index_add_(2, members, pull, alpha=share)
    potential = points.new_zeros(2, subjects).index_add_(1, members, mass, alpha=weight)
    return Debiased(share * float(value), gradient, potential, share * float(chance))
