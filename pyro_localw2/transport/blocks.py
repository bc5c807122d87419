"""Random neighbourhoods of bounded size, which keep the cost of a step linear in the subjects."""

import numpy as np

_CENTRES = 64
_SIZES = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128])


def nearest_blocks(
    context: np.ndarray | None, subjects: int, size: int, random: np.random.Generator
) -> np.ndarray:
    """Split the subjects into ``(blocks, n)`` indices, ``n <= size``, each close in ``context``.

    The splits are those of a random projection tree. The few subjects that do not fill a block,
    chosen at random, sit the step out.
    """
    count, order = -(-subjects // size), random.permutation(subjects)
    if context is None:
        return order[: subjects - subjects % count].reshape(count, -1)
    depth = (count - 1).bit_length()
    blocks = order[: subjects >> depth << depth].reshape(1, -1)
    for _ in range(depth):
        direction = random.standard_normal((len(blocks), context.shape[1], 1))
        ranked = (context[blocks] @ direction)[..., 0].argsort(kind="stable")
        blocks = blocks[np.arange(len(blocks))[:, None], ranked].reshape(2 * len(blocks), -1)
    return blocks


def radius_blocks(
    context: np.ndarray, radius: float, size: int, random: np.random.Generator
) -> list[np.ndarray]:
    """The subjects within ``radius`` of random centres, as ``(blocks, n)`` indices for each ``n``.

    Each neighbourhood is thinned at random to one of a few sizes, so that they solve in batches.
    """
    by_size: dict[int, list[np.ndarray]] = {}
    for centre in random.permutation(len(context))[:_CENTRES]:
        inside = np.flatnonzero(np.square(context - context[centre]).sum(1) <= radius**2)
        n = int(_SIZES[_SIZES.searchsorted(min(len(inside), size), side="right") - 1])
        by_size.setdefault(n, []).append(random.permutation(inside)[:n])
    return [np.stack(blocks) for blocks in by_size.values()]
