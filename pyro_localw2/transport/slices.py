"""The problems that the published loss is a sum of."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .neighbourhoods import Neighbourhoods


def measurement_patterns(mask: np.ndarray) -> np.ndarray:
    """Number the sets of measured channels in each slice of an ``(S, N, D)`` mask from 0.

    A subject with nothing measured gets -1.
    """
    measured = np.asarray(mask.any(2))
    patterns = measured.astype(np.int64) - 1
    for s in np.flatnonzero((measured != mask.all(2)).any(1)):
        rows = np.packbits(mask[s, measured[s]], axis=1)
        keys = np.ascontiguousarray(rows).view(f"V{rows.shape[1]}").reshape(-1)
        patterns[s, measured[s]] = np.unique(keys, return_inverse=True)[1]
    return patterns


@dataclass(frozen=True)
class Problems:
    """Clouds of unequal sizes.

    Attributes:
        points: each cloud's points in turn, as indices into slices by subjects, flattened.
        sizes: the number of points in each cloud.
        centres: the number of subjects that each cloud is the neighbourhood of.
    """

    points: np.ndarray
    sizes: np.ndarray
    centres: np.ndarray


def list_problems(
    neighbourhoods: Neighbourhoods, patterns: np.ndarray, most_points: int = 2**22
) -> Iterator[Problems]:
    """Every problem of every slice, in batches of little more than ``most_points`` points."""
    members, starts, index = neighbourhoods.members, neighbourhoods.starts, neighbourhoods.index
    batch, count = [], 0
    for s, pattern_of in enumerate(patterns):
        for pattern in range(pattern_of.max() + 1):
            centres = np.bincount(index[pattern_of == pattern], minlength=len(starts) - 1)
            kept = (pattern_of[members] == pattern) & np.repeat(centres > 0, np.diff(starts))
            sizes = np.add.reduceat(kept, starts[:-1], dtype=np.int64)
            batch.append((s * len(index) + members[kept], sizes[sizes > 0], centres[sizes > 0]))
            count += len(batch[-1][0])
        if batch and (count >= most_points or s == len(patterns) - 1):
            yield Problems(*map(np.concatenate, zip(*batch, strict=True)))
            batch, count = [], 0
