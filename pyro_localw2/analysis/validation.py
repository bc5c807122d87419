"""Choose between models by how well they predict subjects that they were not fitted to."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from torch import Tensor

from ..infer.result import Fit
from ..model.params import belongs_to_module, write_params
from ..model.subjects import Data
from .arguments import check_count
from .posteriors import checked_posterior
from .refitting import Refit, in_parallel, seeds
from .running import running


class Score(NamedTuple):
    """A sum of log-likelihoods over subjects, and its standard error."""

    total: float
    standard_error: float


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """What `cross_validate` returns.

    Attributes:
        ids: ``(N,)`` labels of the subjects.
        fold: ``(N,)``, the fold in which each was held out.
        log_likelihood: ``(N,)`` log densities of their data under the fit to the others.
        fits: The fit of each fold.
    """

    ids: np.ndarray
    fold: Tensor
    log_likelihood: Tensor
    fits: list[Fit]
    _measurements: str = ""

    @property
    def score(self) -> Score:
        """The held-out log-likelihood. Higher is better."""
        return _score(self.log_likelihood)

    def against(self, other: "CrossValidation") -> Score:
        """How much better this model is than another of the same data, paired by subject."""
        same = self._measurements == other._measurements  # noqa: SLF001
        if not (same and np.array_equal(self.ids, other.ids)):
            raise ValueError(
                "The two were cross-validated on different subjects, in another order, or not on "
                "the same measurements. Give both the same data."
            )
        return _score(self.log_likelihood - other.log_likelihood)

    def __repr__(self) -> str:
        total, error = self.score
        return f"CrossValidation({len(self.fits)} folds, log-likelihood {total:.1f} ± {error:.1f})"


def _score(terms: Tensor) -> Score:
    return Score(float(terms.sum()), float(terms.std() * len(terms) ** 0.5))


def cross_validate(
    fit: Fit,
    data: Data,
    folds: int = 5,
    *,
    steps: int | None = None,
    loss: Any = None,
    draws: int = 256,
    seed: int | None = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> CrossValidation:
    """Hold out each fold of subjects in turn, and score it under a fit to the others.

    ``fit`` gives the model and the kind of guide and loss. Each fold starts again from the
    priors, since the fitted population has seen the held-out subjects. The same ``seed`` gives
    two models the same folds. ``steps`` is as for `fit`, ``draws`` as for `individuals`, and the
    rest as for `bootstrap`.
    """
    from joblib import delayed

    check_count("folds", folds, 2)
    check_count("draws", draws, 32)
    with running(fit, data, 0) as fitted:
        fit, subjects = fitted.fit, fitted.bound.subjects
        weights = [name for name in fit.params if belongs_to_module(name, pyro.param(name))]
        weights = [name for name in weights if name not in fit.memory.weights]
        digest = fitted.study().digest()
    if folds > subjects.count or subjects.count * (folds - 1) // folds < 2:
        raise ValueError(
            f"folds={folds} does not suit {subjects.count} subjects: each fold must hold one out "
            "and leave at least two to fit."
        )
    if weights:
        warnings.warn(
            f"A saved fit has only the fitted values of module weights such as {weights[0]!r}, "
            "which have seen the held-out subjects, so the score flatters it. Fit it afresh.",
            stacklevel=2,
        )
    refit, (shuffle, *fold_seeds) = Refit.of(fit, subjects, loss), seeds(seed, folds + 1)
    fold = torch.from_numpy(np.random.default_rng(shuffle).permutation(subjects.count) % folds)
    tasks = [delayed(_held_out)(refit, fold, k, steps, draws, fold_seeds[k]) for k in range(folds)]
    results = sorted(in_parallel(tasks, n_jobs, "Folds", progress), key=lambda result: result[0])
    scores = torch.empty(subjects.count, dtype=torch.float64)
    for index, _, terms, said in results:
        scores[fold == index] = terms
        for message in said:
            warnings.warn(f"Fold {index}: {message}", stacklevel=2)
    fits = [replace(result[1], model=fit.model) for result in results]
    return CrossValidation(subjects.ids, fold, scores, fits, digest)


def _held_out(
    refit: Refit, fold: Tensor, index: int, steps: int | None, draws: int, seed: int
) -> tuple[int, Fit, Tensor, list[str]]:
    with refit.session(seed):
        write_params(refit.fit.memory.weights)
        fit = refit.cold((fold != index).nonzero()[:, 0], steps)
        held = refit.subjects.take((fold == index).nonzero()[:, 0])
        with (
            running(replace(fit, model=refit.fit.model), held, None) as fitted,
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always", UserWarning)
            terms = checked_posterior(fitted, draws).log_likelihood.cpu()
    unsettled = ["The fit had not settled."] if fit.converged is False else []
    return index, fit, terms, unsettled + [str(warning.message) for warning in caught]
