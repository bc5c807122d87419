"""Random neighbourhoods of bounded size, which keep the cost of a step linear in the subjects.

They follow torch's seed.
"""

import numpy as np
import torch
from torch import Tensor

_CENTRES = 64
_SIZES = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128])


def nearest_blocks(context: np.ndarray | Tensor | None, subjects: int, size: int) -> np.ndarray:
    """Split the subjects into ``(blocks, n)`` indices, ``n <= size``, each close in ``context``.

    The splits are those of a random projection tree. The few subjects that do not fill a block,
    chosen at random, sit the step out. A ``context`` that is a tensor is split on its device.
    """
    if subjects <= size:
        return np.arange(subjects)[None]
    count, order = -(-subjects // size), _shuffled(subjects)
    if context is None:
        return order[: subjects - subjects % count].reshape(count, -1)
    depth = (count - 1).bit_length()
    order = order[: subjects >> depth << depth]
    directions = torch.randn(2**depth - 1, context.shape[1], dtype=torch.float32, device="cpu")
    if isinstance(context, Tensor):
        order = _halve_in_torch(context, order, directions)
    else:
        from .kernels.splitting import halve

        memory = np.empty(len(order)), np.empty(len(order)), np.empty_like(order)
        halve(np.ascontiguousarray(context), order, directions.numpy().astype(float), *memory)
    return order.reshape(2**depth, -1)


def _halve_in_torch(context: Tensor, order: np.ndarray, directions: Tensor) -> np.ndarray:
    nodes, directions = torch.from_numpy(order).to(context.device)[None], directions.to(context)
    while len(nodes) <= len(directions):
        level = directions[len(nodes) - 1 : 2 * len(nodes) - 1, None]
        ranks = (context[nodes] * level).sum(2).argsort(stable=True)
        nodes = nodes.gather(1, ranks).view(2 * len(nodes), -1)
    return nodes.cpu().numpy()


def radius_blocks(context: np.ndarray, radius: float, size: int) -> list[np.ndarray]:
    """The subjects within ``radius`` of random centres, as ``(blocks, n)`` indices for each ``n``.

    Each neighbourhood is thinned at random to one of a few sizes, so that they solve in batches.
    """
    by_size: dict[int, list[np.ndarray]] = {}
    for centre in _shuffled(len(context))[:_CENTRES]:
        inside = np.flatnonzero(np.square(context - context[centre]).sum(1) <= radius**2)
        n = int(_SIZES[_SIZES.searchsorted(min(len(inside), size), side="right") - 1])
        by_size.setdefault(n, []).append(inside[_shuffled(len(inside))[:n]])
    return [np.stack(blocks) for blocks in by_size.values()]


def _shuffled(count: int) -> np.ndarray:
    return torch.randperm(count, device="cpu").numpy()
