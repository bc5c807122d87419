"""Is the loss larger than it would be if the fitted model had made the data?"""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._process import seeded
from ...data import Trajectories
from ...infer.losses.objective import SimulationLoss
from ...infer.notices import Notices
from ...infer.result import Fit
from ...model.observations import Observation
from ...model.run import Simulation
from ...model.study import Study, before_stop
from ...model.subjects import Data, Subjects
from ...transport.residuals import hold_after
from ..arguments import check_count
from ..refitting import WARM_STEPS, Refit, in_parallel, loss_of, seeds
from ..running import Fitted, running
from .survival import survival_curves

_EVALUATIONS = 8
_PILOTS = 128
_PILOT_VALUES = 4_000_000
_SPARES = 8


@dataclass(frozen=True, eq=False, repr=False)
class GoodnessOfFit:
    """The data's ``loss``, the ``(n,)`` losses of simulated studies in ``null``, and a p-value."""

    loss: float
    null: Tensor

    @property
    def p_value(self) -> float:
        """The share of studies, the real one included, that fit as badly or worse."""
        return (1 + int((~(self.null < self.loss)).sum())) / (1 + len(self.null))

    def __repr__(self) -> str:
        return (
            f"GoodnessOfFit(p_value={self.p_value:.3g}, loss={self.loss:.3g}, "
            f"null={self.null.mean():.3g} ± {self.null.std():.2g} in {len(self.null)} studies)"
        )


