"""Confidence intervals, from refits to resampled subjects."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..data import Trajectories
from ..infer.levels.models import refuse_upper_level
from ..infer.result import Fit
from ..model.subjects import Data
from ..population.intervals import Interval, Scale, check_level, interval_of
from ..population.learned import Covariates, positive_labels
from .arguments import check_count
from .refitting import WARM_STEPS, Refit, in_parallel, seeds
from .replicates import Replicates
from .running import running

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """What `bootstrap` returns: the original ``fit``, and its ``refits`` to resampled subjects.

    A conditional population is taken at the study's own covariates, unless others are given.
    """

    fit: Fit
    refits: list[Fit]
    _study: Trajectories | None

    def summary(self, level: float = 0.9, *, covariates: Covariates = None) -> "DataFrame":
        """The ``estimate``, ``low`` and ``high`` of each statistic, by site and statistic.

        A shared site has its ``value``, and a discrete one each class's ``share``. The others
        have a ``median``, an ``sd``, an ``sd_log`` if positive, and a ``correlation`` for each
        pair. The interval of an SD is corrected for bias on the log scale.
        """
        import pandas as pd

        check_level(level)
        draws = [self._sample(fit, covariates) for fit in (self.fit, *self.refits)]
        learned, logs = self.fit.learned, positive_labels(*draws)
        pairs = zip((self.fit, *self.refits), draws, strict=True)
        first, *others = (fit.learned.statistics(values, logs) for fit, values in pairs)
        rows = {}
        for (label, statistic), estimate in first.items():
            scale = learned.scale_of((label, statistic))
            replicates = [x[label, statistic] for x in others]
            rows[label, statistic] = interval_of(
                estimate, replicates, self.fit.subjects, level, scale, statistic.startswith("sd")
            )
        index = pd.MultiIndex.from_tuples(list(rows), names=["site", "statistic"])
        return pd.DataFrame(list(rows.values()), index=index)

    def interval(
        self,
        statistic: Callable[[dict[str, Tensor]], Tensor | float],
        level: float = 0.9,
        *,
        scale: Scale = "linear",
        debias: bool = False,
        covariates: Covariates = None,
    ) -> Interval:
        """The interval of any function of the population.

        Args:
            statistic: From 20,000 draws, as `Fit.sample` gives them, to one number.
            level: The share of studies in which the interval should hold the truth.
            scale: Where the interval is symmetric: ``"linear"``, ``"log"`` for a positive
                quantity, ``"logit"`` for a share, or ``"correlation"``.
            debias: Whether to correct for the bias that the refits show, as a spread needs.
            covariates: As for `Fit.sample`.
        """
        check_level(level)
        values = [statistic(self._sample(fit, covariates)) for fit in (self.fit, *self.refits)]
        if (size := torch.as_tensor(values[0]).numel()) != 1:
            raise ValueError(
                f"statistic returned {size} numbers. It must reduce the draws to one, as in "
                "lambda draws: draws['k'].median()."
            )
        estimate, *others = map(float, values)
        interval = interval_of(estimate, others, self.fit.subjects, level, scale, debias)
        if np.isnan(interval.low):
            raise ValueError(
                f"statistic gave {estimate:g} for the fit and {np.min(others):g} to "
                f"{np.max(others):g} for the refits, which are not all finite on "
                f"scale={scale!r}. Choose another scale, or keep the statistic finite."
            )
        return interval

    def __repr__(self) -> str:
        return f"{self._headline()}\n{self.summary().to_string()}"

    def _repr_html_(self) -> str:
        return f"<p>{self._headline()}</p>{self.summary().to_html(float_format='{:.4g}'.format)}"

    def _headline(self) -> str:
        return f"90% intervals from {len(self.refits)} refits to {self.fit.subjects} subjects"

    def _sample(self, fit: Fit, covariates: Covariates) -> dict[str, Tensor]:
        return fit.learned.typical(covariates or self._study)


def bootstrap(
    fit: Fit,
    data: Data,
    n: int = 40,
    *,
    steps: int = WARM_STEPS,
    loss: Any = None,
    seed: int | None = None,
    n_jobs: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Bootstrap:
    """Resample the subjects ``n`` times, and refit to each sample starting from ``fit``.

    Args:
        fit: A fit that has its model.
        data: The subjects that were fitted, or a tuple of the model's arguments.
        n: The number of refits. Fewer give wider intervals, and not overconfident ones.
        steps: The length of a refit's transport, which a shape with a density does not need.
        loss: By default the fit's own, or ``LocalW2Loss()`` for a loaded fit.
        seed: Makes the result repeatable, whatever the number of workers.
        n_jobs: Worker processes, as for joblib, whose ``parallel_config`` also applies.
        checkpoint: A folder that keeps each finished refit. The same call resumes from it, and
            one with a larger ``n`` adds to it.
        progress: Whether to show a progress bar.
    """
    from joblib import delayed

    check_count("n", n, 3)
    check_count("steps", steps, 1)
    with running(fit, data, 0) as fitted:
        fit, subjects, same = fitted.fit, fitted.bound.subjects, fitted.is_the_study()
    if subjects.count != fit.subjects:
        raise ValueError(
            f"The fit is of {fit.subjects} subjects, but data has {subjects.count}. Pass the data "
            "that was fitted."
        )
    if not same:
        raise ValueError("The fit is of other measurements or designs than these. Fit them first.")
    refuse_upper_level(fit.model, "bootstrap")
    refit = Refit.of(fit, subjects, loss)
    folder = None
    if checkpoint is not None:
        folder = Replicates(Path(checkpoint).expanduser(), refit, steps, seed)
    done = {} if folder is None else folder.finished(n)
    numbered = enumerate(seeds(seed if folder is None else folder.seed, n))
    tasks = [delayed(_replicate)(refit, i, steps, x) for i, x in numbered if i not in done]
    for index, result in in_parallel(tasks, n_jobs, "Bootstrap", progress):
        done[index] = result
        if folder is not None:
            folder.keep(index, result)
    refits = [replace(done[index], model=fit.model, kwargs=fit.kwargs) for index in range(n)]
    return Bootstrap(fit, refits, subjects.table)


def _replicate(refit: Refit, index: int, steps: int, seed: int) -> tuple[int, Fit]:
    count, generator = refit.subjects.count, np.random.default_rng(seed)
    return index, refit.warm(torch.from_numpy(generator.integers(count, size=count)), steps, seed)
