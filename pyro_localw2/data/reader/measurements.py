"""The measured values of a long table, with their channels and censoring limits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import pandas as pd

from . import cells
from .layout import CHANNELS
from .table import Table, listing

Limit: TypeAlias = float | Mapping[str, float] | None

_BELOW = re.compile(r"<?=? ?(l?loq|lod|bl?loq|blq|bql)").fullmatch
_ABOVE = re.compile(r">=? ?u?loq|alq|aloq|aql").fullmatch
_BOUND = re.compile(
    r"([<>\N{LESS-THAN OR EQUAL TO}\N{GREATER-THAN OR EQUAL TO}])=? ?(.+)"
).fullmatch


def read_measurements(
    table: Table,
    columns: Sequence[int],
    channel: str | None,
    records: pd.DataFrame,
    limits: tuple[Limit, Limit],
) -> tuple[pd.DataFrame, list[str]]:
    """A frame of ``row``, ``channel``, ``value`` and the limits, and the channels' names."""
    observed = records["observed"].to_numpy()
    measured = observed & ~_flags(table, table.find("mdv"), "1 for a missing value, else 0")
    _notice_unused(table, columns, ~observed)
    rows = np.flatnonzero(observed)
    table, measured = table.take(rows), measured[rows]
    codes, names = _read_channels(table, columns, channel, measured)
    if not columns:
        return pd.DataFrame({"row": rows, "channel": 0, "value": np.nan}), names
    frames = []
    for offset, column in enumerate(columns):
        channels = codes + offset
        lower, upper = (_per_channel(limit, names)[channels[measured]] for limit in limits)
        values = _read_values(table.take(measured), column, lower, upper, alone=len(columns) == 1)
        values = values.set_axis(np.flatnonzero(measured)).reindex(range(len(rows)))
        frames.append(values.assign(row=rows, channel=channels)[codes >= 0])
    frame = pd.concat(frames, ignore_index=True)
    return _spread_limits(frame, records["subject"].to_numpy()[frame["row"]]), names


def _flags(table: Table, column: int | None, meaning: str) -> np.ndarray:
    flags = table.numbers(column, 0.0)
    table.refuse(column, ~np.isin(flags, (0, 1)), f"this must be {meaning}.")
    return flags == 1


def _notice_unused(table: Table, columns: Sequence[int], others: np.ndarray) -> None:
    undeclared = table.take(others & (table.numbers(table.find("mdv"), 0.0) == 0))
    for column in columns:
        undeclared.notice(
            column,
            np.nan_to_num(undeclared.parse(column)[0]) != 0,
            "this is left out, since the row is a dose or another event. If it is a measurement, "
            "give it a row of its own.",
        )


