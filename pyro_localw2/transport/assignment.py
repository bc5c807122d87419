"""Exact optimal matching between point clouds of equal size."""

import numpy as np
import torch

from pyro_localw2._kernels import run_in_chunks


def assign(x: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Match ``y[p, partner[p, i]]`` to ``x[p, i]``; return ``partner`` and the duals of ``x``."""
    from pyro_localw2.transport._solver import solve

    a, b = (np.ascontiguousarray(t.detach().numpy(), np.float64) for t in (x, y))
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise ValueError("x or y is not finite. Mask or replace those points before matching.")
    partner, potential = np.zeros(a.shape[:2], np.int64), np.zeros(a.shape[:2])
    if a.shape[2] == 1:
        order, other = a[..., 0].argsort(), b[..., 0].argsort()
        np.put_along_axis(partner, order, other, 1)
        points = np.take_along_axis(a[..., 0], order, 1)
        gap = points - np.take_along_axis(b[..., 0], other, 1)
        steps = np.diff(points) * (gap[:, 1:] + gap[:, :-1])
        np.put_along_axis(potential, order[:, 1:], steps.cumsum(1), 1)
    else:
        run_in_chunks(lambda i, j: solve(a[i:j], b[i:j], partner[i:j], potential[i:j]), len(a))
    potential -= potential.mean(1, keepdims=True)
    return torch.from_numpy(partner), torch.from_numpy(potential).to(x.dtype)
