"""A covariate that changes over time."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .arrays import (
    ArrayLike,
    Index,
    Target,
    as_rows,
    as_times,
    as_values,
    check_times,
    first,
    move_times,
    unchecked,
)


def check_hold(hold: str) -> None:
    if hold not in ("previous", "next"):
        raise ValueError(
            f"hold={hold!r} must be 'previous' or 'next': the record whose value holds between two."
        )


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Stepwise:
    """A piecewise-constant covariate, which a solver accepts as one of its ``args``.

    Each value holds from its own time until the next; the first also holds before its time. With
    ``hold="next"``, as in NONMEM, each holds up to and at its own time, and the last also after.
    ``times`` and ``values`` broadcast to ``(K,)``, shared by all subjects, or to ``(N, K)``, and
    are stored in that shape. Pad a short row by repeating its last time and value.

    >>> weight = Stepwise(times=[0, 10], values=[[70.0, 72.0], [55.0, 54.0]])
    >>> weight.at([5, 10, 15]).tolist()
    [[70.0, 72.0, 72.0], [55.0, 54.0, 54.0]]
    """

    times: Tensor
    values: Tensor
    hold: str = "previous"

    def __init__(self, times: ArrayLike, values: ArrayLike, *, hold: str = "previous") -> None:
        check_hold(hold)
        knots, levels = as_times(times, "times"), as_values(values, "values", -1)
        if (
            not {knots.dim(), levels.dim()} <= {1, 2}
            or not knots.shape[-1] == levels.shape[-1] > 0
            or (knots.dim() == levels.dim() and knots.shape != levels.shape)
        ):
            raise ValueError(
                "Stepwise needs times and values of shape (steps,) or (subjects, steps), with one "
                f"value for each time, but got {tuple(knots.shape)} and {tuple(levels.shape)}."
            )
        check_times(knots, "Stepwise times")
        if at := first(~levels.isfinite()):
            whose = f" of subject {at[0]}" if len(at) == 2 else ""
            raise ValueError(
                f"Stepwise values{whose} hold {levels[at].item()} at position {at[-1]}. They must "
                "be finite: fill a gap by repeating the value before it."
            )
        knots, levels = torch.broadcast_tensors(knots.to(levels.device), levels)
        self.__dict__.update(times=knots, values=levels, hold=hold)

    @property
    def subjects(self) -> int | None:
        """``N``, or None for a covariate shared by all."""
        return len(self.times) if self.times.dim() == 2 else None

    def at(self, times: ArrayLike) -> Tensor:
        """The values at ``(T,)`` or ``(N, T)`` times: ``(N, T)``, or ``(T,)`` if all is shared."""
        query = torch.atleast_1d(as_times(times, "times")).to(self.times.device)
        if query.dim() > 2 or (query.dim() == 2 and self.subjects not in (None, len(query))):
            raise ValueError(
                f"times must have shape (times,) or ({self.subjects or 'subjects'}, times), but "
                f"got {tuple(query.shape)}. Index the covariate and the times by the same subjects."
            )
        # In the coarser dtype, a step at 0.1 and a query at 0.1 are the same time.
        dtype = min(query.dtype, self.times.dtype, key=lambda dtype: dtype.itemsize)
        knots, query = move_times(self.times, dtype), move_times(query, dtype)
        rows = np.broadcast_shapes(knots.shape[:-1], query.shape[:-1])
        knots, query = (x.double().expand(*rows, -1).contiguous() for x in (knots, query))
        earlier = self.hold == "previous"
        step = torch.searchsorted(knots, query, right=earlier) - int(earlier)
        step = step.clamp(0, knots.shape[-1] - 1)
        return self.values.expand(*rows, -1).gather(-1, step)

    def __getitem__(self, index: Index) -> "Stepwise":
        if self.subjects is None:
            return self
        rows = as_rows(index)
        return unchecked(Stepwise, times=self.times[rows], values=self.values[rows], hold=self.hold)

    # Without this, Python would iterate over a shared covariate forever through __getitem__.
    __iter__ = None

    def to(self, target: Target) -> "Stepwise":
        """The covariate on another device or in another dtype."""
        times = move_times(self.times, target)
        return unchecked(Stepwise, times=times, values=self.values.to(target), hold=self.hold)

    def __repr__(self) -> str:
        who = "shared" if self.subjects is None else f"{self.subjects} subjects"
        return f"Stepwise({who}, {self.times.shape[-1]} steps)"
