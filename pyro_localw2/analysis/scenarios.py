"""What the fitted population would do under another design."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from math import inf, isnan
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data import Trajectories
from ..data.clocks import origins, own_occasions, restarts, without_later_periods
from ..data.doses import unroll
from ..data.stated import as_written
from ..infer.result import Fit
from ..model.run import Run, Values
from ..model.study import join
from ..model.subjects import Data
from ..population.intervals import check_level, interval_of
from .arguments import check_count, choose
from .inference.bayes import SharedPosterior
from .refitting import seeds
from .running import Fitted, fit_of, running, subjects_of
from .times import reported_times
from .uncertainty import Bootstrap
from .windows import Curves, Exposure, OnlyAtItsTimes, joined, on_the_grid


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """Simulated subjects. No limit of quantification or stopping rule is applied to them.

    Attributes:
        values: ``(n, T, D)`` measurements, with noise. NaN for a subject that ``failed``.
        predictions: The same without measurement noise.
        channels: The names along their last axis.
        parameters: Each per-subject site, deterministic ones too, ``(n, ...)``.
        rows: ``(n,)``, the subject of the design that each one follows.
        failed: ``(n,)``, true where the solver gave up or the result is not finite.
        times: ``(n, T)``, on the clock of the design's table.
    """

    values: Tensor
    predictions: Tensor
    channels: tuple[str, ...]
    parameters: dict[str, Tensor]
    rows: Tensor
    failed: Tensor
    times: Tensor
    _curves: Curves | None = None
    _design: Trajectories | None = None
    _windows: dict[Any, Exposure] = field(default_factory=dict)
    _parts: tuple["Cohort", ...] = ()
    """Of one whose subjects follow several draws of a posterior."""

    def auc(
        self,
        start: float | None = None,
        end: float | None = None,
        channel: str | None = None,
        occasion: Any = None,
    ) -> Tensor:
        """``(n,)`` areas under the predictions, by default over the span of the design's times.

        The model is solved again over the window, so the design's times do not matter. A dose at
        ``start`` counts, and one at ``end`` does not; ``end=math.inf`` follows the curve until it
        has vanished. The channel is by default the first. Where the clock restarts, name the
        ``occasion``. An SDE's path, or a model that only runs at the design's times, is joined by
        straight lines between those.
        """
        return self._exposure(start, end, channel, occasion).auc

    def peak(
        self,
        start: float | None = None,
        end: float | None = None,
        channel: str | None = None,
        occasion: Any = None,
    ) -> Tensor:
        """``(n,)`` highest predictions in a window, which is as for `auc`."""
        return self._exposure(start, end, channel, occasion).peak

    def trough(
        self,
        start: float | None = None,
        end: float | None = None,
        channel: str | None = None,
        occasion: Any = None,
    ) -> Tensor:
        """``(n,)`` lowest predictions in a window, which is as for `auc`."""
        return self._exposure(start, end, channel, occasion).trough

    def _exposure(
        self, start: float | None, end: float | None, channel: str | None, occasion: Any
    ) -> Exposure:
        if self._parts:
            parts = (x._exposure(start, end, channel, occasion) for x in self._parts)  # noqa: SLF001
            return Exposure(*map(torch.cat, zip(*parts, strict=True)))
        start, end = (None if x in (None, -inf) else float(x) for x in (start, end))
        if start == inf or any(x is not None and isnan(x) for x in (start, end)):
            raise ValueError(
                f"start={start} and end={end} must be times, or None for the design's."
            )
        key = start, end, choose(self.channels, channel, "channel")[0], occasion
        if key not in self._windows:
            periods = self._periods(occasion, whole=key[:2] == (None, None))
            exposure = joined([self._within(*key[:3], period) for period in periods])
            self._windows[key] = Exposure(
                *(x.to(self.predictions).masked_fill(self.failed, torch.nan) for x in exposure)
            )
        return Exposure(*(x.clone() for x in self._windows[key]))

    def _periods(self, occasion: Any, whole: bool) -> list[Tensor | None]:
        """For each run of the clock that is asked for, which of the design's times belong to it."""
        design = self._design
        if occasion is None and not restarts(design):
            return [None]
        labels = None if design is None else own_occasions(design)
        known = [] if labels is None else np.unique(labels).tolist()
        if design is None or (occasion not in known and not (occasion is None and whole)):
            raise ValueError(
                f"occasion={occasion!r} must be one of the design's, {known}. Where the clock "
                "restarts, a window needs one."
            )
        if occasion is not None:
            return [torch.from_numpy(labels == occasion)]
        return [origins(design) == x for x in origins(design).unique()]

    def _within(
        self, start: float | None, end: float | None, channel: int, period: Tensor | None
    ) -> Exposure:
        design, curves = self._design, self._curves
        known = self.predictions[..., channel].cpu().double()
        if design is None or design.times.shape[-1] != known.shape[1]:
            design, times, rows = None, self.times.cpu(), torch.arange(len(known))
        else:
            times, rows = as_written(design.times).expand(len(design), -1), self.rows.cpu()
        chosen = torch.ones_like(times, dtype=torch.bool) if period is None else period
        first, last = times.where(chosen, inf).amin(1), times.where(chosen, -inf).amax(1)
        absent = ~chosen.any(1)
        first, last = (x.where(~absent, times[:, 0]) for x in (first, last))
        origin = torch.zeros_like(first)
        if design is not None:
            origin = origins(design, last[:, None].to(design.times))[:, 0]
        low = first if start is None else origin + start
        high = last if end is None else origin + end
        window = " ".join(f"{k} {x:g}" for k, x in (("from", start), ("to", end)) if x is not None)
        if (low > high).any():
            raise ValueError(f"The design has no time {window}. Give both ends, in order.")
        outside, exposure = ((low < first) | (high > last)).any(), None
        moves = (high > low).any() | (low != first).any()
        if design and curves and moves and not curves.fitted.bound.plain.stochastic:
            column = curves.fitted.study().channels[1][channel]
            with suppress(OnlyAtItsTimes):
                earlier = known.where((times <= last[:, None])[rows], torch.nan)
                until_then = without_later_periods(design, last)
                exposure = curves.exposure(until_then, column, low, high, earlier)
        if exposure is None and outside:
            raise ValueError(
                f"The window {window} is not within the design's times, and this "
                "model gives no curve beyond them. Give the design times that span it."
            )
        if exposure is None and design and end is not None and _dosed_at(design, high, low):
            raise ValueError(
                f"The prediction at {end:g} has a dose that the window leaves out, and there is no "
                "curve to take the one before it from. Give the doses observed_first=True."
            )
        exposure = exposure or on_the_grid(times[rows], known, low[rows], high[rows])
        return Exposure(*(x.masked_fill(absent[rows], torch.nan) for x in exposure))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_curves": None}  # a model may not be picklable

    def __repr__(self) -> str:
        subjects, times, _ = self.values.shape
        failed = int(self.failed.sum())
        return f"Cohort({subjects} subjects, {times} times, {self.channels}, {failed} failed)"


