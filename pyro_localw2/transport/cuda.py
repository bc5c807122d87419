"""`assign` and `local_w2` for CUDA tensors."""

import numpy as np
import torch
from torch import Tensor

from .._devices import device_memory, has_kernels, launch
from .neighbourhoods import Neighbourhoods
from .slices import list_problems

_MOST_POINTS, _MOST_VALUES = 512, 16_384
"""In one cloud. A larger one outgrows a warp's registers, and its search has no parallel part."""


def covers(points: int, channels: int) -> bool:
    """Whether clouds of this size are matched on the device."""
    small = points <= _MOST_POINTS and points * channels <= _MOST_VALUES
    return channels == 1 or (small and has_kernels())


def assign_on_device(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """`assign` for finite ``(P, n, D)`` tensors."""
    problems, n, _ = x.shape
    with device_memory(f"matching {problems} clouds of {n} points"):
        if x.shape[2] == 1:
            partner, potential = _match_on_line(x[..., 0].double(), y[..., 0].double())
        else:
            starts = n * torch.arange(problems + 1, device=x.device)
            x, y = (v.flatten(0, 1).to(torch.float64, copy=True) for v in (x, y))
            potential = x.new_empty(problems, n)
            partner = _match(x, y, starts, n, potential.view(-1)).view(problems, n) % n
        return partner, potential - potential.mean(1, keepdim=True)


def solve_slices_on_device(
    x: Tensor, y: Tensor, neighbourhoods: Neighbourhoods, patterns: np.ndarray
) -> tuple[Tensor, Tensor, Tensor]:
    """For ``(S, N, D)`` clouds, each slice's sum of W2² over centres, and its two gradients."""
    remedy = "Use a smaller radius or fewer subjects at a time"
    with device_memory(f"matching the neighbourhoods of {x.shape[1]} subjects", remedy):
        a, b = x.detach().flatten(0, 1), y.detach().flatten(0, 1)
        total, da, db = a.new_zeros(len(a)), torch.zeros_like(a), torch.zeros_like(b)
        for points, sizes, centres in list_problems(neighbourhoods, patterns, x.device):
            cloud = torch.repeat_interleave(sizes, output_size=len(points))
            if x.shape[2] == 1:
                points, partners = (points[_order(v[points, 0], cloud)] for v in (a, b))
            else:
                starts = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
                widest = int(neighbourhoods.sizes.max())
                partners = points[_match(a[points], b[points], starts, widest, a.new_empty(0))]
            gap = a[points] - b[partners]
            weighted = (centres.to(a) / sizes)[cloud, None] * gap
            total.index_add_(0, points, (weighted * gap).sum(1))
            da.index_add_(0, points, weighted, alpha=2)
            db.index_add_(0, partners, weighted, alpha=-2)
        return total.reshape(x.shape[:2]).sum(1), da.reshape(x.shape), db.reshape(y.shape)


def _order(values: Tensor, cloud: Tensor) -> Tensor:
    """The order that sorts the values within each cloud."""
    by_value = values.argsort(stable=True)
    return by_value[cloud[by_value].argsort(stable=True)]


def _match_on_line(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    (x, rows), (y, columns) = x.sort(stable=True), y.sort(stable=True)
    steps = x.diff() * ((x - y)[:, 1:] + (x - y)[:, :-1])
    partner = torch.empty_like(rows).scatter_(1, rows, columns)
    return partner, torch.zeros_like(x).scatter_(1, rows[:, 1:], steps.cumsum(1))


def _match(x: Tensor, y: Tensor, starts: Tensor, widest: int, potential: Tensor) -> Tensor:
    """The row of ``y`` for each row of ``x``, within consecutive clouds. Both are overwritten."""
    from .kernels.cuda import WARP, build

    partner = starts.new_empty(len(x))
    kernel = build(1 << ((widest - 1) // WARP).bit_length(), x.shape[1])
    tensors = [x.contiguous(), y.contiguous(), starts, partner, potential]
    launch(kernel, len(starts) - 1, WARP, tensors)
    return partner
