"""Exact optimal matching between point clouds of equal size."""

import numpy as np
import torch

from .._devices import common_device
from .._kernels import as_array, run_in_chunks
from . import cuda

# Waking a thread costs about as much as this many entries of a cost matrix.
ENTRIES_PER_THREAD = 50_000


def assign(x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Match two batches of clouds at the least total squared Euclidean distance.

    Args:
        x, y: ``(P, n, D)``, for ``P`` independent problems. Gradients are ignored.

    Returns:
        ``partner``, ``(P, n)``: ``y[p, partner[p, i]]`` is matched to ``x[p, i]``.

        ``potential``, ``(P, n)``: the Kantorovich dual ``u`` of each point of ``x``, with mean
        zero. ``u[i] + v[j] <= |x[i] - y[j]|²`` for some ``v``, with equality for matched pairs.
        It is not unique; this one lies near the middle of its range.

    >>> x = torch.tensor([[[0.0, 0.0], [5.0, 0.0], [0.0, 5.0]]])
    >>> assign(x, x[:, [2, 0, 1]] + 1)[0]
    tensor([[1, 2, 0]])
    """
    _check_clouds(x, y)
    if x.numel() == 0:
        return x.new_zeros(x.shape[:2], dtype=torch.int64), x.new_zeros(x.shape[:2])
    if common_device(x=x, y=y).type == "cuda" and cuda.covers(*x.shape[1:]):
        if (bad := ~(x.isfinite() & y.isfinite()).flatten(1).all(1)).any():
            raise _not_finite(int(bad.nonzero()[0]))
        partner, potential = cuda.assign_on_device(x.detach(), y.detach())
    else:
        partner, potential = map(torch.from_numpy, assign_arrays(as_array(x), as_array(y)))
    return partner.to(x.device), potential.to(x.device, x.dtype)


def assign_arrays(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from .kernels.solver import solve
    from .kernels.workspace import allocate

    problems, n, channels = x.shape
    partner, potential = np.empty((problems, n), np.int64), np.empty((problems, n))

    def work(start: int, stop: int) -> None:
        span = slice(start, stop)
        bad = solve(x[span], y[span], partner[span], potential[span], *allocate(n, channels))
        if bad >= 0:
            raise _not_finite(start + bad)

    entries = n * (n if channels > 1 else 8)
    run_in_chunks(work, problems, grain=1 + ENTRIES_PER_THREAD // entries)
    return partner, potential


def _check_clouds(x: torch.Tensor, y: torch.Tensor) -> None:
    if x.ndim != 3 or x.shape != y.shape or x.shape[2] == 0:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and y has shape {tuple(y.shape)}. "
            "Give both the same shape (problems, points, channels), with at least one channel."
        )
    if not (x.is_floating_point() and y.is_floating_point()):
        raise TypeError(f"x is {x.dtype} and y is {y.dtype}. Convert both with .float().")


def _not_finite(problem: int) -> ValueError:
    return ValueError(
        f"Problem {problem} has a value that is not finite, so its points cannot be matched. "
        "Leave those points out, or replace their values."
    )