class Probability(NamedTuple):
    """The share of subjects with an event, counting those ``unsolved`` as having it.

    ``low`` and ``high`` are NaN for a plain fit. ``low`` counts no unsolved draw, so the
    interval holds whichever way they would have gone.
    """

    estimate: float
    low: float
    high: float
    unsolved: float


def simulate(
    fit: Fit | SharedPosterior, design: Data, n: int | None = None, *, seed: int | None = None
) -> Cohort:
    """New subjects from the fitted population, at the design's times, doses and covariates.

    Args:
        fit: A fit that has its model. With a `posterior`, runs of subjects follow its draws.
        design: `Trajectories`, which need no values, or a tuple of the model's arguments.
        n: How many subjects. They take the design's in turn; by default there is one for each.
        seed: Makes the result repeatable.
    """
    cohort = (_in_doubt if isinstance(fit, SharedPosterior) else _cohort)(fit, design, n, seed)
    if cohort.failed.any():
        warnings.warn(
            f"{int(cohort.failed.sum())} of {len(cohort.failed)} subjects could not be solved, and "
            "their values are NaN. They are usually the extreme ones: see cohort.failed.",
            stacklevel=2,
        )
    return cohort


def probability(
    fit: Fit | Bootstrap | SharedPosterior,
    design: Data,
    event: Callable[[Cohort], Tensor],
    n: int = 10_000,
    *,
    level: float = 0.9,
    seed: int | None = None,
) -> Probability:
    """The probability that a new subject has an event under this design.

    Args:
        fit: A `Bootstrap` or a `posterior` gives an interval too; a `Fit` only the estimate.
        design: As for `simulate`.
        event: From a `Cohort` to ``(n,)`` booleans. State the adverse outcome, since a draw that
            cannot be solved counts as having it.
        n: How many subjects to simulate, for the fit and for each refit.
        level: Of the interval.
        seed: Makes the result repeatable.
    """
    check_count("n", n, 1)
    check_level(level)
    if isinstance(fit, SharedPosterior):
        same = seeds(seed, 1)[0]  # or the interval would have the simulations' error in it too
        shares = np.array([_counts(_cohort(x, design, n, same), event) for x in fit.fits]) / n
        least, most = shares[:, 0], shares.sum(1)
        _warn(most.mean(), shares[:, 1].mean(), fit.fits[0])
        ends = np.quantile(least, (1 - level) / 2), np.quantile(most, (1 + level) / 2)
        return Probability(*map(float, (most.mean(), *ends, shares[:, 1].mean())))
    fits = [fit.fit, *fit.refits] if isinstance(fit, Bootstrap) else [fit_of(fit, design)]
    counts = [
        _counts(_cohort(x, design, n, s), event)
        for x, s in zip(fits, seeds(seed, len(fits)), strict=True)
    ]
    (sure, unsolved), subjects = counts[0], fits[0].subjects
    estimate = (sure + unsolved) / n
    _warn(estimate, unsolved / n, fits[0])
    if len(fits) == 1:
        return Probability(estimate, torch.nan, torch.nan, unsolved / n)
    bounds = []
    for weight in (0, 1):
        first, *others = ((x + weight * y + 0.5) / (n + 1) for x, y in counts)
        bounds.append(interval_of(first, others, subjects, level, "logit"))
    low, high = min(bounds[0].low, sure / n), max(bounds[1].high, estimate)
    return Probability(estimate, low, high, unsolved / n)


