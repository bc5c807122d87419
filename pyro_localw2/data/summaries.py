"""What a paper prints of its subjects, in place of their trajectories."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from .arrays import ArrayLike, as_floats
from .trajectories import Trajectories

_SIMULATED = (1024, 2048)
"""The fewest and most subjects that stand in for an arm."""


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Summaries:
    """Percentiles, or means and SDs, of one arm of a study. `fit` takes one, or a list of arms.

    Each table is ``(T, D)``, or ``(T,)`` for one channel, with NaN where nothing was published.

    Args:
        design: The arm's subjects, on one grid of times and with no values. Their number says how
            much the summaries weigh, as in ``Trajectories(times, doses=..., subjects=24)``.
        quantiles: A table for each level, such as 0.05 for the 5th percentile.
        mean: The arithmetic means.
        sd: The SDs between subjects. Multiply a standard error by the root of their number.

    >>> Summaries(Trajectories([1, 2], subjects=24), mean=[8.1, 5.0], sd=[1.9, 1.4])
    Summaries(24 subjects, 2 times, mean, sd)
    """

    design: Trajectories
    quantiles: dict[float, Tensor]
    mean: Tensor | None
    sd: Tensor | None

    def __init__(
        self,
        design: Trajectories,
        quantiles: Mapping[float, ArrayLike] | None = None,
        mean: ArrayLike | None = None,
        sd: ArrayLike | None = None,
    ) -> None:
        if not isinstance(design, Trajectories):
            raise TypeError(
                f"design is a {type(design).__name__}. Pass Trajectories(times, subjects=N)."
            )
        first = design.times.reshape(-1, design.times.shape[-1])[0]
        if len(design) < 2 or (design.times != first).any():
            raise ValueError(
                f"The design has {len(design)} subject(s), and needs two or more on one grid of "
                "times. Give it subjects=, the size of the arm, and make an arm of each grid."
            )
        if odd := [x for x in quantiles or {} if isinstance(x, str) or not 0 < x < 1]:
            raise ValueError(
                f"The level {odd[0]!r} must lie between 0 and 1, as 0.05 does for the 5th "
                "percentile."
            )
        levels = sorted((quantiles or {}).items())
        self.__dict__.update(
            design=design,
            quantiles={float(p): _table(x, f"quantiles[{p}]", design) for p, x in levels},
            mean=None if mean is None else _table(mean, "mean", design),
            sd=None if sd is None else _table(sd, "sd", design),
        )
        if len({x.shape for x in self._tables}) != 1 or self.published.isnan().all():
            raise ValueError(
                "Give quantiles=, mean= or sd=, with some numbers and all of one shape."
            )
        if self.sd is not None and (self.sd < 0).any():
            raise ValueError(
                f"sd holds {float(self.sd[self.sd < 0][0]):g}, and cannot be negative."
            )
        for (low, below), (high, above) in pairwise(self.quantiles.items()):
            if (below > above).any():
                time = float(design.times.flatten()[(below > above).nonzero()[0, 0]])
                raise ValueError(
                    f"At time {time:g} the quantile {low:g} is above the quantile {high:g}. Check "
                    "the order of the tables."
                )

    @cached_property
    def published(self) -> Tensor:
        """``(S, T, D)``: the quantiles in order, then the mean and the SD if they are given."""
        return torch.stack(self._tables)

    @cached_property
    def stand_ins(self) -> Trajectories:
        """Copies of the arm for the model to simulate, whose values mean nothing."""
        count, (fewest, most) = len(self), _SIMULATED
        rows = torch.arange(count).repeat(-(-fewest // count))
        if count > most:
            rows = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most]
        values = torch.ones(len(rows), *self.published.shape[1:], device=self.design.times.device)
        return self.design[rows].replace(values=values, ids=None)

    @property
    def _tables(self) -> list[Tensor]:
        return [x for x in (*self.quantiles.values(), self.mean, self.sd) if x is not None]

    def __len__(self) -> int:
        return len(self.design)

    def __repr__(self) -> str:
        parts = [f"{len(self)} subjects", f"{self.design.times.shape[-1]} times"]
        parts += [f"quantiles={tuple(self.quantiles)}"] if self.quantiles else []
        parts += [name for name in ("mean", "sd") if getattr(self, name) is not None]
        return f"Summaries({', '.join(parts)})"


def _table(given: ArrayLike, name: str, design: Trajectories) -> Tensor:
    table = as_floats(given, name).detach().double()
    table, times = table[:, None] if table.dim() == 1 else table, design.times.shape[-1]
    channels = len(design.channels) or (table.shape[-1] if table.dim() == 2 else 1)
    if table.shape != (times, channels) or table.isinf().any():
        raise ValueError(
            f"{name} has shape {tuple(table.shape)}, and must be ({times}, {channels}) finite "
            "numbers: a row for each time of the design, and a column for each channel. Write NaN "
            "where nothing was published."
        )
    return table
