"""A small panel for every subject, as the paths of an SVG: a thousand take a second, and 3 MB."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ...data.clocks import breaks_of, own_times
from ...model.subjects import Subjects
from ..checks.typical import typical_predictions
from ..posteriors import Individuals
from ..running import running
from .axes import decades

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_PANELS = 3000
_VERTICES = 250_000
"""Of all the curves of one kind. Each takes 8 bytes."""
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 388, 36, 256
"""The frame, in a panel of 400 by 290."""

Curves = tuple[np.ndarray, np.ndarray, np.ndarray]
"""``(N, G)`` times, and the ``(N, G, D)`` individual and typical predictions."""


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
        design = data.replace(times=grid.to(data.times), values=None, lower=None, upper=None)
        args = subjects.with_table(design).args
        central = {name: x[None] for name, x in people.modes.items()}
        individual = replace(people, draws=central).predict(args)[0]
        with running(people.fit, args, 0, design=True) as fitted:
            typical = typical_predictions(fitted)[..., fitted.study().channels[1]]
        return own_times(design).numpy(), individual.cpu().numpy(), typical.cpu().numpy()
    return None


def subject_panels(rows: "DataFrame", ids: Any, curves: Curves | None) -> Iterator[Panel]:
    """Of one channel's residuals. The ``curves`` are that channel's too."""
    least, place = decades(rows["dv"]), {subject: row for row, subject in enumerate(ids.tolist())}
    most = max(20, _VERTICES // max(rows["id"].nunique(), 1))
    for subject, records in rows.groupby("id", sort=False):
        time, dv, censored = (records[x].to_numpy() for x in ("time", "dv", "censored"))
        lines = [records[x].to_numpy() for x in ("time", "ipred", "pred")]
        lines = lines if curves is None else [x[place[subject]] for x in curves]
        grid, *lines = (x[:: -(-len(x) // most)] for x in lines)
        shown = np.concatenate([dv, *lines])
        low, high = np.nanmin(shown), np.nanmax(shown)
        if least:
            low = max(low, dv[dv > 0].min(initial=high) / 3, least / 3)
        x = _Axis(min(time.min(), grid.min()), max(time.max(), grid.max()), _LEFT, _RIGHT, False)
        y = _Axis(low, high, _BOTTOM, _TOP, bool(least))
        # A colour for each run of the clock.
        runs, run = (np.cumsum(np.diff(t, prepend=-np.inf) < 0) for t in (time, grid))
        paths = []
        for period in range(1 + max(runs[-1], run[-1])):
            colour = f"p{period % 4}"
            for kind, line in zip(("own", "typical"), lines, strict=True):
                vertices = _vertices(x, y, grid[run == period], line[run == period])
                paths.append((f"{kind} {colour}", "M" + " ".join(vertices) if vertices else ""))
            for kind, flags in ("dv", ~censored), ("dv limit", censored):
                dots = _vertices(x, y, *(z[flags & (runs == period)] for z in (time, dv)))
                paths.append((f"{kind} {colour}", "".join(f"M{dot}h0" for dot in dots)))
        yield Panel(str(subject), [path for path in paths if path[1]], x.ticks(), y.ticks())


class _Axis(NamedTuple):
    low: float
    high: float
    first: int
    last: int
    log: bool

    def place(self, values: Any) -> np.ndarray:
        """A value below a log axis lies on its edge."""
        scale: Any = (lambda x: np.log(np.maximum(x, self.low))) if self.log else np.asarray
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


def _vertices(x: _Axis, y: _Axis, times: np.ndarray, values: np.ndarray) -> list[str]:
    known = np.isfinite(values)
    pairs = zip(x.place(times[known]), y.place(values[known]), strict=True)
    return list(dict.fromkeys(f"{a} {b}" for a, b in pairs))
