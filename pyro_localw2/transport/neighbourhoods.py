"""Who lies within a radius of whom."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from .._kernels import as_array


@dataclass(frozen=True)
class Neighbourhoods:
    """The distinct neighbourhoods of ``N`` subjects. Index it by a subject to get its members.

    Attributes:
        members: the sorted members of each distinct neighbourhood, one after another.
        starts: ``(G + 1,)``; neighbourhood ``g`` is ``members[starts[g]:starts[g + 1]]``.
        index: ``(N,)``, the neighbourhood that each subject is the centre of.
        centres: ``(G, S)``, the context of one centre of each.
    """

    members: np.ndarray
    starts: np.ndarray
    index: np.ndarray
    centres: np.ndarray

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, subject: int) -> np.ndarray:
        g = self.index[subject]
        return self.members[self.starts[g] : self.starts[g + 1]]

    @property
    def sizes(self) -> np.ndarray:
        """``(N,)``, the size of each subject's neighbourhood."""
        return np.diff(self.starts)[self.index]


def find_neighbourhoods(
    context: torch.Tensor | None, radius: float, subjects: int | None = None
) -> Neighbourhoods:
    """For each subject, all subjects whose context is within ``radius``, the boundary included.

    ``context`` is ``(N, S)`` or ``(N,)``. If it is ``None``, all ``subjects`` are neighbours.
    Time and memory grow with the number of neighbours, not with the number of pairs.

    >>> [members.tolist() for members in find_neighbourhoods(torch.tensor([0.0, 1.0, 2.0]), 1.0)]
    [[0, 1], [0, 1, 2], [1, 2]]
    """
    points = _points(context, subjects)
    radius = _checked_radius(radius)
    n = len(points)
    if radius >= math.hypot(*np.ptp(points, axis=0)):
        return Neighbourhoods(np.arange(n), np.array([0, n]), np.zeros(n, np.int64), points[:1])
    places, place_of = np.unique(points, axis=0, return_inverse=True)
    members, starts = _within(places, points, radius)
    seen: dict[bytes, int] = {}
    firsts = [
        seen.setdefault(members[starts[p] : starts[p + 1]].tobytes(), p) for p in range(len(places))
    ]
    kept, index = np.unique(firsts, return_inverse=True)
    sizes = np.diff(starts)
    return Neighbourhoods(
        members[np.repeat(firsts == np.arange(len(places)), sizes)],
        np.concatenate([[0], np.cumsum(sizes[kept])]),
        index[place_of.reshape(-1)],
        places[kept],
    )


def check_radius(context: torch.Tensor | None, radius: float) -> None:
    """Raise a ``ValueError`` that suggests a radius if this one leaves most subjects alone."""
    from scipy.spatial import KDTree

    radius = _checked_radius(radius)
    if context is None:
        return
    points = _points(context, None)
    if len(points) == 1:
        raise ValueError("There is one subject, so spread cannot be learned. Add more subjects.")
    places, place_of, counts = np.unique(points, axis=0, return_inverse=True, return_counts=True)
    if len(places) == 1:
        return
    nearest = np.where(counts > 1, 0.0, KDTree(places).query(places, k=2)[0][:, 1])
    alone = int((nearest[place_of.reshape(-1)] > radius).sum())
    if 2 * alone > len(points):
        raise ValueError(
            f"radius={radius:g} leaves {alone} of {len(points)} subjects alone in their "
            f"neighbourhood, so spread cannot be learned. Use radius >= {_ample_radius(points):g}, "
            "or leave it out to have it chosen."
        )


def _ample_radius(points: np.ndarray, size: int = 16) -> float:
    """A round radius that gives most subjects ``size`` neighbours, or half of all if fewer."""
    from scipy.spatial import KDTree

    rank = max(2, min(size, len(points) // 2))
    radius = np.quantile(KDTree(points).query(points, k=[rank])[0], 0.5, method="higher")
    step = 10.0 ** (math.floor(math.log10(radius)) - 1)
    return (math.floor(radius / step) + 1) * step


def _within(places: np.ndarray, points: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """The sorted points near each place, and where each place's list starts."""
    from scipy.spatial import KDTree

    # The tree compares squares, which can round a point on the boundary to the wrong side.
    reach = radius * (1 + 1e-12)
    pairs = KDTree(places).sparse_distance_matrix(KDTree(points), reach, output_type="ndarray")
    codes = np.sort((pairs["i"].astype(np.int64) * len(points) + pairs["j"])[pairs["v"] <= radius])
    return codes % len(points), np.searchsorted(codes, np.arange(len(places) + 1) * len(points))


def _checked_radius(radius: float) -> float:
    if radius is None or not radius >= 0:
        raise ValueError(f"radius={radius} is not a distance. Use a number from 0 to math.inf.")
    return float(radius)


def _points(context: torch.Tensor | None, subjects: int | None) -> np.ndarray:
    if context is None:
        if subjects is None:
            raise ValueError("Without a context the number of subjects is unknown. Pass subjects=.")
        return np.zeros((subjects, 1))
    points = as_array(context if torch.is_tensor(context) else torch.from_numpy(np.array(context)))
    if points.ndim > 2 or len(points) == 0 or subjects not in (None, len(points)):
        n = "subjects" if subjects is None else subjects
        raise ValueError(
            f"context has shape {points.shape}. Give it one row for each subject: "
            f"({n},) or ({n}, features)."
        )
    points = points.reshape(len(points), -1) if points.size else np.zeros((len(points), 1))
    if (bad := ~np.isfinite(points).all(1)).any():
        raise ValueError(
            f"context is not finite for subject {bad.argmax()}, so its neighbours are unknown. "
            "Fill in its context, or leave the subject out."
        )
    return points
