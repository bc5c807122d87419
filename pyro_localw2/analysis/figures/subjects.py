"""A small panel for every subject, as the paths of an SVG: a thousand take a second, and 3 MB."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ...data.clocks import breaks_of, own_occasions, own_times
from ...model.subjects import Subjects
from ..checks.typical import typical_predictions
from ..posteriors import Individuals
from ..running import running
from ..times import at_times
from .axes import decades

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_PANELS = 3000
_VERTICES = 250_000
"""Of all the curves of one kind. Each takes 8 bytes."""
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 388, 36, 256
"""The frame, in a panel of 400 by 290."""


class Curves(NamedTuple):
    """``(N, G)`` times and their occasions, and ``(N, G, D)`` predictions."""

    time: np.ndarray
    occasion: np.ndarray
    ipred: np.ndarray
    pred: np.ndarray


class Panel(NamedTuple):
    title: str
    paths: list[tuple[str, str]]
    """Each one's CSS class, and its vertices."""
    x_ticks: list[tuple[int, str]]
    y_ticks: list[tuple[int, str]]


def smooth_curves(people: Individuals, subjects: Subjects) -> Curves | None:
    """Between the samples and doses too, since lines between few samples would hide the doses."""
    if (data := subjects.table) is None or data.doses is None:
        return None
    times = data.times.cpu().double().expand(len(data), -1)
    start, end = data.start.cpu().expand(len(data))[:, None], times[:, -1:]
    knots = torch.cat([start, times, breaks_of(data, float(end.max()))], 1)
    knots = knots.clamp(start, end).sort().values
    knots = knots[:, : int((knots < end).sum(1).max()) + 1]
    parts = min(8, min(600, _VERTICES // len(data)) // knots.shape[1])
    if parts < 2 or knots.shape[1] < 2:
        return None
    shares = torch.linspace(0.002, 0.998, parts, dtype=torch.float64)
    grid = knots[:, :-1, None].lerp(knots[:, 1:, None], shares).flatten(1).cummax(1).values
    with suppress(ValueError, KeyError, RuntimeError):  # a model may read the values themselves
        design = at_times(data, grid.to(data.times))
        args = subjects.with_table(design).args
        central = {name: x[None] for name, x in people.modes.items()}
        individual = replace(people, draws=central).predict(args)[0]
        with running(people.fit, args, 0, design=True) as fitted:
            typical = typical_predictions(fitted)[..., fitted.study().channels[1]]
        occasions = own_occasions(design)
        clock = own_times(design).numpy(), np.ones(grid.shape) if occasions is None else occasions
        return Curves(*clock, individual.cpu().numpy(), typical.cpu().numpy())
    return None


def subject_panels(
    rows: "DataFrame", ids: Any, curves: Curves | None, channel: int
) -> Iterator[Panel]:
    """Of one channel's residuals, with a colour for each occasion."""
    least, place = decades(rows["dv"]), {subject: row for row, subject in enumerate(ids.tolist())}
    most = max(20, _VERTICES // max(rows["id"].nunique(), 1))
    rows = rows if "occasion" in rows else rows.assign(occasion=1)
    colours = {label: f"p{i % 4}" for i, label in enumerate(sorted(rows["occasion"].unique()))}
    for subject, records in rows.groupby("id", sort=False):
        time, dv, censored = (records[x].to_numpy() for x in ("time", "dv", "censored"))
        lines = [records[x].to_numpy() for x in Curves._fields]
        if curves is not None:
            row = place[subject]
            lines = [x[row] for x in curves[:2]] + [x[row, :, channel] for x in curves[2:]]
        grid, occasion, ipred, pred = (x[:: -(-len(x) // most)] for x in lines)
        shown = np.concatenate([dv, ipred, pred])
        low, high = np.nanmin(shown), np.nanmax(shown)
        if least:
            low = max(low, dv[dv > 0].min(initial=high) / 3, least / 3)
        x = _Axis(min(time.min(), grid.min()), max(time.max(), grid.max()), _LEFT, _RIGHT, False)
        y = _Axis(low, high, _BOTTOM, _TOP, bool(least))
        paths = []
        for label, colour in colours.items():
            for kind, line in ("own", ipred), ("typical", pred):
                paths.append((f"{kind} {colour}", _line(x, y, grid, line, occasion == label)))
            within = records["occasion"].to_numpy() == label
            for kind, flags in ("dv", within & ~censored), ("dv limit", within & censored):
                dots = _vertices(x, y, time[flags], dv[flags].clip(low))  # a 0 lies on the edge
                paths.append((f"{kind} {colour}", "".join(f"M{dot}h0" for dot in dots)))
        yield Panel(str(subject), [path for path in paths if path[1]], x.ticks(), y.ticks())


class _Axis(NamedTuple):
    low: float
    high: float
    first: int
    last: int
    log: bool

    def place(self, values: Any) -> np.ndarray:
        scale: Any = (lambda x: np.log(np.maximum(x, self.low / 1000))) if self.log else np.asarray
        share = (scale(values) - scale(self.low)) / ((scale(self.high) - scale(self.low)) or 1)
        return np.rint(self.first + (0.04 + 0.92 * share) * (self.last - self.first)).astype(int)

    def ticks(self) -> list[tuple[int, str]]:
        from matplotlib.ticker import MaxNLocator

        if self.log and self.high > 5 * self.low:
            powers = 10 ** np.arange(np.floor(np.log10(self.low)), np.log10(self.high))
            values = np.outer(powers, [1, 3][: 1 + (self.high < 100 * self.low)]).ravel()
        else:
            values = np.array(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(self.low, self.high))
        values = values[(values >= self.low) & (values <= self.high)]
        values = values[:: 1 + len(values) // 6]
        return [(int(at), f"{x:g}") for at, x in zip(self.place(values), values, strict=True)]


def _line(x: _Axis, y: _Axis, times: np.ndarray, values: np.ndarray, within: np.ndarray) -> str:
    """The frame cuts it off below a log axis, where a washout would else look like a plateau."""
    drawn = np.flatnonzero(within)
    apart = np.flatnonzero((np.diff(drawn) > 1) | (np.diff(times[drawn]) < 0))
    pieces = (_vertices(x, y, times[i], values[i]) for i in np.split(drawn, apart + 1))
    return "".join("M" + " ".join(piece) for piece in pieces if piece)


def _vertices(x: _Axis, y: _Axis, times: np.ndarray, values: np.ndarray) -> list[str]:
    known = np.isfinite(values)
    pairs = zip(x.place(times[known]), y.place(values[known]), strict=True)
    return list(dict.fromkeys(f"{a} {b}" for a, b in pairs))
