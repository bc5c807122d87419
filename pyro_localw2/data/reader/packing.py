"""Records, sorted by subject and time, as rectangular arrays."""

import numpy as np
import pandas as pd
import torch

from ..arrays import resolves
from ..doses import Doses
from .events import NO_DOSE
from .sources import check_size

_DOSE_FIELDS = (*NO_DOSE, "compartment", "reset", "origin", "observed_first")


def as_tensor(values: np.ndarray, dtype: torch.dtype | None, axis: int) -> torch.Tensor:
    """With no ``dtype``, in torch's own if that shows how they change along the axis."""
    exact, default = torch.tensor(values, dtype=torch.float64), torch.get_default_dtype()
    return exact.to(dtype or (default if resolves(default, exact, axis) else torch.float64))


def pad(
    subject: np.ndarray, values: np.ndarray, count: int, fill: float | None = None
) -> np.ndarray:
    """A row for each subject, ending in ``fill`` or in repeats of its last value (0 if none)."""
    lengths = np.bincount(subject, minlength=count)
    ends = lengths.cumsum()
    check_size(count * int(lengths.max()), "Padded to its longest subject, the table")
    last = np.where(lengths > 0, values[ends - 1], 0.0) if fill is None else np.full(count, fill)
    padded = np.repeat(last[:, None].astype(float), lengths.max(), axis=1)
    padded[subject, np.arange(len(subject)) - (ends - lengths)[subject]] = values
    return padded


def pack_times(frame: pd.DataFrame, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``(T,)`` or ``(N, T)`` times, and each measurement's place along them.

    ``starts`` are the subjects' first times, which stand in for those that have no measurement.
    """
    replicate = frame.groupby(["subject", "time", "channel"]).cumcount()
    on_grid = frame.groupby(["time", replicate]).ngroup().to_numpy()
    width = int(on_grid.max()) + 1
    grid = np.empty(width)
    grid[on_grid] = frame["time"]
    slots, slot = np.unique(frame["subject"].to_numpy() * width + on_grid, return_inverse=True)
    subject, column = np.divmod(slots, width)
    position = np.arange(len(slots)) - np.searchsorted(subject, subject)
    present = np.unique(subject)
    # Any two subjects fill half of their joint grid, so exactly half is not enough.
    if 2 * len(slots) > len(present) * width or (position == column).all():
        return grid, on_grid
    times = pad(subject, grid[column], len(starts))
    absent = np.setdiff1d(np.arange(len(starts)), present)
    times[absent] = starts[absent, None]
    return times, position[slot]


def scatter(
    frame: pd.DataFrame, name: str, place: np.ndarray, shape: tuple[int, int, int], fill: float
) -> np.ndarray:
    check_size(shape[0] * shape[1] * shape[2], "Padded to its longest subject, the table")
    array = np.full(shape, fill)
    array[frame["subject"], place, frame["channel"]] = frame[name].fillna(fill)
    return array


def pack_limit(
    frame: pd.DataFrame, name: str, place: np.ndarray, shape: tuple[int, int, int]
) -> np.ndarray | None:
    """``(D,)`` if each channel has one limit, which then also serves a new design."""
    if name not in frame or frame[name].isna().all():
        return None
    none = -np.inf if name == "lower" else np.inf
    known = frame[frame["value"].notna() | frame[name].notna()]
    limits = known[name].fillna(none).groupby(known["channel"])
    if (limits.nunique() == 1).all():
        return limits.first().reindex(range(shape[2]), fill_value=none).to_numpy()
    return scatter(frame, name, place, shape, none)


def pack_doses(records: pd.DataFrame, count: int, time_dtype: torch.dtype) -> Doses | None:
    events = records[records["event"]]
    if events.empty:
        return None
    events = events.assign(additional=_repeats_before_reset(events))
    # Rounded as the observation times are, so that a tie in the file stays a tie.
    rounded = torch.tensor(events["time"].to_numpy(), dtype=time_dtype).double().numpy()
    events = _split_repeats(events, rounded)
    subject = events["subject"].to_numpy()
    return Doses(
        pad(subject, events["time"].to_numpy(), count),
        **{name: pad(subject, events[name].to_numpy(), count, 0.0) for name in _DOSE_FIELDS},
    )


def _repeats_before_reset(events: pd.DataFrame) -> pd.Series:
    """A reset, or a steady state that is not superposed, cancels the repeats that are still due."""
    replaces = events["reset"] | (events["steady_state"] > events["superposed"])
    resets = events["time"].where(replaces).groupby(events["subject"]).shift(-1)
    wait = resets.groupby(events["subject"]).bfill() - events["time"]
    due = (np.ceil(wait / events["interval"] - 1e-9) - 1).clip(lower=0)
    return events["additional"].clip(upper=due.fillna(np.inf))


def _split_repeats(events: pd.DataFrame, rounded: np.ndarray) -> pd.DataFrame:
    """Give repeats an event of their own, since a sample at the time of one is a trough."""
    repeated = events[events["additional"] > 0]
    repeats = repeated.assign(
        time=repeated["time"] + repeated["interval"],
        additional=repeated["additional"] - 1,
        steady_state=0.0,
        superposed=0.0,
        origin=0.0,
        reset=False,
        observed_first=True,
    )
    both = pd.concat([events.assign(time=rounded, additional=0.0), repeats])
    return both.sort_values("subject", kind="stable")
