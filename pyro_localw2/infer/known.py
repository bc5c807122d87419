"""What a fit is told beside its data: rows that are fixed, priors, and an earlier study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ..model.columns import labels
from ..population.learned import Statistic
from .estimates import Estimate
from .notices import listed

Row = str | Statistic
"""A key of `Fit.estimates`, or the name of a shared value."""


@dataclass(frozen=True)
class Known:
    """Plain data, which is saved with the fit and holds in every refit."""

    fixed: list[tuple[str, str, float]] = field(default_factory=list)
    priors: bool = False
    weight: float = 0.0
    """The loss's ``prior_weight``."""
    earlier: list[Estimate] = field(default_factory=list)
    subjects: float = 0.0
    """Behind the ``earlier`` estimates."""
    stated: bool = False
    """Nothing was fitted: the model and its values were given."""

    @property
    def needs_likelihood(self) -> bool:
        return bool(self.fixed or self.priors or self.earlier)

    @staticmethod
    def restore(saved: dict[str, Any]) -> "Known":
        known = Known(**saved)
        return replace(known, earlier=[Estimate(*row) for row in known.earlier])


def fixed_rows(fixed: Mapping[Row, Any] | None) -> list[tuple[str, str, float]]:
    """A shared value with several components has a row for each."""
    if not isinstance(fixed, Mapping | None):
        raise TypeError("fixed must map rows to values, as in {('v', 'median'): 25, 'noise': 0.1}.")
    rows = []
    for row, given in (fixed or {}).items():
        site, kind = key_of(row)
        values = torch.as_tensor(given, dtype=torch.float64).numpy(force=True)
        if not np.isfinite(values).all():
            raise ValueError(f"fixed gives {row!r} the value {given!r}, which must be finite.")
        each = zip(labels(site, values.shape), values.ravel().tolist(), strict=True)
        rows += [(label, kind, value) for label, value in each]
    return rows


def key_of(row: Row) -> Statistic:
    if isinstance(row, str):
        return row, "value"
    if not isinstance(row, tuple | list) or len(row) != 2:
        raise TypeError(f"{row!r} is no row. Give a shared value's name, or as in ('cl', 'sd').")
    return row[0], row[1]


def row_of(key: Statistic) -> Row:
    return key[0] if key[1] == "value" else key


def check_rows(wanted: Sequence[Statistic], known: Sequence[Statistic], argument: str) -> None:
    if unknown := [row_of(key) for key in wanted if key not in known]:
        rows = listed((repr(row_of(key)) for key in known), 60)
        raise ValueError(f"{argument} names {unknown}, but the rows are {rows}.")