def _read_channels(
    table: Table, columns: Sequence[int], channel: str | None, measured: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Each row's channel, -1 where it has none, and the names."""
    column = table.choose(channel, "channel", CHANNELS)
    cmt = table.find("cmt")
    if cmt is not None and (signed := table.parse(cmt)[0] < 0).any():
        plain = np.where(signed, -table.parse(cmt)[0], table.columns[cmt].astype(object))
        table = replace(table, columns=[*table.columns[:cmt], plain, *table.columns[cmt + 1 :]])
    # Without DVID, a NONMEM file tells its outputs apart by their compartment.
    if column is None and cmt is not None and len(columns) == 1:
        column = cmt if len(table.take(measured).labels(cmt)[1]) > 1 else None
    if column is None or not columns:
        return np.zeros(len(table), dtype=int), [table.names[column] for column in columns]
    if len(columns) > 1:
        raise ValueError(
            f"Both value=[...] and column {table.names[column]!r} name the channels. Pass one "
            f"value column, or ignore=[{table.names[column]!r}]."
        )
    codes, labels = table.labels(column)
    valued = measured & ~table.is_missing(columns[0])
    table.refuse(column, valued & (codes < 0), "a measurement needs a channel. Fill it in.")
    used = np.unique(codes[valued if valued.any() else codes >= 0])
    codes = np.where(np.isin(codes, used), np.searchsorted(used, codes), -1)
    return codes, [str(labels[code]) for code in used]


def _per_channel(limit: Limit, names: list[str]) -> np.ndarray:
    """The limit of each channel, and a last NaN for rows with none."""
    if not isinstance(limit, Mapping):
        return np.array([limit] * len(names) + [None], dtype=float)
    given = {cells.fold(name): value for name, value in limit.items()}
    if unknown := set(given) - {cells.fold(name) for name in names}:
        raise ValueError(f"A limit names {min(unknown)!r}, but the channels are {listing(names)}.")
    return np.array([given.get(cells.fold(name)) for name in names] + [None], dtype=float)


def _read_values(
    table: Table, column: int, lower: np.ndarray, upper: np.ndarray, alone: bool
) -> pd.DataFrame:
    value, side = _read_cells(table, column)
    side = _read_flags(table, side, alone)
    stated = ~np.isnan(value) & (side != 0)
    if (blq := table.find("blq", "bql")) is not None:
        # Under such a flag DV is a placeholder, such as 0 or half the limit.
        side = np.where(_flags(table, blq, "1 below the limit, else 0"), -1, side)
    limits = {}
    for name, sign, given, usual in (
        ("lower", -1, lower, ("lloq", "loq")),
        ("upper", 1, upper, ("uloq",)),
    ):
        limit = np.where(np.isnan(given), table.numbers(table.find(*usual)), given)
        limits[name] = np.where(stated & (side == sign), value, limit)
        table.refuse(
            column,
            (side == sign) & ~np.isfinite(limits[name]),
            f"this is censored, but its limit is unknown. Pass {name}=, or add a column "
            f"{usual[0].upper()}.",
        )
        value = np.where(side == sign, limits[name], value)
    if (far := table.find("limit")) is not None and side.any():
        ends = np.where(side != 0, table.parse(far)[0], np.nan)
        reason = "LIMIT is the far end of a censored value: below DV for CENS 1, above it for -1."
        table.refuse(far, side * (ends - value) <= 0, reason)
        limits["limit"] = ends
    return pd.DataFrame({"value": value, **limits})


def _read_cells(table: Table, column: int) -> tuple[np.ndarray, np.ndarray]:
    """Values, and -1 or 1 where a cell says that the truth lies below or above."""
    value, other = table.parse(column)
    side = np.zeros(len(table))
    if other.any():
        codes, unique = table.take(other).distinct(column)
        decimal = table.decimal_of(column)
        value[other], side[other] = np.array([_censored(x, decimal) for x in unique])[codes].T
    table.refuse(
        column,
        (other & (side == 0)) | np.isinf(value),
        "this is not a finite number. Correct it, or delete a row of units or notes. A missing "
        "value is an empty cell, '.', 'NA' or whatever missing=[...] lists, and a censored one "
        "is written like '<0.5' or '<LOQ'.",
    )
    return value, side


def _censored(cell: object, decimal: str) -> tuple[float, int]:
    word = cells.fold(cell)
    if _BELOW(word) or _ABOVE(word):
        return np.nan, -1 if _BELOW(word) else 1
    match = _BOUND(word)
    if match is None or (bound := cells.number(match[2], decimal)) is None:
        return np.nan, 0
    return bound, -1 if match[1] in "<\N{LESS-THAN OR EQUAL TO}" else 1


def _read_flags(table: Table, side: np.ndarray, alone: bool) -> np.ndarray:
    cens = table.find("cens")
    flag = table.numbers(cens, 0.0)
    table.refuse(cens, ~np.isin(flag, (-1, 0, 1)), "CENS is 1 below a limit, -1 above, else 0.")
    for column in () if alone else (cens, table.find("blq", "bql")):
        table.refuse(
            column,
            table.numbers(column, 0.0) != 0,
            "with several value columns, this could mean any of them. Write '<0.5' in the cell.",
        )
    return np.where(flag != 0, -flag, side)


def _spread_limits(frame: pd.DataFrame, subject: np.ndarray) -> pd.DataFrame:
    """Give uncensored values the limit of their subject, or else of their channel.

    A file states a limit only where it was passed, but a simulation may pass it anywhere.
    """
    for name, widest, sign in (("lower", "min", 1), ("upper", "max", -1)):
        limit = frame[name]
        if limit.notna().any():
            of_subject = limit.groupby([frame["channel"], subject]).transform(widest)
            usual = of_subject.fillna(limit.groupby(frame["channel"]).transform(widest))
            frame[name] = limit.fillna(usual.mask(sign * frame["value"] <= sign * usual))
    return frame