def _in_doubt(posterior: Any, design: Data, n: int | None, seed: int | None) -> Cohort:
    given = subjects_of(posterior.fits[0], design)
    check_count("n", n := given.count if n is None else n, 1)
    rows, count = torch.arange(n) % given.count, min(n, len(posterior.fits))
    runs = zip(posterior.fits, rows.tensor_split(count), seeds(seed, count), strict=False)
    parts = [_cohort(fit, given.take(some), None, draw_seed) for fit, some, draw_seed in runs]
    names = "values", "predictions", "failed", "times"
    whole: dict[str, Any] = {k: torch.cat([getattr(x, k) for x in parts]) for k in names}
    sites = {k: torch.cat([x.parameters[k] for x in parts]) for k in parts[0].parameters}
    return Cohort(
        **whole, channels=parts[0].channels, parameters=sites, rows=rows, _parts=(*parts,)
    )


def _cohort(fit: Any, design: Data, n: int | None, seed: int | None) -> Cohort:
    if n is not None:
        check_count("n", n, 1)
    if isinstance(design, Trajectories):
        with suppress(RuntimeError):  # torch copies no tensor that is part of a graph
            design = deepcopy(design)  # a window is solved later, when this may have been changed
    with running(fit, design, seed, design=True) as fitted:
        return cohort_of(fitted, n or len(fitted.bound))


