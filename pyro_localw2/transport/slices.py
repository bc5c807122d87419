"""The problems that the published loss is a sum of."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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


class Problems(NamedTuple):
    """Clouds of unequal sizes.

    Attributes:
        points: each cloud's points in turn, as indices into slices by subjects, flattened.
        sizes: the number of points in each cloud.
        centres: the number of subjects that each cloud is the neighbourhood of.
    """

    points: Tensor
    sizes: Tensor
    centres: Tensor


def list_problems(
    neighbourhoods: Neighbourhoods,
    patterns: np.ndarray,
    device: torch.device | str = "cpu",
    most_points: int = 2**23,
) -> Iterator[Problems]:
    """Every problem of every slice, in batches of one slice or at most ``most_points`` points."""
    members, starts, index = (
        torch.from_numpy(array).to(device)
        for array in (neighbourhoods.members, neighbourhoods.starts, neighbourhoods.index)
    )
    group = torch.repeat_interleave(starts.diff(), output_size=len(members))
    count = max(1, most_points // len(members))
    for first in range(0, len(patterns), count):
        some = patterns[first : first + count]
        for pattern in range(some.max() + 1):
            alike = torch.from_numpy(some == pattern).to(device)
            zeros = index.new_zeros(len(some), len(starts) - 1)
            centres = zeros.index_add(1, index, alike.long())
            kept = alike[:, members] & (centres > 0)[:, group]
            sizes = zeros.index_add(1, group, kept.long()).flatten()
            slices, places = kept.nonzero(as_tuple=True)
            posed = sizes.nonzero()[:, 0]
            points = (first + slices) * len(index) + members[places]
            yield Problems(points, sizes[posed], centres.flatten()[posed])
