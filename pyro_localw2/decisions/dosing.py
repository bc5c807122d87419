"""Which dose and interval reach a target, in one patient or in a population."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..analysis.arguments import check_count
from ..analysis.inference.bayes import SharedPosterior
from ..analysis.posteriors import checked_posterior
from ..analysis.refitting import seeds
from ..analysis.running import Fitted, running
from ..analysis.scenarios import Cohort, cohort_of
from ..data import Doses, Stepwise, Trajectories
from ..data.clocks import last_record
from ..data.doses import dosing_span
from ..infer.result import Fit
from ..model.plates import is_occasion
from ..model.run import Values
from ..model.subjects import Data, Subjects
from .designs import BLANK, followed_by

if TYPE_CHECKING:
    from pandas import DataFrame, Series

Range = tuple[float | None, float | None]
_POINTS, _DRAWS = 97, 32
_UNLIKELY, _NEVER = 0.5, 0.01


@dataclass(frozen=True)
class Target:
    """Ranges that the last dosing interval must all keep to. None leaves an end open.

    Args:
        trough, peak: Of the lowest and the highest prediction.
        auc: Of the area under the predictions, for each ``per`` units of time.
        per: By default the area is that of one interval. For a daily one in hours, pass 24.
        channel: By default the first.
        also: Any other condition, from a `Cohort` over that interval to ``(n,)`` booleans.
    """

    trough: Range | None = None
    peak: Range | None = None
    auc: Range | None = None
    per: float | None = None
    channel: str | None = None
    also: Callable[[Cohort], Tensor] | None = None

    def __post_init__(self) -> None:
        if not (self._ranges() or self.also):
            raise ValueError("A Target needs a range, as in Target(trough=(15, 30)).")

    def _ranges(self) -> dict[str, tuple[float, float]]:
        ranges = {}
        for name in (x for x in ("trough", "peak", "auc") if getattr(self, x) is not None):
            if np.shape(given := getattr(self, name)) == (2,):
                pairs = zip(given, (-np.inf, np.inf), strict=True)
                low, high = (end if x is None else x for x, end in pairs)
                ranges[name] = low, high
            if name not in ranges or not low < high:
                raise ValueError(
                    f"{name}={given!r} must be (low, high), with None for an open end."
                )
        return ranges

    def judge(self, cohort: Cohort, interval: float) -> dict[str, float]:
        """The share that reaches it, which no unsolved subject does, and the median exposures."""
        exposures = {x: getattr(cohort, x)(channel=self.channel) for x in ("trough", "peak", "auc")}
        exposures["auc"] = exposures["auc"] * (self.per or interval) / interval
        met = ~cohort.failed & (True if self.also is None else self.also(cohort).flatten())
        for name, (low, high) in self._ranges().items():
            met = met & (exposures[name] >= low) & (exposures[name] <= high)
        shares = {"probability": met, "unsolved": cohort.failed}
        medians = {name: float(x.nanmedian()) for name, x in exposures.items()}
        return {name: float(x.double().mean()) for name, x in shares.items()} | medians


@dataclass(frozen=True, eq=False, repr=False)
class Regimens:
    """What `best_dose` and `attainment` return.

    Attributes:
        table: A row for each ``amount`` and ``interval``: the ``probability`` of the target, the
            share ``unsolved``, and the median ``trough``, ``peak`` and ``auc``.
    """

    table: "DataFrame"

    @property
    def best(self) -> "Series":
        """The row of the most probable regimen; among equals, that of the least drug."""
        table = self.table.assign(rate=self.table["amount"] / self.table["interval"])
        order = table.sort_values(
            ["probability", "rate", "interval"], ascending=[False, True, False]
        )
        return self.table.loc[order.index[0]]

    def __repr__(self) -> str:
        grid = self.table.pivot(index="amount", columns="interval", values="probability")
        head = "{amount:g} every {interval:g} reaches the target with probability {probability:.2f}"
        return f"{head.format(**self.best)}\n{grid.to_string(float_format='{:.2f}'.format)}"


def best_dose(
    fit: Fit,
    patient: Data,
    target: Target,
    amounts: Sequence[float],
    intervals: Sequence[float],
    *,
    doses: int | None = None,
    n: int = 1000,
    seed: int | None = 0,
    **route: Any,
) -> Regimens:
    """Each regimen's probability of the target in one patient, given the levels measured so far.

    Args:
        fit: A fit that has its model.
        patient: One subject, with its doses so far, its levels and its covariates.
        target: What the regimen should reach.
        amounts, intervals: Every pair of them is tried.
        doses: Judge the interval after so many doses, which follow the patient's last record.
            By default the steady state is judged.
        n: The number of draws.
        seed: Of those draws.
        route: ``compartment``, and ``duration`` or ``rate``, as for `Doses`. By default those of
            the last dose given.
    """
    check_count("n", n, 32)
    with running(fit, patient, seed) as fitted:
        if len(fitted.bound) != 1:
            raise ValueError(
                f"patient holds {len(fitted.bound)} subjects. Pass one, as in data[3], or use "
                "attainment for a population."
            )
        own = checked_posterior(fitted, n).values
        if doses is None:  # the steady state is an occasion yet to come
            own = {k: x for k, x in own.items() if not is_occasion(fitted.bound.plain.nodes[k])}
        table = _regimens(fitted, own, n, target, (amounts, intervals), doses, route, None)
    return _judged(table, target)


def attainment(
    fit: Fit | SharedPosterior,
    design: Data,
    target: Target,
    amounts: Sequence[float],
    intervals: Sequence[float],
    *,
    doses: int | None = None,
    per: str | None = None,
    n: int = 2000,
    seed: int | None = 0,
    **route: Any,
) -> Regimens:
    """Each regimen's probability of the target in new subjects with the design's covariates.

    The design's own times and doses are replaced, and a covariate that changes keeps its first
    value. ``per`` names a covariate that multiplies the amounts, as for doses by weight. With a
    `posterior` for the fit, the table has the mean over 32 of its draws, and the probability's 90%
    interval from ``low`` to ``high``. The other arguments are those of `best_dose`.
    """
    check_count("n", n, 32)
    tables, seed = [], seeds(None, 1)[0] if seed is None else seed
    for drawn_fit in fit.fits[:_DRAWS] if isinstance(fit, SharedPosterior) else [fit]:
        with running(drawn_fit, design, seed, design=True) as fitted:
            count, grid = len(fitted.bound), (amounts, intervals)
            copies = -(-n // count)
            drawn = fitted.own(torch.arange(count), copies).values
            own = {name: x.unflatten(0, (copies, count)) for name, x in drawn.items()}
            tables.append(
                _regimens(fitted, own, copies * count, target, grid, doses, route, per or "")
            )
    if len(tables) == 1:
        return _judged(tables[0], target)
    low, high = np.quantile([x["probability"] for x in tables], [0.05, 0.95], 0, method="weibull")
    mean = sum(tables[1:], tables[0]) / len(tables)
    return _judged(mean.assign(**tables[0][["amount", "interval"]], low=low, high=high), target)


def _regimens(
    fitted: Fitted,
    own: Values,
    n: int,
    target: Target,
    grid: tuple[Sequence[float], Sequence[float]],
    doses: int | None,
    route: dict[str, Any],
    per: str | None,
) -> "DataFrame":
    """``per`` is None for a patient, whose history the regimen follows."""
    import pandas as pd

    subjects: Subjects = fitted.bound.subjects
    if not isinstance(target, Target) or (data := subjects.table) is None:
        raise TypeError("The subjects must be Trajectories, and target a Target(trough=(5, 10)).")
    if doses is not None:
        check_count("doses", doses, 1)
    amounts, intervals = (np.unique(np.asarray(x, dtype=float)) for x in grid)
    if not all(len(x) and (x > 0).all() and np.isfinite(x).all() for x in (amounts, intervals)):
        raise ValueError(f"amounts and intervals must be positive numbers, but got {grid}.")
    route, rows = _route(data, route), []
    scale = data.covariates[per][:, None] if per else 1.0
    for amount, interval in product(amounts.tolist(), intervals.tolist()):
        design = _design(data, amount * scale, interval, doses, route, history=per is None)
        cohort = cohort_of(fitted.under(subjects.with_table(design)), n, own)
        rows.append({"amount": amount, "interval": interval} | target.judge(cohort, interval))
    return pd.DataFrame(rows)


def _route(data: Trajectories, given: dict[str, Any]) -> dict[str, Any]:
    if unknown := [name for name in given if name not in ("compartment", "duration", "rate")]:
        raise TypeError(f"Unknown arguments {unknown}. A route has compartment, duration or rate.")
    if (doses := data.doses) is None or not (dosed := torch.atleast_2d(doses.amounts > 0)).any():
        return given
    ends = (doses.times + doses.additional * doses.interval).expand_as(dosed)
    last = ends.masked_fill(~dosed, -np.inf).argsort(stable=True)[:, -1:]
    # A subject who has had no dose takes the route of the last one who has.
    rows = torch.arange(len(dosed)).to(last).where(dosed.any(1), dosed.any(1).nonzero()[-1])
    amount, rate, compartment = (
        x.expand_as(dosed).gather(1, last)[rows]
        for x in (doses.amounts, doses.rate, doses.compartment)
    )
    pace = {"duration": torch.where(rate > 0, amount / rate, 0.0), "rate": rate.clamp(max=0)}
    route = {"compartment": compartment} | ({} if given.keys() & pace.keys() else pace)
    return {name: x[0] if (x == x[0]).all() else x for name, x in route.items()} | given


def _design(
    data: Trajectories,
    amount: Any,
    interval: float,
    doses: int | None,
    route: dict[str, Any],
    history: bool,
) -> Trajectories:
    """The last interval of a regimen, most closely sampled where a peak may be."""
    start, earlier = 0.0, data.doses if history and doses else None
    if history:
        start = float(last_record(data))
        if data.doses is not None and float(dosing_span(data.doses)[1]) == start:
            start += interval  # the next dose is not due at once
    repeats = (doses or 1) - 1
    regimen = Doses(
        start, amount, additional=repeats, interval=interval, steady_state=not doses, **route
    )
    regimen = regimen if earlier is None else followed_by(earlier, regimen, len(data))
    times = torch.tensor(start + (repeats + np.linspace(0, 1, _POINTS) ** 2) * interval)
    kept: dict[str, Any] = {"start": data.start} if earlier else {"start": start, "occasion": None}
    if not earlier:  # a patient's covariates are the latest, and a new subject's the first
        kept["varying"] = {name: _held(x, -1 if history else 0) for name, x in data.varying.items()}
    return data.replace(times=times, doses=regimen, **BLANK, **kept)


def _held(covariate: Stepwise, index: int) -> Stepwise:
    return Stepwise(covariate.times[..., index, None], covariate.values[..., index, None])


def _judged(table: "DataFrame", target: Target) -> Regimens:
    best = Regimens(table).best
    if table["unsolved"].min() == 1:
        raise ValueError(
            "No regimen could be solved. If a state only accumulates, there is no steady state: "
            "pass the number of doses, as in doses=10."
        )
    if table["amount"].nunique() > 1 and (table.groupby("interval")["auc"].nunique() == 1).all():
        raise ValueError(
            "The predictions do not change with the dose. Give the solver doses=data.doses."
        )
    if unsolved := best["unsolved"]:
        message = f"{unsolved:.1%} of the draws could not be solved"
        warnings.warn(f"{message}, and count as missing the target.", stacklevel=3)
    if best["probability"] < _UNLIKELY:
        names = [name for name in ("trough", "peak", "auc") if getattr(target, name) is not None]
        spans = "".join(
            f" Their median {x} runs from {table[x].min():.3g} to {table[x].max():.3g}."
            for x in names
        )
        message = (
            f"No dose reaches the target reliably: the best of these regimens does with a "
            f"probability of {best['probability']:.2f}.{spans} Try other amounts and intervals, or "
            "a wider target."
        )
        if best["probability"] < _NEVER:
            raise ValueError(message)
        warnings.warn(message, stacklevel=3)
    return Regimens(table)
