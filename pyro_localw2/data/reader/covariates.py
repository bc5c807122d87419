"""Covariates: one value for each subject, or a step function of time."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..stepwise import Stepwise
from .packing import as_tensor, pad
from .table import Table


def read_covariate(
    table: Table, column: int, subject: np.ndarray, ids: np.ndarray, dtype: torch.dtype | None
) -> tuple[Tensor, list[Any] | None]:
    """``(N,)`` numbers, or codes with their labels. A subject may state it on any of its rows."""
    parsed, other = table.parse(column)
    # A few words among numbers are typing errors, not categories.
    if table.names[column] in table.categorical or other.sum() > np.isfinite(parsed).sum():
        codes, levels = table.labels(column)
        values = np.where(codes < 0, np.nan, codes)
    else:
        values, levels = table.numbers(column), None
    first = _first_values(table, column, values, subject, ids)
    changed = ~np.isnan(values) & (values != first[subject])
    whose = subject[changed.argmax()]
    earlier = float(first[whose]) if levels is None else levels[int(first[whose])]
    table.refuse(
        column,
        changed,
        f"subject {ids[whose]} has {earlier!r} on an earlier row. Correct one, or if it changes "
        f"over time pass varying=[{table.names[column]!r}].",
    )
    return as_tensor(first, dtype if levels is None else torch.int64, 0), levels


def read_varying(table: Table, column: int, subject: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """A number for each row, NaN where the row gives none."""
    reason = "a covariate that changes over time must be a number. Code its categories as 0, 1, ..."
    table.refuse(column, table.parse(column)[1], reason)
    values = table.numbers(column)
    _first_values(table, column, values, subject, ids)
    return values


def to_stepwise(
    records: pd.DataFrame,
    values: np.ndarray,
    time_dtype: torch.dtype,
    dtype: torch.dtype | None,
    hold: str,
) -> Stepwise:
    """Only the changes are kept, since each one makes a solver stop."""
    steps = records[["subject", "time"]].assign(value=values).dropna()
    steps = steps.drop_duplicates(
        ["subject", "time"], keep="last" if hold == "previous" else "first"
    )
    steps = steps[steps.groupby("subject")["value"].diff(1 if hold == "previous" else -1) != 0]
    subject, count = steps["subject"].to_numpy(), records["subject"].max() + 1
    times, levels = (pad(subject, steps[name].to_numpy(), count) for name in ("time", "value"))
    return Stepwise(torch.tensor(times, dtype=time_dtype), as_tensor(levels, dtype, 1), hold=hold)


def _first_values(
    table: Table, column: int, values: np.ndarray, subject: np.ndarray, ids: np.ndarray
) -> np.ndarray:
    first = pd.Series(values).groupby(subject).first().to_numpy()
    lacking = np.isnan(first)[subject]
    table.refuse(
        column,
        lacking,
        f"subject {ids[subject[lacking.argmax()]]} has no value on any row. Fill it in, or leave "
        "out the subject or the covariate.",
    )
    return first
