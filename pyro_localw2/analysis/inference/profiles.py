"""Intervals from the profile likelihood, which need not be near a quadratic."""

import warnings
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ...infer.known import Row, check_rows, key_of, row_of
from ...infer.refining.knowledge import Knowledge
from ...infer.refining.maximum import climb_to_top, informed
from ...infer.refining.newton import positive
from ...infer.refining.stage import quietly
from ...infer.result import Fit
from ...likelihood.marginal import Marginal
from ...model.subjects import Data
from ...population.intervals import SCALES, Scale, check_level
from ..figures.axes import label, panels
from .summit import estimable, joint_with, on_its_study, summit

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

_STRIDE, _MOST_STEPS, _TOLERANCE = 0.55, 24, 1e-3
"""A step aims to add so much to the root of the rise in OFV."""
_FARTHEST = {"linear": np.inf, "log": 16.0, "logit": 12.0, "correlation": 3.0}
"""From the estimate, on each scale. An interval that reaches this far is open."""


@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """What `profile` returns.

    Attributes:
        row: The one that was profiled.
        estimate, low, high: An end that the data do not set is that of the row's range.
        level: Of the interval.
        table: For each ``value`` of the row, the ``log_likelihood`` and the ``delta_ofv`` over the
            maximum. Any priors of the fit count in the second.
    """

    row: Row
    estimate: float
    low: float
    high: float
    level: float
    table: "DataFrame"

    def plot(self, ax: Any = None) -> "Axes":
        """The rise in the objective value, with the interval."""
        from scipy.special import chdtri

        (ax,), limit = panels(ax, 1, (4.5, 3.2)), chdtri(1, 1 - self.level)
        ax.plot(self.table["value"], self.table["delta_ofv"], ".-")
        ax.axhline(limit, color="0.5", linestyle="--", linewidth=0.8)
        left, right = self.table["value"].min(), self.table["value"].max()
        ax.axvspan(max(self.low, left), min(self.high, right), alpha=0.12)
        ax.set_ylim(-0.03 * limit, 2.2 * limit)
        name = self.row if isinstance(self.row, str) else " ".join(self.row)
        label(ax, xlabel=name, ylabel="Rise in OFV", title=f"{self.level:.0%} profile interval")
        return ax

    def __repr__(self) -> str:
        ends = f"{self.level:.0%} interval {self.low:.4g} to {self.high:.4g}"
        return f"Profile({self.row!r}: {self.estimate:.4g}, {ends})"


def profile(fit: Fit, data: Data, row: Row, level: float = 0.9) -> Profile:
    """Hold a row at one value after another, and maximise over all the others.

    The interval holds the values that a likelihood-ratio test would not reject.

    Args:
        fit: A fit that has its model and a likelihood. Its shape is kept.
        data: The subjects that were fitted, or a tuple of the model's arguments.
        row: A key of `Fit.estimates`, or the name of a shared value.
        level: Of the interval.
    """
    import pandas as pd
    from scipy.special import ndtri

    check_level(level)
    key, critical = key_of(row), float(ndtri((1 + level) / 2))
    with on_its_study(estimable(fit, data), data, 0, "profile") as fitted:
        known, learned = fitted.fit.known, deepcopy(fitted.fit.learned)
        table = fitted.fit.estimated
        check_rows([key], [x[:2] for x in table if x.se != 0], "row")
        for each in learned.populations if key[1] == "correlation" else ():
            each.set_shape(
                each.shape
                and each.shape.with_form(replace(each.shape.form, correlated=True, apart=()))
            )
        joint = joint_with(fitted, learned, known)
        with quietly():
            top = climb_to_top(summit(joint)[0].marginal, _TOLERANCE)
            value = next(x.centre for x in table if x[:2] == key)
            held = Knowledge.of(replace(known, fixed=[(*key, value), *known.fixed]), learned, joint)
            path, scale = _Path(held, top.surface, top.information), held.rows.scales[0]
            ends = [path.end(side, critical, scale) for side in (-1, 1)]
    places, merits, values = np.array(sorted(path.points)).T
    back, drops = SCALES[scale][1], 2 * (path.best - merits)
    if drops.min() < -0.5:
        warnings.warn(
            f"At {back(places[drops.argmin()]):.4g} the OFV is {-drops.min():.1f} below the fit's, "
            "which is so not the highest maximum. Fit again with the row fixed there, and go on "
            "from that fit's guide.",
            stacklevel=2,
        )
    path_table = pd.DataFrame({"value": back(places), "log_likelihood": values, "delta_ofv": drops})
    estimate, low, high = (float(back(x)) for x in (path.centre, *ends))
    return Profile(row_of(key), estimate, low, high, level, path_table)


class _Path:
    """``points`` are the row on its scale, the merit there, and the log-likelihood."""

    def __init__(self, held: Knowledge, top: Marginal, information: np.ndarray) -> None:
        self.held, self.top, self.best = held, top, top.merit
        self.information = information - top.at.pull_curvature
        pull: Any = informed(self._holding(top, 0.0)).at.pull
        if not len(pull.used) or pull.used[0]:
            raise ValueError(
                f"The model fixes {row_of(held.rows.keys[0])!r}, so it has no profile."
            )
        self.centre, slope = float(pull.offset[0]), pull.jacobian[0]
        self.error = float(slope @ np.linalg.solve(positive(information), slope)) ** 0.5
        self.points = [(self.centre, self.best, top.log_likelihood)]

    def end(self, side: int, critical: float, scale: Scale) -> float:
        """Where the root of the rise in OFV is ``critical``."""
        longest = np.inf if scale == "linear" else 1.0
        here, step, trail = self.top, min(_STRIDE * self.error, longest), [(self.centre, 0.0)]
        for _ in range(_MOST_STEPS):
            place, root = trail[-1]
            if root > critical or abs(place - self.centre) > _FARTHEST[scale]:
                break
            inside, (here, further) = here, self._visit(here, place + side * step)
            trail.append((place + side * step, further))
            step = min(step * np.clip(_STRIDE / max(further - root, 1e-9), 0.3, 2.5), longest)
        if trail[-1][1] <= critical:
            return side * np.inf
        (near, below), (far, above) = trail[-2:]
        for _ in range(6):  # false position
            place = near + (far - near) * (critical - below) / (above - below)
            if min(critical - below, above - critical) < 0.02:
                break
            if (root := self._visit(inside, place)[1]) < critical:
                near, below = place, root
            else:
                far, above = place, root
        return place

    def _holding(self, marginal: Marginal, place: float) -> Marginal:
        held = replace(self.held, target=np.array([place, *self.held.target[1:]]))
        at = marginal.at.with_joint(replace(marginal.at.joint, knowledge=held))
        return marginal.reweighed(replace(at, pull=None))

    def _visit(self, start: Marginal, place: float) -> tuple[Marginal, float]:
        marginal = climb_to_top(self._holding(start, place), _TOLERANCE, self.information).surface
        self.points.append((place, marginal.merit, marginal.log_likelihood))
        return marginal, max(0.0, 2 * (self.best - marginal.merit)) ** 0.5
