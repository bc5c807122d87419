"""Optimal transport between clouds of subjects. Nothing here knows of Pyro."""

from .errors import count_modes, published_error, scaled_error
from .published import local_w2
from .sinkhorn import Sinkhorn
from .views import Paths, Projections, SortedIncrements, TimeSlices

__all__ = [
    "Paths",
    "Projections",
    "Sinkhorn",
    "SortedIncrements",
    "TimeSlices",
    "count_modes",
    "local_w2",
    "published_error",
    "scaled_error",
]