def goodness_of_fit(
    fit: Fit,
    data: Data,
    n: int = 99,
    *,
    refit: bool = False,
    steps: int = WARM_STEPS,
    loss: Any = None,
    seed: int | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> GoodnessOfFit:
    """Rank the loss of the data among those of ``n`` studies simulated from the fit.

    A fit is closer to its own data than to a fresh study. So without ``refit`` the p-value is
    exact for held-out subjects, and conservative for the fitted ones: a small one stands, and a
    large one proves less than it seems to. With ``refit``, each simulated study is fitted too,
    from a warm start, which gives it the same advantage. The rest is as for `bootstrap`. Where
    only events are observed, the loss is the Kaplan-Meier curve's distance from the mean one.
    """
    from joblib import delayed

    check_count("n", n, 1)
    check_count("steps", steps, 1)
    judges_seed, *study_seeds = seeds(seed, n + 1)
    with running(fit, data, study_seeds[0]) as fitted:
        loss, subjects = loss_of(fitted.fit, loss), fitted.bound.subjects
        if events := _only_events(fitted, refit):
            return _of_events(fitted, events, n)
        judge = _Judge(fitted, loss, judges_seed)
        observed = judge(judge.as_recorded())
        if not refit:
            null = [judge(_as_study(judge.study, *judge.null_study())) for _ in range(n)]
            return GoodnessOfFit(observed, torch.tensor(null))
        job = Refit.of(fitted.fit, subjects, loss)
        studies = [_as_data(subjects, judge.study, *judge.null_study()) for _ in range(n)]
    pairs = enumerate(zip(studies, study_seeds, strict=True))
    tasks = [delayed(_refitted)(replace(job, subjects=x), i, steps, s) for i, (x, s) in pairs]
    results = sorted(in_parallel(tasks, n_jobs, "Refits", progress))
    return GoodnessOfFit(observed, torch.tensor([value for _, value in results]))


def _only_events(fitted: Fitted, refit: bool) -> list[Observation]:
    sites = [x for x in fitted.bound.plain.sites if x.measured.any()]
    if any(x.mask.any() for x in sites):
        return []
    if not (events := [x for x in sites if x.is_event]):
        raise ValueError(
            "These data have nothing that a simulation can be compared with. Pass several "
            "subjects, whose outcome the model can draw."
        )
    if refit:
        raise ValueError("refit=True needs a measurement beside the events. Leave it out.")
    return events


def _of_events(fitted: Fitted, sites: list[Observation], n: int) -> GoodnessOfFit:
    strata = np.zeros(len(fitted.bound))
    curves = np.hstack([x for site in sites for *_, x in survival_curves(fitted, site, strata, n)])
    losses = np.square((curves - curves.mean(0)) / curves.std(0).clip(1e-3)).mean(1)
    return GoodnessOfFit(float(losses[0]), torch.from_numpy(losses[1:]))


def _refitted(job: Refit, index: int, steps: int, seed: int) -> tuple[int, float]:
    fit = replace(job.warm(torch.arange(job.subjects.count), steps, seed), model=job.fit.model)
    with job.session(seed + 1), running(fit, job.subjects.args, None) as fitted:
        judge = _Judge(fitted, job.loss, seed)
        return index, judge(judge.as_recorded())


class _Judge:
    """The loss of any study against the same simulations, so that only the studies differ."""

    def __init__(self, fitted: Fitted, loss: Any, seed: int) -> None:
        if not isinstance(loss, SimulationLoss):
            raise TypeError(
                f"{type(loss).__name__} does not compare simulations. Pass loss=LocalW2Loss()."
            )
        self.fitted, self.loss, self.seed = fitted, loss, seed
        self.study = fitted.study(loss.times, loss.context)
        self.pilots = self._simulate(max(4, min(_PILOTS, _PILOT_VALUES // self.study.mask.numel())))
        self.references = [self._simulate(loss.simulations) for _ in range(_EVALUATIONS)]

    def __call__(self, study: Study) -> float:
        with seeded(self.seed):
            measure = self.loss.measure(study, lambda _: self.pilots, None, Notices())
            values = [float(measure(reference).value) for reference in self.references]
        return sum(values) / len(values)

    def as_recorded(self) -> Study:
        """The data, with the same loss of detail as a simulation has."""
        return _as_study(self.study, self.study.censored(self.study.observed), self.study.last)

    def null_study(self) -> tuple[Tensor, Tensor | None]:
        """Values and stops of a new study. A real subject was solved, so failures are redrawn."""
        study = self._simulate(1)
        if study.failed.any():
            spares = self._simulate(_SPARES)
            if spares.failed.all(0)[study.failed[0]].any():
                raise ValueError(
                    f"The solver failed on {_SPARES + 1} draws in a row for one subject, so the "
                    "fit cannot simulate this study. Narrow the priors or check the model."
                )
            index = spares.failed.int().argmin(0), torch.arange(len(self.study))
            redrawn = study.failed[..., None, None]
            study.values.copy_(torch.where(redrawn, spares.values[index], study.values))
            if study.last is not None and spares.last is not None:
                study.last.copy_(torch.where(redrawn, spares.last[index], study.last))
        return study.censored(self.study)[0], None if study.last is None else study.last[0]

    def _simulate(self, count: int) -> Simulation:
        return self.fitted.replicate(count)[0]


def _as_study(study: Study, values: Tensor, last: Tensor | None) -> Study:
    twin = copy(study)
    # Both are cached properties, so the twin keeps the design and all that follows from it.
    vars(twin).update(observed=torch.where(study.mask, hold_after(values, last), 0.0), last=last)
    return twin


def _as_data(subjects: Subjects, study: Study, values: Tensor, last: Tensor | None) -> Subjects:
    table = subjects.table
    tables = sum(isinstance(arg, Trajectories) for arg in subjects.args)
    if table is None or table.values is None or tables > 1 or not all(x.data for x in study.sites):
        raise ValueError(
            "refit=True hands simulated studies to the model, which needs one Trajectories among "
            "its arguments and observe at each observed site. Leave refit out for this model."
        )
    columns = [table.channels.index(name) for site in study.sites for name in site.channels]
    recorded = table.values.clone()
    seen = study.mask & before_stop(study.mask, last)
    recorded[..., columns] = torch.where(seen, values, torch.nan).to(recorded)
    lower, upper, limit = (
        torch.full_like(recorded, none) if x is None else x.clone()
        for x, none in ((table.lower, -torch.inf), (table.upper, torch.inf), (None, torch.nan))
    )
    for column, intervals in study.intervals.items():
        (inside, index), channel = intervals.place(values[..., column]), (..., columns[column])
        low, high = intervals.low[index], intervals.high[index]
        lower[channel] = high.where(inside & high.isfinite(), -torch.inf)
        upper[channel] = low.where(inside & high.isinf(), torch.inf)
        limit[channel] = low.where(inside & high.isfinite(), torch.nan)
    limits = {"lower": lower, "upper": upper, "limit": limit} if table.limit is not None else {}
    return subjects.with_table(table.replace(values=recorded, **limits))
