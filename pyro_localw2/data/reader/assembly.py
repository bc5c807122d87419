"""From a long table to `Trajectories`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..arrays import cast_times
from ..start import Start
from ..stated import Stated
from ..trajectories import Trajectories, with_stated
from . import cells, covariates, packing, timeline
from .clock import find_date, read_times
from .events import NO_DOSE, read_events, with_closures
from .layout import CHANNELS, Layout
from .measurements import Limit, read_measurements
from .subjects import split_reused_ids
from .table import Table


@dataclass(frozen=True)
class Request:
    """The arguments of `read_table` that say what to make of a long table."""

    covariates: list[str]
    varying: list[str]
    channel: str | None
    occasion: str | None
    date: str | None
    time_unit: str | float | None
    date_format: str | None
    lower: Limit
    upper: Limit
    dtype: torch.dtype | None
    hold: str
    start: float | None

    @property
    def columns(self) -> Mapping[str, str]:
        """The columns named here, each with its argument."""
        single = {self.channel: "channel", self.occasion: "occasion", self.date: "date"}
        named = {name: argument for name, argument in single.items() if name is not None}
        return (
            named
            | dict.fromkeys(self.covariates, "covariates")
            | dict.fromkeys(self.varying, "varying")
        )


def assemble(layout: Layout, request: Request) -> Trajectories:
    table, dtype = layout.table, request.dtype or torch.get_default_dtype()
    subject, ids = _read_subjects(layout)
    records = _read_records(layout, request, subject, ids)
    if request.occasion is None and (split := split_reused_ids(table, layout.id, records, ids)):
        subject, ids = split
        records = _read_records(layout, request, subject, ids)
    limits = request.lower, request.upper
    measured, channels = read_measurements(table, layout.values, request.channel, records, limits)
    _check_measurements(layout, measured, dtype)
    occasion = table.choose(request.occasion, "occasion", ())
    records = timeline.order_records(table, layout.time, with_closures(records), ids, occasion)
    _notice_repeated_doses(layout, records, ids)
    records, time_dtype = _settle_times(records, dtype)

    rows = records["row"].to_numpy()
    varying = {
        name: covariates.read_varying(table, table.require(name, "varying"), subject, ids)[rows]
        for name in request.varying
    }
    steps = {name: (values, request.hold) for name, values in varying.items()}
    if request.occasion is not None:
        steps.setdefault(request.occasion, (records["occasion"].to_numpy(), "previous"))
    packed, stated = _pack_measurements(records, measured, channels, time_dtype, request.dtype)
    data = Trajectories(
        **packed,
        **_read_covariates(table, request, subject, ids),
        doses=packing.pack_doses(records, len(ids), time_dtype),
        varying={
            str(name): covariates.to_stepwise(records, values, time_dtype, request.dtype, hold)
            for name, (values, hold) in steps.items()
        },
        ids=ids,
        occasion=None if request.occasion is None else str(request.occasion),
        start=_find_start(records) if request.start is None else request.start,
    )
    laid = torch.atleast_2d(packed["times"]).cpu().double().clone()
    restarts = bool(records["origin"].any())
    if len(laid) == 1 and not restarts:
        stated = np.fmax.reduce(stated, keepdims=True)
    last = torch.tensor(records.groupby("subject")["time"].max().to_numpy(), device="cpu")
    coded = occasion is not None and request.occasion not in varying
    labels = tuple(table.labels(occasion)[1]) if occasion is not None and coded else ()
    times = torch.from_numpy(stated)
    return with_stated(
        data, Stated(laid.expand_as(times), times, last.to(time_dtype).double(), restarts, labels)
    )


def _notice_repeated_doses(layout: Layout, records: pd.DataFrame, ids: np.ndarray) -> None:
    """Unless most subjects have them, as when each tablet has its row."""
    doses = records[records["amounts"] > 0]
    again = doses[doses.duplicated(["subject", "time", "compartment", *NO_DOSE])]
    if 0 < again["subject"].nunique() <= max(1, doses["subject"].nunique() // 2):
        layout.table.notice(
            layout.time,
            np.isin(np.arange(len(layout.table)), again["row"]),
            f"subject {ids[again['subject'].iloc[0]]} has this very dose on another row too, and "
            "gets both. Delete one if it was entered twice.",
        )


def _find_start(records: pd.DataFrame) -> Start:
    """Each subject's first row. One that is no sample leaves no doubt."""
    first = records.groupby("subject")["time"].transform("min")
    samples = records["observed"][records["time"] == first].groupby(records["subject"]).all()
    times = first.groupby(records["subject"]).first()
    return Start(torch.tensor(times.to_numpy()), bool((samples & (times > 0)).any()))


