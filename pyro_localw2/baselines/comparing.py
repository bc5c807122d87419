"""Run several methods on one model, and judge them all by the same rule."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor

from .._process import progress_bar, seeded
from ..data import Trajectories
from ..model.run import Model
from ..model.survey import Survey, survey
from .applicability import NotApplicableError, names_of, survey_without
from .methods import METHODS, Fitter, Settings, resolve
from .resources import metered
from .results import Comparison, Outcome
from .scores import Scorer, errors

_DRAWS = 20_000
_TUNING_SUBJECTS = 256
_DEFAULT = ("default", "local_w2", "pooled_elbo", "hierarchical_elbo", "hierarchical_nuts")


def compare(
    model: Model,
    data: Trajectories | Tensor,
    methods: str | Sequence[str] | Mapping[str, str | Fitter] = _DEFAULT,
    truth: Mapping[str, Any] | None = None,
    *,
    held_out: float | Trajectories | Tensor = 0.2,
    tuning: int = 3,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    seed: int = 0,
    progress: bool = True,
    plate: str | None = None,
    keep_prior: Iterable[str] = (),
) -> Comparison:
    """Fit ``model(data)`` by each method, and score each on subjects that none of them saw.

    The score is the energy score of whole trajectories: a proper rule that no method trains on.
    A gap within two standard errors is a tie, and only a method that ties with none is best.
    A method that fails, or cannot apply, says so in its row and leaves the others standing.

    Args:
        model, data: A model of one argument, which has a row for each subject.
        methods: ``"all"``, or some of ``default`` (`fit` as it is), ``local_w2`` (transport
            alone), ``w2``, ``mmd``, ``mse``, ``mean_variance``, ``wgan``, ``bnn``,
            ``posterior``, ``pooled_elbo``, ``pooled_nuts``, ``hierarchical_elbo`` and
            ``hierarchical_nuts``; or one of ``lw.samplers`` in place of NUTS, as in
            ``hierarchical_underdamped_langevin``. A dict maps labels to these names, or to
            functions ``(model, data, seed)`` that return a `Fit`.
        truth: Site names to draws from the true population, where that is known.
        held_out: The share of subjects to keep for scoring, or those subjects themselves.
        tuning: The most fits, up to 3, that a baseline gets at different learning rates. The one
            that scores best on *training* subjects is kept. ``default`` and ``local_w2`` get one
            fit each, and NUTS tunes itself.
        options: Keywords by label, as in ``{"hierarchical_nuts": {"draws": 1000}}``. They go to
            `fit` and the loss, or to `fit_bayesian`, and what they fix is not tuned.
        seed: For the split, the fits and the scores.
        progress: Whether to show a progress bar.
        plate, keep_prior: As for `AutoSNN`. They go to every named method, and to the scoring.
    """
    chosen, options = resolve(methods), options or {}
    if unknown := [label for label in options if label not in chosen]:
        raise ValueError(f"options names {unknown}, but the methods are {list(chosen)}.")
    if not isinstance(tuning, int) or tuning < 1:
        raise ValueError(f"tuning={tuning!r} must be a positive number of fits.")
    kept = names_of(keep_prior)
    layout = {name: x for name, x in (("plate", plate), ("keep_prior", kept)) if x}
    with seeded(seed), pyro.get_param_store().scope():
        training, testing = _split(data, held_out)
        shown = surveyed = survey_without(model, (training,), {}, plate, kept)
        with suppress(ValueError):  # a kept site may be of a kind that no population has
            shown = survey(model, (training,), {}, plate, lambda site: True)
        true = None if truth is None else _checked_truth(truth, shown)
        trial = _Trial(
            model, training, testing, surveyed, Scorer(model, training, surveyed), true, seed
        )
        trial.warm_up(layout)
        outcomes = {}
        for label in (bar := progress_bar(chosen, shown=progress)):
            bar.set_description(label)
            candidates = chosen[label].candidates(options.get(label, {}), tuning)
            fitter = partial(chosen[label].fitter, **layout if chosen[label].named else {})
            outcomes[label] = trial.best_of(fitter, candidates)
    sites = [site.name for site in shown.sites if site.per_subject]
    return Comparison(outcomes, sites, true, len(training), len(testing))


@dataclass(frozen=True)
class _Trial:
    """All that the methods have in common."""

    model: Model
    training: Any
    testing: Any
    surveyed: Survey
    scorer: Scorer
    truth: dict[str, Tensor] | None
    seed: int

    def warm_up(self, layout: Settings) -> None:
        """Compile the kernels now, so that the first method is not charged for them."""
        with self._isolated(), suppress(Exception):
            METHODS["default"].fitter(self.model, self.training, steps=1, refine=False, **layout)

    def best_of(self, fitter: Fitter, candidates: list[Settings]) -> Outcome:
        attempts = []
        for settings in candidates:
            attempts.append(self._attempt(fitter, settings, ranked=len(candidates) > 1))
            if attempts[-1][0].status == "not applicable":
                break
        best = min(attempts, key=lambda pair: (pair[0].status != "ok", pair[1]))[0]
        tried = [(x, score) for x, (_, score) in zip(candidates, attempts, strict=False)]
        return replace(best, tried=tried)

    def _attempt(self, fitter: Fitter, settings: Settings, ranked: bool) -> tuple[Outcome, float]:
        with self._isolated() as caught:
            try:
                with metered() as cost:
                    result = fitter(self.model, self.training, seed=self.seed, **settings)
                draws = result.sample(_DRAWS, seed=self.seed)
                if bad := [name for name, x in draws.items() if not x.isfinite().all()]:
                    raise FloatingPointError(f"The draws of {bad} are not finite.")
                scores = self._scores(draws, self.testing)
                if scores is not None and not scores.isfinite().all():
                    raise FloatingPointError("The held-out scores are not finite.")
                training_scores = (
                    self._scores(draws, self.training[:_TUNING_SUBJECTS]) if ranked else None
                )
                gaps = {} if self.truth is None else errors(self.truth, draws)
            except NotApplicableError as error:
                return Outcome("not applicable", [str(error)]), math.inf
            except Exception as error:  # one method's failure must not cost the others' results
                note = f"{type(error).__name__}: {error}"
                return Outcome("failed", [note], settings=settings, exception=error), math.inf
        notices = list(dict.fromkeys(str(warning.message) for warning in caught))
        outcome = Outcome("ok", notices, result, draws, scores, gaps, cost, settings)
        return outcome, math.nan if training_scores is None else float(training_scores.mean())

    def _scores(self, draws: dict[str, Tensor], data: Any) -> Tensor | None:
        return self.scorer(draws, data, self.seed) if len(data) else None

    @contextmanager
    def _isolated(self) -> Iterator[list[warnings.WarningMessage]]:
        """Undo what a method does to the params, and to the weights of the model's own modules."""
        params = [x["value"] for x in self.surveyed.nodes.values() if x["type"] == "param"]
        weights = [x for x in params if isinstance(x, torch.nn.Parameter)]
        before = [weight.detach().clone() for weight in weights]
        with pyro.get_param_store().scope(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            try:
                yield caught
            finally:
                for weight, value in zip(weights, before, strict=True):
                    weight.data.copy_(value)


def _split(data: Any, held_out: Any) -> tuple[Any, Any]:
    if not isinstance(data, Trajectories | Tensor):
        raise TypeError(
            f"data must be Trajectories, or a tensor with a row for each subject, but is "
            f"{type(data).__name__}. Bind any other arguments of the model with functools.partial."
        )
    order = torch.randperm(len(data))
    if isinstance(held_out, type(data)):
        return data[order], held_out
    if not isinstance(held_out, int | float) or not 0 <= held_out < 1:
        raise ValueError(
            f"held_out={held_out!r} must be a share from 0 to below 1, or {type(data).__name__}."
        )
    count = math.ceil(round(held_out * len(data), 9))
    if len(data) - count < 2:
        raise ValueError(
            f"held_out={held_out} leaves {len(data) - count} of {len(data)} subjects to fit, and a "
            "population needs at least 2. Lower it, or add subjects."
        )
    return data[order[count:]], data[order[:count]]


def _checked_truth(truth: Mapping[str, Any], surveyed: Survey) -> dict[str, Tensor]:
    """The draws of the sites that vary by subject. Those of shared sites are ignored."""
    sites = {site.name: site for site in surveyed.sites}
    varying = [name for name, site in sites.items() if site.per_subject]
    if not isinstance(truth, Mapping):
        raise TypeError(f"truth must map some of the sites {varying} to draws, as a dict does.")
    draws = {name: torch.as_tensor(truth[name]).double() for name in varying if name in truth}
    if not draws or any(name not in surveyed.nodes for name in truth):
        raise ValueError(f"truth names {list(truth)}, but the per-subject sites are {varying}.")
    count = next(iter(draws.values())).shape[:1]
    for name, values in draws.items():
        if not count or values.shape != (*count, *sites[name].shape) or not values.isfinite().all():
            raise ValueError(
                f"truth[{name!r}] has shape {tuple(values.shape)}. Give finite draws of shape "
                f"{('n', *sites[name].shape)}, with the same n for every site."
            )
    if all((values == values[:1]).all() for values in draws.values()):
        raise ValueError("Nothing in truth varies, so no error can be scaled. Pass many draws.")
    return draws
