"""When a method has nothing to say about a model, as opposed to failing on it."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..likelihood.applicability import missing_likelihood
from ..model.bound import bind
from ..model.plates import is_kept, is_latent
from ..model.run import Model
from ..model.study import Study
from ..model.subjects import Subjects
from ..model.survey import Survey, survey


class NotApplicableError(ValueError):
    """The method needs something that this model or these data do not have."""


def require_one_grid(study: Study, method: str) -> None:
    if len(study.times) > 1 or study.times.shape[-1] > 1:
        raise NotApplicableError(
            f"{method} compares subjects at the same time, but these have different times. Put "
            "them on one grid, with NaN in the gaps, or use LocalW2Loss()."
        )


def survey_without(
    model: Model,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    plate: str | None,
    kept: Sequence[str],
) -> Survey:
    surveyed = survey(model, args, kwargs, plate, lambda site: not is_kept(site, kept))
    latent = [name for name, site in surveyed.nodes.items() if is_latent(site)]
    if unknown := [name for name in kept if name not in latent]:
        raise ValueError(f"keep_prior names {unknown}, but the latent sites are {latent}.")
    return surveyed


def names_of(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def require_likelihood(
    model: Model,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    plate: str | None = None,
    keep_prior: Sequence[str] = (),
) -> Survey:
    """The model's sites, provided that their values settle a density of the data."""
    surveyed = survey_without(model, args, kwargs, plate, keep_prior)
    if len(surveyed.nodes[surveyed.plate]["value"]) < surveyed.nodes[surveyed.plate]["fn"].size:
        raise NotApplicableError(
            f"The plate {surveyed.plate!r} subsamples, but this method starts from every subject's "
            "likelihood. Leave out subsample_size."
        )
    bound = bind(model, Subjects.among(args), kwargs, surveyed.plate, {}, None, batch=False)
    if reason := missing_likelihood(bound):
        raise NotApplicableError(
            f"This method needs a likelihood, but {reason}. Use one that only simulates, such as "
            "LocalW2Loss()."
        )
    return surveyed
