"""What a study should give before it is run: standard errors, better times, and power.

The information is the scatter of exact scores, over many subjects simulated from the fit. Nothing
is linearised, so any shape of population and any outcome will do.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from numpy import ndarray as Array

from ..._process import seeded
from ...data import Trajectories
from ...data.start import start_of
from ...infer.estimates import Estimate, table_of
from ...infer.known import Known, Row, check_rows, key_of, row_of
from ...infer.levels.models import refuse_upper_level
from ...infer.refining.errors import Doubt
from ...infer.refining.hyperparameters import Hyperparameters
from ...infer.refining.knowledge import Knowledge
from ...infer.refining.maximum import informed
from ...infer.refining.newton import positive
from ...infer.refining.probing import set_units
from ...infer.refining.reporting import table
from ...infer.refining.rows import Rows, populations_at
from ...infer.refining.spelling import Spelling, knowing_moves, of_the_model
from ...infer.refining.stage import joint_of, quietly
from ...infer.result import Fit
from ...likelihood.marginal import Marginal
from ...likelihood.modes import distinct, search
from ...likelihood.parameters import Parameters
from ...model.bound import bind
from ...model.subjects import Data, Subjects
from ...population.intervals import SCALES, SLOPES, check_level
from ..arguments import check_count
from ..running import Fitted, running
from .simulating import simulated_study
from .summit import estimable, needing_likelihood

if TYPE_CHECKING:
    from pandas import DataFrame

_SIMULATED, _WHILE_SEARCHING = 4096, 768
_SWEEPS, _CANDIDATES, _GAIN = 3, 6, 2e-3
"""A time is moved if that adds this share to the efficiency."""
_MOST_TIMES = 48


class BetterDesign(NamedTuple):
    """What `optimise_design` returns.

    Attributes:
        design: The given one, with the new times.
        efficiency: How many subjects of the given design one of the new is worth, by fresh
            simulations: the geometric mean of the ratios of information.
        table: The ``estimate`` of each row, its ``se``, and its ``se_before``.
    """

    design: Trajectories
    efficiency: float
    table: "DataFrame"


class Power(NamedTuple):
    """What `power` returns.

    Attributes:
        power: That of the design as it is.
        needed: The fewest subjects that reach the ``target``; None if no number does.
        table: The ``se`` and the ``power``, by the number of subjects.
    """

    power: float
    needed: int | None
    table: "DataFrame"


def evaluate_design(
    fit: Fit, design: Data, *, level: float = 0.9, n: int = _SIMULATED, seed: int | None = 0
) -> "DataFrame":
    """The table of `Fit.estimates` that this design should give, if the fit is the truth.

    A row that it cannot identify has no ``se``, and is named in a warning. The errors are those of
    a large study, and have a random error of 1 to 3% themselves.

    Args:
        fit: A fit that has its model, as of a pilot study or from `from_model`. Its fixed rows
            stay fixed, and its priors do not count.
        design: As for `simulate`, with as many subjects as the study will have. If it has values,
            only their gaps count. A subject's first event ends it.
        level: Of the expected intervals.
        n: How many subjects to simulate.
        seed: Of those.
    """
    check_level(level)
    check_count("n", n, 256)
    with _planning(fit, design, n, seed, "evaluate_design") as plan:
        return table_of(plan.estimates(plan.first), max(len(plan.fitted.bound), 2), level)


def optimise_design(
    fit: Fit,
    design: Data,
    windows: Sequence[tuple[float, float]] | tuple[float, float] | None = None,
    *,
    rows: Sequence[Row] | None = None,
    seed: int | None = 0,
) -> BetterDesign:
    """Move the sampling times, one after another, to where they give the most information.

    Subjects who share their times go on doing so. The criterion is the determinant of the
    covariance, of all parameters or of some ``rows``.

    Args:
        fit, design, seed: As for `evaluate_design`.
        windows: The earliest and latest place of each time, or one pair for all. Equal ends hold a
            time. By default each may be anywhere from the start to the last time.
        rows: The keys of `Fit.estimates`, or names of shared values, that the study is for.
    """
    if Subjects.of(design).table is None:
        raise TypeError("optimise_design moves the times of Trajectories, and design has none.")
    with _planning(fit, design, _SIMULATED, seed, "optimise_design") as plan:
        data = cast(Trajectories, (given := plan.fitted.bound.subjects).table)
        schedules, groups = data.times.expand(len(data), -1).unique(dim=0, return_inverse=True)
        ends = _windows(windows, data, schedules)

        def placed(times: Array) -> Subjects:
            own = torch.from_numpy(np.sort(times)).to(data.times)
            return given.with_table(data.replace(times=own[groups] if len(own) > 1 else own[0]))

        criterion, search_seed = plan.criterion(rows), int(torch.randint(2**62, ()))

        def merit(times: Array) -> float:
            with seeded(search_seed):  # the same subjects and noise for every design
                return criterion(plan.expected(placed(times), _WHILE_SEARCHING, coarse=True))

        better = placed(_exchanged(merit, schedules.double().numpy().clip(*ends), *ends))
        after = plan.expected(better, _SIMULATED)
        efficiency = float(np.exp(criterion(after) - criterion(plan.first)))
        if efficiency < 1 and (schedules.numpy() == schedules.numpy().clip(*ends)).all():
            better, after, efficiency = given, plan.first, 1.0
        old = table_of(plan.estimates(plan.first, quiet=True), 2, 0.9)["se"]
        new = table_of(plan.estimates(after), 2, 0.9)[["estimate", "se"]]
    assert better.table is not None
    return BetterDesign(better.table, efficiency, new.assign(se_before=old))


def power(
    fit: Fit,
    design: Data,
    row: Row,
    *,
    null: float = 0.0,
    subjects: Sequence[int] | None = None,
    alpha: float = 0.05,
    target: float = 0.8,
    seed: int | None = 0,
) -> Power:
    """The chance that a two-sided Wald test tells a row from ``null``, if the fit is the truth.

    Args:
        fit, design, seed: As for `evaluate_design`. More subjects have the design's mix of arms.
        row: A key of `Fit.estimates`, or the name of a shared value.
        null: Its value if there is no effect, as 1 is for a ratio.
        subjects: The numbers in the table. By default some around the design's and the one needed.
        alpha: The test's level.
        target: The power that is wanted.
    """
    import pandas as pd
    from scipy.special import ndtr, ndtri

    if not 0 < alpha < target < 1:
        raise ValueError(f"alpha={alpha!r} and target={target!r} must rise, between 0 and 1.")
    with _planning(fit, design, _SIMULATED, seed, "power") as plan:
        estimates, count = plan.estimates(plan.first, quiet=True), len(plan.fitted.bound)
    check_rows([key_of(row)], [x[:2] for x in estimates if x.se != 0], "row")
    own = next(x for x in estimates if x[:2] == key_of(row))
    if not np.isfinite(own.se):
        raise ValueError(f"This design cannot identify {row!r}, with any number of subjects.")
    with np.errstate(all="ignore"):
        forward = SCALES[own.scale][0]
        distance = abs(forward(own.estimate) - forward(np.float64(null))) * SLOPES[own.scale](
            own.estimate
        )
    if not np.isfinite(distance):  # a null at the edge; that of a spread is tested by its variance
        distance = abs(own.estimate - null) / (2 if own.statistic.startswith("sd") else 1)
    unit, critical = own.se * count**0.5, ndtri(1 - alpha / 2)
    needed = None
    if distance > 1e-9 * unit:
        needed = max(2, int(np.ceil(((critical + ndtri(target)) * unit / distance) ** 2)))
    around = {max(2, round(x * (needed or count))) for x in (0.25, 0.5, 1, 1.5, 2)}
    numbers = np.array([count, *(sorted(around | {count}) if subjects is None else subjects)])
    for number in numbers.tolist():
        check_count("subjects", number, 1)
    errors = unit / np.sqrt(numbers)
    powers = ndtr(distance / errors - critical) + ndtr(-distance / errors - critical)
    index = pd.Index(numbers[1:], name="subjects")
    return Power(
        float(powers[0]), needed, pd.DataFrame({"se": errors[1:], "power": powers[1:]}, index)
    )


@dataclass(eq=False)
class _Plan:
    """``first`` are the simulated subjects of the design that was given."""

    fitted: Fitted
    first: Marginal
    rows: Rows

    @staticmethod
    def of(fitted: Fitted, count: int) -> "_Plan":
        joint, learned = _joint(fitted, count), fitted.fit.learned
        with quietly():
            if fixed := fitted.fit.known.fixed:
                joint = replace(joint, knowledge=Knowledge.of(Known(fixed), learned, joint))
            start = Parameters.fitted(joint)
            start.shared[:] *= set_units(start, of_the_model(joint))
            spelling = Spelling.of(start)
            at = knowing_moves(spelling.pinned(start), spelling.seen)
            hyper = Hyperparameters.of(joint, populations_at(at), at.shared, spelling.seen)
            first = informed(_integrated(replace(at, barrier=0.0), coarse=False))
            return _Plan(fitted, first, Rows.of(learned, joint, hyper))

    def expected(self, design: Subjects, count: int, coarse: bool = False) -> Marginal:
        at, joint = self.first.at, _joint(self.fitted.under(design), count)
        joint.shared.units[:] = at.joint.shared.units
        kept = {name: getattr(at.joint, name) for name in ("moving", "stretching", "knowledge")}
        with quietly():
            return _integrated(at.with_joint(replace(joint, **kept)), coarse)

    def estimates(self, marginal: Marginal, quiet: bool = False) -> list[Estimate]:
        with quietly():
            doubt = Doubt.of(marginal, _information(marginal), marginal.at)
            rows = table(self.rows, doubt, max(len(self.fitted.bound), 2), {})
        if self.fitted.fit.known.stated:  # its etas are only how it is spelled here
            rows = [x for x in rows if "eta(" not in x.site]
        vague = [
            x for x in rows if not x.se < 1e100 or (x.scale == "log" and x.se > 2 * x.estimate)
        ]
        if vague and not quiet:
            warnings.warn(
                f"This design cannot identify {[row_of(x[:2]) for x in vague]}. Add times, doses "
                "or arms at which they matter, or fix them.",
                stacklevel=3,
            )
        return rows

    def criterion(self, wanted: Sequence[Row] | None) -> Any:
        """Minus the log determinant of the covariance, for each parameter."""
        at = self.first.at
        jacobian, size = np.eye(len(at.vector)), at.estimated
        if wanted is not None:
            keys = [key_of(x) for x in ([wanted] if isinstance(wanted, str) else wanted)]
            check_rows(keys, [x[:2] for x in self.estimates(self.first, True) if x.se != 0], "rows")
            rows, steps = self.rows.only(keys), 1e-2 * jacobian
            with quietly():
                slopes = np.array([rows(at.moved(x)) for x in steps]) - rows(at)
            _, values, axes = np.linalg.svd((slopes / np.linalg.norm(slopes, axis=0)).T, False)
            size = len(jacobian := axes[values > 0.03])

        def merit(marginal: Marginal) -> float:
            covariance = jacobian @ np.linalg.solve(positive(_information(marginal)), jacobian.T)
            return -float(np.linalg.slogdet(covariance)[1]) / size

        return merit


@contextmanager
def _planning(fit: Fit, design: Data, count: int, seed: int | None, what: str) -> Iterator[_Plan]:
    with (
        running(estimable(fit, design), design, seed, design=True) as fitted,
        needing_likelihood(what),
    ):
        refuse_upper_level(fitted.fit.model, what)
        yield _Plan.of(fitted, count)


def _joint(fitted: Fitted, count: int) -> Any:
    """Of simulated subjects, who together count as many as the design has."""
    bound, learned, subjects = fitted.bound, fitted.fit.learned, simulated_study(fitted, count)
    source = learned.source(subjects.table)
    bound = bind(bound.model, subjects, bound.kwargs, bound.plate, *source)
    joint = joint_of(bound, learned.populations, insist=True).planned()
    return replace(joint, weights=joint.weights * len(fitted.bound) / len(joint))


def _integrated(at: Parameters, coarse: bool) -> Marginal:
    subjects = np.flatnonzero(at.joint.weights)
    marginal = Marginal.of(at, distinct(search(at, subjects, 32, 1 if coarse else 2), most=3))
    return marginal if coarse else marginal.refined(marginal.refinable() > 0)


def _information(marginal: Marginal) -> Array:
    return marginal.scatter() + np.diag(marginal.at.penalty()[2]) + marginal.at.pull_curvature


def _windows(windows: Any, data: Trajectories, schedules: torch.Tensor) -> tuple[Array, Array]:
    """The ``(T,)`` earliest and latest times."""
    count, start = schedules.shape[1], float(data.start.max())
    if (known := start_of(data.times)) and known.assumed:
        start = min(start, 0.0 if data.doses is None else float(data.doses.times.min()))
    if schedules.numel() > _MOST_TIMES:
        raise ValueError(
            f"The design has {len(schedules)} schedules of {count} times, and at most "
            f"{_MOST_TIMES} times can be moved. Let the subjects of an arm share their times."
        )
    ends = np.array((start, float(schedules.max())) if windows is None else windows, float)
    if (
        ends.shape not in ((2,), (count, 2))
        or not (start <= ends[..., 0]).all() & (np.diff(ends) >= 0).all()
    ):
        raise ValueError(
            f"windows must be one (earliest, latest) for each of the {count} times, or one for "
            f"all, and none before the start at {start:g}. Got {windows!r}."
        )
    return tuple(np.broadcast_to(ends, (count, 2)).T)


def _exchanged(merit: Any, times: Array, earliest: Array, latest: Array) -> Array:
    """Coordinate exchange: first over each whole window, and then nearer and nearer to the time."""
    best = merit(times)
    for sweep in range(_SWEEPS):
        for place in np.ndindex(times.shape):
            low, high = earliest[place[1]], latest[place[1]]
            # Curves change fastest early on, so places are even in the root of the time.
            now = np.sqrt((times[place] - low) / ((high - low) or 1))
            near = now + np.array([-0.3, 0.3]) / (_CANDIDATES - 1) / max(sweep, 1) ** 1.5
            roots = (
                near
                if sweep
                else np.linspace(0, 1, _CANDIDATES).clip(0.05 * (low == earliest.min()))
            )
            for time in {float(f"{x:.3g}") for x in low + (high - low) * roots.clip(0, 1) ** 2}:
                trial = times.copy()
                trial[place] = np.clip(time, low, high)
                if trial[place] != times[place] and (value := merit(trial)) > best + _GAIN:
                    times, best = trial, value
    return times