def _read_subjects(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    table = layout.table
    if layout.subjects_are_columns:
        subject, names = table.distinct(layout.id)
        return subject, names.astype(str)
    _refuse_totals(table, layout.id)
    subject, ids = table.labels(layout.id)
    table.refuse(
        layout.id, subject < 0, "every row needs a subject. Fill it in, or delete the row."
    )
    return subject, np.array(ids)


def _refuse_totals(table: Table, id: int) -> None:
    """A last row of totals would otherwise pass for one more subject."""
    for column in (id, 0):
        raw = table.columns[column]
        if cells.fold(raw[-1]).rstrip(":") in cells.SUMMARIES:
            alike = raw == raw[-1]
            if (table.rows[alike] == table.rows[-1]).all():
                table.refuse(column, alike, "this row summarises the others. Delete it.")


def _read_records(
    layout: Layout, request: Request, subject: np.ndarray, ids: np.ndarray
) -> pd.DataFrame:
    table = layout.table
    date = table.choose(request.date, "date", ())
    used = {table.find(name) for name in request.columns} | {layout.time, *layout.values}
    date = find_date(table, layout.time, subject, request.time_unit, used) if date is None else date
    clock = read_times(table, layout.time, date, subject, request.time_unit, request.date_format)
    table.refuse(layout.time, ~(np.abs(clock.times) < 1e30), "this is too large for a time.")
    # A file may list one channel after the other, each from time 0.
    channel = table.choose(request.channel, "channel", (*CHANNELS, "cmt"))
    series = 0 if channel is None else table.distinct(channel)[0]
    events = read_events(table, ids[subject], clock.unit)
    return events.assign(
        row=events.index, subject=subject, time=clock.times, stated=clock.times, series=series
    )


def _check_measurements(layout: Layout, measured: pd.DataFrame, dtype: torch.dtype) -> None:
    table = layout.table
    if measured.empty:
        raise ValueError(
            "No row is an observation: each is a dose or another event, or has no channel. Check "
            "the columns EVID, AMT and DVID, and where=."
        )
    if layout.values and measured["value"].isna().all():
        table.notices.append(f"Column {table.names[layout.values[0]]!r} holds no measurement.")
    huge = measured[measured["value"].abs() > torch.finfo(dtype).max]
    if len(huge):
        raise ValueError(
            f"Row {table.rows[huge['row'].iloc[0]]} holds {huge['value'].iloc[0]:g}, too large "
            f"for {dtype}. Pass dtype=torch.float64, or list a placeholder in missing=[...]."
        )


def _settle_times(records: pd.DataFrame, dtype: torch.dtype) -> tuple[pd.DataFrame, torch.dtype]:
    """Choose the dtype of all times, and break ties by a step that it resolves."""
    distinct = np.unique(records["time"])
    dtype = cast_times(torch.from_numpy(distinct), dtype).dtype
    if not records["event"].any():
        return records, dtype
    step = 8 * torch.finfo(dtype).eps * (np.abs(distinct).max() or 1.0)
    records = timeline.break_ties(records, step)
    return records.iloc[np.lexsort((records["time"], records["subject"]))], dtype


def _pack_measurements(
    records: pd.DataFrame,
    measured: pd.DataFrame,
    channels: list[str],
    time_dtype: torch.dtype,
    dtype: torch.dtype | None,
) -> tuple[dict[str, Any], np.ndarray]:
    """The arguments of `Trajectories`, and the ``(N, T)`` times as the table states them."""
    frame = measured.join(records[["subject", "time", "stated"]], on="row")
    starts = records.groupby("subject")["time"].min().to_numpy()
    times, place = packing.pack_times(frame, starts)
    packed: dict[str, Any] = {"times": torch.tensor(times, dtype=time_dtype)}
    if channels:
        shape = len(starts), times.shape[-1], len(channels)
        values = packing.scatter(frame, "value", place, shape, np.nan)
        packed |= {"values": packing.as_tensor(values, dtype, 1), "channels": channels}
        packed |= {x: packing.pack_limit(frame, x, place, shape) for x in ("lower", "upper")}
        if "limit" in frame:
            packed["limit"] = packing.scatter(frame, "limit", place, shape, np.nan)
    shape = len(starts), times.shape[-1], 1
    return packed, packing.scatter(frame.assign(channel=0), "stated", place, shape, np.nan)[..., 0]


def _read_covariates(
    table: Table, request: Request, subject: np.ndarray, ids: np.ndarray
) -> dict[str, Any]:
    columns = {
        str(name): covariates.read_covariate(
            table, table.require(name, "covariates"), subject, ids, request.dtype
        )
        for name in request.covariates
    }
    return {
        "covariates": {name: values for name, (values, _) in columns.items()},
        "levels": {name: levels for name, (_, levels) in columns.items() if levels is not None},
    }