def cohort_of(fitted: Fitted, n: int, own: Values | None = None) -> Cohort:
    """``n`` subjects who take the design's in turn, by default with the population's values."""
    count = len(fitted.bound)
    rows, read = torch.arange(n) % count, partial(outcomes_of, fitted)
    outcomes = (fitted if n >= count else fitted.on(rows)).map(read, -(-n // count), own)
    return as_cohort(fitted, outcomes, rows)


def outcomes_of(fitted: Fitted, run: Run) -> Values:
    followers = (x for x in run.nodes.values() if x.get("infer", {}).get("decentred"))
    values = {x["name"]: run.value_of(x) for x in followers} | fitted.bound.own_values(run)
    sites = {f"site {name}": x for name, x in values.items()}
    return run.outcomes() | sites | {"mean": run.moment("mean")}


def as_cohort(fitted: Fitted, outcomes: Values, rows: Tensor) -> Cohort:
    """From the outcomes of runs whose subjects, copy after copy, follow these of the design."""
    study = fitted.study()
    channels, order = study.channels
    outcomes = {name: x.flatten(0, 1)[: len(rows)] for name, x in outcomes.items()}
    real = join([torch.ones_like(site.simulated[0, :1]) for site in study.sites]).bool()
    failed = outcomes["failed"] | (real & ~outcomes["values"].isfinite()).flatten(1).any(1)
    blank = failed[:, None, None] | ~real
    values = outcomes["values"].masked_fill(blank, torch.nan)[..., order]
    means = outcomes["mean"].masked_fill(blank, torch.nan)[..., order]
    sites = {k.removeprefix("site "): x for k, x in outcomes.items() if k.startswith("site ")}
    times = reported_times(study)[..., 0][rows].to(values.device)
    latent = {x["name"]: sites[x["name"]] for x in fitted.bound.plain.latent(per_subject=True)}
    again = Curves(fitted, rows, latent), fitted.bound.subjects.table
    return Cohort(values, means, channels, sites, rows, failed, times, *again)


def _dosed_at(design: Trajectories, end: Tensor, start: Tensor) -> bool:
    """Whether some window's last prediction comes just after a dose."""
    if design.doses is None:
        return False
    events = unroll(design.doses.to("cpu"), float(end.max()) * (1 + 1e-6))
    seen = (events.amounts > 0) & (events.rate == 0) & ~events.observed_first
    at_end = torch.isclose(events.times, end[:, None], 1e-6) & (end > start)[:, None]
    return bool((seen & at_end).any())


def _counts(cohort: Cohort, event: Callable[[Cohort], Tensor]) -> tuple[int, int]:
    """The solved subjects that have the event, and the unsolved ones."""
    happened, failed = torch.as_tensor(event(cohort)), cohort.failed
    if happened.dtype != torch.bool or happened.squeeze().shape != failed.squeeze().shape:
        raise ValueError(
            f"event returned {happened.dtype} of shape {tuple(happened.shape)}, and must return "
            f"one boolean for each of the {len(failed)} subjects, as in "
            "lambda cohort: cohort.predictions[:, -1, 0] < 10."
        )
    return int((happened.flatten().to(failed.device) & ~failed).sum()), int(failed.sum())


def _warn(estimate: float, unsolved: float, fit: Fit) -> None:
    subjects = round(fit.subjects + fit.known.subjects)
    if unsolved:
        warnings.warn(
            f"{unsolved:.2%} of the draws could not be solved, and count as having the event. If "
            "the event is a good outcome, ask for its opposite.",
            stacklevel=3,
        )
    if min(estimate, 1 - estimate) < 1 / subjects and not fit.known.stated:
        warnings.warn(
            f"A probability of {estimate:.4g} is extrapolation: a study of {subjects} subjects "
            f"says little of outcomes rarer than 1 in {subjects}. It rests on the tails that the "
            "guide assumes, and its interval does too.",
            stacklevel=3,
        )
