"""Fit the same model, guide and loss again to other subjects, in this process or another."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from .._process import ONE_AT_A_TIME, progress_bar, seeded
from ..infer.batches import Batches
from ..infer.guide import only_populations, population_guides
from ..infer.loading import rebuild_guide
from ..infer.losses.local import LocalW2Loss
from ..infer.notices import Notice
from ..infer.result import Fit
from ..infer.stages import Plan, run_stages
from ..infer.training import LEARNING_RATE, Task
from ..model.params import scoped_params
from ..model.subjects import Subjects
from .running import running

WARM_STEPS = 150


def loss_of(fit: Fit, loss: Any) -> Any:
    """A fresh copy of ``loss``, else of the fit's; a saved file has none, so else the default."""
    return deepcopy(next(x for x in (loss, fit.loss, LocalW2Loss()) if x is not None))


def whole(fit: Fit) -> Fit:
    """`fit` answers Ctrl-C with the fit so far, which must not pass for a whole refit."""
    if any(isinstance(x, Notice) and x.kind == "interrupted" for x in fit.notices):
        raise KeyboardInterrupt
    return fit


def _portable(fit: Fit) -> Fit:
    """The fit without what it remembers of its data, to send to another process."""
    return replace(fit, guide=None, loss=None)


@dataclass(frozen=True)
class Refit:
    """All that a worker needs, and nothing that cannot be pickled."""

    fit: Fit
    subjects: Subjects
    loss: Any
    dtype: torch.dtype

    @staticmethod
    def of(fit: Fit, subjects: Subjects, loss: Any) -> "Refit":
        if fit.guide is not None and not only_populations(fit.guide):
            raise ValueError(
                "This fit's guide has a part that is not a population guide, and so cannot be "
                "made again. Let AutoSNN or AutoGaussianPopulation hold the shared sites too."
            )
        return Refit(_portable(fit), subjects, loss_of(fit, loss), torch.get_default_dtype())

    def warm(self, rows: Tensor, steps: int, seed: int) -> Fit:
        """Start from the fitted population and params, and keep its shape."""
        with self.session(seed):
            guide = rebuild_guide(self.fit.learned, self.fit.model)
            for population in (part.population for part in population_guides(guide)):
                # Correlations that BIC left out are in doubt too.
                if (shape := population.shape) and population.options.get("correlated", True):
                    population.set_shape(shape.with_form(replace(shape.form, correlated=True)))
            return self._train(guide, rows, steps, warm=True)

    def cold(self, rows: Tensor, steps: int | None) -> Fit:
        """Start from the priors, inside a `session`."""
        guide = rebuild_guide(self.fit.learned, self.fit.model, fresh=True)
        return self._train(guide, rows, steps, warm=False)

    @contextmanager
    def session(self, seed: int) -> Iterator[None]:
        """The caller's dtype and the fitted module weights, both undone afterwards."""
        with ONE_AT_A_TIME:
            before = torch.get_default_dtype()
            torch.set_default_dtype(self.dtype)
            try:
                with self._with_params(seed), warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # a refit's own are among its notices
                    yield
            finally:
                torch.set_default_dtype(before)

    def _with_params(self, seed: int) -> AbstractContextManager[Any]:
        """The model has met these subjects, so it is run only if it has params to make."""
        return running(self.fit, self.subjects.args, seed) if self.fit.params else _alone(seed)

    def _train(self, guide: Any, rows: Tensor, steps: int | None, warm: bool) -> Fit:
        loss = deepcopy(self.loss)
        for name, dims in (("context", 1), ("times", 2)):
            given = getattr(loss, name, None)
            if given is not None and given.dim() >= dims:
                setattr(loss, name, given[rows])
        batches = Batches(self.subjects.take(rows), None, 1)
        task = Task(self.fit.model, guide, loss, batches, self.fit.kwargs, LEARNING_RATE)
        with pyro.get_param_store().scope():
            refine, known = None if self.fit.likelihood else False, self.fit.known
            plan = Plan(steps, refine, warm=warm, known=replace(known, stated=False))
            refit = run_stages(task, plan, None)
        memory = replace(self.fit.memory, measurements="")
        return replace(_portable(whole(refit)), model=None, memory=memory)


@contextmanager
def _alone(seed: int) -> Iterator[None]:
    with seeded(seed), scoped_params(), pyro.poutine.block(), torch.no_grad():
        yield


def seeds(seed: int | None, count: int) -> list[int]:
    """One seed for each task, whatever the number of tasks or of workers."""
    root = int(torch.randint(2**62, ())) if seed is None else seed % 2**64
    return [int(np.random.default_rng([root, index]).integers(2**62)) for index in range(count)]


def in_parallel(tasks: list[Any], n_jobs: int | None, label: str, progress: bool) -> Iterator[Any]:
    """The results of joblib's delayed ``tasks``, as they finish."""
    from joblib import Parallel

    results = Parallel(n_jobs=n_jobs, return_as="generator_unordered", batch_size=1)(tasks)
    yield from progress_bar(results, shown=progress, desc=label, total=len(tasks))
