"""Each subject's rows in time order, on one clock, with ties as the file has them.

The records are a frame with a line for each row of the table, indexed by its position there.
"""

import numpy as np
import pandas as pd

from .events import NO_DOSE
from .table import Table


def order_records(
    table: Table, time: int, records: pd.DataFrame, ids: np.ndarray, occasion: int | None
) -> pd.DataFrame:
    """Sort by subject and time, after laying the occasions end to end."""
    if occasion is None:
        records = records.assign(occasion=_occasions_from_resets(table, time, records))
    else:
        records = records.assign(occasion=_read_occasions(table, occasion)[records["row"]])
    _check_restarts(table, time, records, ids)
    if records["occasion"].any():
        records = _join_occasions(records)
    # The sort is stable, and the resets that were added stand first.
    return records.iloc[np.lexsort((records["time"], records["subject"]))]


def break_ties(records: pd.DataFrame, step: float) -> pd.DataFrame:
    """Flag the events that follow an observation at their own time.

    One flag cannot serve a trough and a peak around the same dose, so the peak moves on by a step.
    """
    observed = records["observed"].astype(int)
    tie = (records[["subject", "time"]].diff() != 0).any(axis=1).cumsum()
    events = records["event"].astype(int).groupby(tie).cumsum()
    since_last = events.where(records["observed"]).groupby(tie).ffill().groupby(tie).diff()
    steps = (since_last > 0).groupby(tie).cumsum()
    seen = observed.groupby([tie, steps]).cumsum()
    return records.assign(time=records["time"] + step * steps, observed_first=seen > 0)


def _read_occasions(table: Table, column: int) -> np.ndarray:
    codes, _ = table.labels(column)
    table.refuse(column, codes < 0, "every row needs an occasion. Fill it in.")
    return codes


def _occasions_from_resets(table: Table, time: int, records: pd.DataFrame) -> pd.Series:
    """A reset may restart the clock, provided that the subject's rows are otherwise in order."""
    subject = records["subject"]
    back = records["time"].groupby(subject).diff() < 0
    occasion = back.groupby(subject).cumsum()
    # Samples may come before the reset, if that steps back too.
    runs = [subject, occasion]
    opening = records["event"] & (records["event"].groupby(runs).cumsum() == 1)
    before = records["time"].groupby(subject).shift().where(back).groupby(runs).transform("first")
    resets = opening & records["reset"] & (records["time"] < before)
    restarts = back & resets.groupby(runs).transform("any")
    if not restarts.any():
        return subject * 0
    # Doses that are listed below all the samples step back too.
    mixed = (
        records["observed"].where(occasion > 0, records["event"]).groupby(subject).transform("any")
    )
    ordered = (restarts | ~back).groupby(subject).transform("all")
    doubtful = records["row"][restarts & mixed & ~ordered]
    table.notice(
        time,
        np.isin(np.arange(len(table)), doubtful),
        "this reset is not taken to restart the clock, since other rows of the subject step back "
        "in time too. If it does, sort the rows, or name the column of occasions with occasion=.",
    )
    return occasion.where(mixed & ordered, 0)


def _check_restarts(table: Table, time: int, records: pd.DataFrame, ids: np.ndarray) -> None:
    """Rows may come in any order, so only a repeat shows that the clock started again."""
    keys = ["subject", "occasion"]
    back = records.groupby(keys)["time"].diff() < 0
    if not back.any():
        return
    runs = records.assign(run=back.groupby([records[key] for key in keys]).cumsum())
    doses = runs[runs["event"] & (runs["switch"] == 0)]
    certain = doses["run"] != doses.groupby([*keys, "time", "compartment"])["run"].transform("min")
    repeated, overlapping = _restarted_series(records[records["observed"]], [*keys, "series"])
    fix = (
        "If it does, name the column of occasions with occasion=, or give each subject its own "
        "id. If not, sort the rows by time."
    )
    for flags, verb in ((certain, "starts"), (repeated, "starts"), (overlapping, "may start")):
        if flags.any():
            row = flags.idxmax()
            whose = f"the clock of subject {ids[records['subject'][row]]} {verb} again"
            message = f"{table.describe(time, records['row'][row])}: {whose}, it seems. {fix}"
            if flags is not overlapping:
                raise ValueError(message)
            table.notices.append(message)


def _restarted_series(rows: pd.DataFrame, keys: list[str]) -> tuple[pd.Series, pd.Series]:
    """Rows that repeat a time, and rows that step back, between runs too long for a shuffle."""
    series = rows.groupby(keys).ngroup()
    back = rows["time"].groupby(series).diff() < 0
    run = back.groupby(series).cumsum()
    length = rows["time"].groupby([series, run]).transform("nunique")
    shortest = length.groupby(series).transform("min")
    repeated = run != run.groupby([series, rows["time"]]).transform("min")
    return repeated & (shortest >= 2), back & (shortest >= 3)


def _join_occasions(records: pd.DataFrame) -> pd.DataFrame:
    """Shift each occasion that restarts the clock past the one before, and reset the state."""
    spans = records.groupby(["subject", "occasion"])["time"].agg(["min", "max"])
    restarts = spans["min"] < spans["max"].groupby("subject").shift()
    if not restarts.any():
        return records
    period = restarts.groupby("subject").cumsum()
    keys = pd.MultiIndex.from_frame(records[["subject", "occasion"]])
    records = records.assign(period=period.reindex(keys).to_numpy())
    # One shift for all subjects keeps a common schedule common.
    limits = records.groupby("period")["time"].agg(["min", "max"])
    lengths = limits["max"].shift() - limits["min"].clip(upper=0)
    shifts = lengths.map(_round_up, na_action="ignore").fillna(0.0).cumsum()
    joined = pd.concat([_resets(records), records])
    shift = joined["period"].map(shifts)
    return joined.assign(time=joined["time"] + shift, origin=shift * joined["reset"])


def _resets(records: pd.DataFrame) -> pd.DataFrame:
    """A reset at time 0 of each period, unless the file or the solver's own start gives one."""
    first = records.loc[records.groupby(["subject", "period"])["time"].idxmin()]
    first = first[first["subject"].duplicated(keep=False)]
    started = first["reset"] | ((first["period"] == 0) & (first["time"] <= 0))
    first = first[~started]
    return first.assign(
        time=first["time"].clip(upper=0), **NO_DOSE, observed=False, event=True, reset=True
    ).set_axis(-1 - np.arange(len(first)))


def _round_up(length: float) -> float:
    """The next number above ``length`` that has two significant digits."""
    if not 0 < length < np.inf:
        return 1.0
    digit = 10.0 ** (np.floor(np.log10(length)) - 1)
    return float((np.floor(length / digit + 1e-3) + 1) * digit)
