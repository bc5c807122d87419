"""Random neighbourhoods of bounded size, which keep the cost of a step linear in the subjects."""

import torch
from torch import Tensor

_CENTRES = 64
_SIZES = torch.tensor([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128])


def nearest_blocks(context: Tensor | None, subjects: int, size: int) -> Tensor:
    """Split the subjects into ``(blocks, n)`` indices, ``n <= size``, each close in ``context``.

    The splits are those of a random projection tree. The few subjects that do not fill a block,
    chosen at random, sit the step out.
    """
    if context is None:
        count = -(-subjects // size)
        return torch.randperm(subjects)[: subjects - subjects % count].view(count, -1)
    depth = (-(-subjects // size) - 1).bit_length()
    blocks = torch.randperm(subjects)[: subjects >> depth << depth].view(1, -1)
    for _ in range(depth):
        direction = torch.randn(len(blocks), context.shape[1], 1, dtype=context.dtype)
        order = (context[blocks] @ direction).squeeze(-1).argsort(stable=True)
        blocks = blocks.gather(1, order).view(2 * len(blocks), -1)
    return blocks


def radius_blocks(context: Tensor, radius: float, size: int) -> list[Tensor]:
    """The subjects within ``radius`` of random centres, as ``(blocks, n)`` indices for each ``n``.

    Each neighbourhood is thinned at random to one of a few sizes, so that they solve in batches.
    """
    centres = context[torch.randperm(len(context))[:_CENTRES]]
    inside = torch.cdist(centres, context, compute_mode="donot_use_mm_for_euclid_dist") <= radius
    members = (inside + torch.rand(inside.shape)).topk(min(size, len(context))).indices
    sizes = _SIZES[torch.searchsorted(_SIZES, inside.sum(1).clamp(max=size), right=True) - 1]
    return [members[sizes == n, :n] for n in sizes.unique().tolist()]
