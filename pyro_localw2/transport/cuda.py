"""`assign` and `local_w2` for CUDA tensors.

The kernel has been run only under numba's simulator, and its speed is unmeasured.
"""

import numpy as np
import torch
from torch import Tensor

from .._devices import device_memory, launch
from .neighbourhoods import Neighbourhoods
from .slices import list_problems


def assign_on_device(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """`assign` for finite ``(P, n, D)`` tensors."""
    problems, n, _ = x.shape
    with device_memory(f"matching {problems} clouds of {n} points"):
        x, y = x.double(), y.double()
        if x.shape[2] == 1:
            partner, potential = _match_on_line(x[..., 0], y[..., 0])
        else:
            flat = _match(x.flatten(0, 1), y.flatten(0, 1), np.full(problems, n))
            partner, potential = (result.reshape(problems, n) for result in flat)
        return partner, potential - potential.mean(1, keepdim=True)


def solve_slices_on_device(
    x: Tensor, y: Tensor, neighbourhoods: Neighbourhoods, patterns: np.ndarray
) -> tuple[Tensor, Tensor, Tensor]:
    """For ``(S, N, D)`` clouds, each slice's sum of W2² over centres, and its two gradients."""
    remedy = "Use a smaller radius or fewer subjects at a time"
    with device_memory(f"matching the neighbourhoods of {x.shape[1]} subjects", remedy):
        a, b = x.detach().flatten(0, 1), y.detach().flatten(0, 1)
        total, da, db = a.new_zeros(len(a)), torch.zeros_like(a), torch.zeros_like(b)
        for problems in list_problems(neighbourhoods, patterns):
            points, sizes, centres = (
                torch.from_numpy(array).to(x.device)
                for array in (problems.points, problems.sizes, problems.centres)
            )
            cloud = torch.repeat_interleave(sizes)
            if x.shape[2] == 1:
                points, partners = (points[_order(v[points, 0], cloud)] for v in (a, b))
            else:
                partner = _match(a[points], b[points], problems.sizes)[0]
                partners = points[partner + (sizes.cumsum(0) - sizes)[cloud]]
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


def _match(x: Tensor, y: Tensor, sizes: np.ndarray) -> tuple[Tensor, Tensor]:
    """Match consecutive clouds of the given sizes. Partners count from each cloud's start."""
    counts = torch.from_numpy(sizes).to(x.device)
    cloud = torch.repeat_interleave(counts)
    largest = torch.maximum(x.abs(), y.abs()).amax(1)
    largest = x.new_zeros(len(sizes)).scatter_reduce_(0, cloud, largest, "amax")
    # A power of two keeps every cost finite and rounds nothing.
    unit = torch.exp2(largest.log2().ceil().clamp(-1000, 1000))[cloud]
    starts = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    partner, potential = counts.new_zeros(len(x)), x.new_empty(len(x))
    x, y = (x / unit[:, None]).contiguous(), (y / unit[:, None]).contiguous()
    _launch([x, y, starts, partner, potential], int(sizes.max()))
    return partner, potential * unit * unit


def _launch(tensors: list[Tensor], widest: int) -> None:
    from numba import cuda

    if not cuda.is_available():
        raise RuntimeError(
            "The tensors are on a GPU, but numba cannot use it. Install the numba-cuda package "
            'for your CUDA version, or move the tensors to the CPU with .to("cpu").'
        )
    from .kernels.cuda import INTEGER_ROWS, MOST_THREADS, REAL_ROWS, solve

    x, _, starts, *_ = tensors
    tensors = [*tensors, x.new_empty(REAL_ROWS, len(x)), starts.new_empty(INTEGER_ROWS, len(x))]
    # About four columns a thread, since the threads' shared minimum is the dearer part of a step.
    blocks, threads = len(starts) - 1, min(MOST_THREADS, 1 << (widest // 4).bit_length())
    launch(solve, blocks, threads, tensors)
