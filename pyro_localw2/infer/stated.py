"""`from_model`: a published model as a `Fit`, with no fitting."""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyro
import torch
from pyro import poutine
from torch import Tensor

from .._process import ONE_AT_A_TIME, seeded
from ..data.start import start_of
from ..likelihood.applicability import OutOfReach
from ..likelihood.joint import IMPOSSIBLE
from ..likelihood.parameters import Parameters
from ..model.bound import BoundModel, bind
from ..model.observations import unwrapped
from ..model.params import scoped_params, write_params
from ..model.plates import Message, frame_of, is_latent, is_occasion
from ..model.run import Model, Recorder, Run, Values
from ..model.sites import describe
from ..model.study import Study
from ..model.subjects import Data, Subjects
from ..model.supports import transform_onto
from ..model.survey import survey
from ..population.learned import Learned, positive_labels, source_of
from ..population.population import Population
from ..settings import SETTINGS
from .autoguides import AutoGaussianPopulation
from .derived import learn
from .estimates import Estimate, Likelihood
from .fitting import remembering
from .known import Known
from .levels.models import levels_of, refuse_upper_level, with_levels
from .notices import listed
from .refining.ladder import Rung
from .refining.maximum import converge, finished
from .refining.reporting import record
from .refining.stage import joint_of, quietly
from .refining.starts import searched
from .result import Fit

_DRAWS = 2**16
_FARTHEST = 1e4
"""In SDs of its prior. A value at the edge of its support is put here."""


def from_model(
    model: Model,
    data: Data,
    values: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
) -> Fit:
    """A published model as a `Fit`, for every analysis and decision. Nothing is fitted.

    Each subject's site follows the model's own distribution.

    Args:
        model: A Pyro model, or that of a control stream.
        data: Any subjects that it can run: a design, one patient, or a study. If they have
            measurements, ``likelihood`` is theirs.
        values: Of shared sites and params, by name; or the path of a stream's ``.ext`` file. A site
            that has none takes its prior's median.
        kwargs: The model's keyword arguments.
    """
    if isinstance(values, str | os.PathLike):
        if not hasattr(model, "values_from"):
            raise TypeError("Only a control stream's values come from a file. Pass them by name.")
        given = model.values_from(values)
    else:
        given = dict(values or {})
    subjects, keywords = Subjects.of(data), dict(kwargs or {})
    if hasattr(type(model), "for_study"):  # the library's, which starts from the data
        model = model.for_study(subjects.args[0])  # type: ignore[attr-defined]
    model, args = with_levels(model, subjects.args, keywords, stated=given)
    refuse_upper_level(model, "from_model")
    subjects = Subjects.among(args)
    measured = subjects.table is None or bool(subjects.table.mask.any())
    with ONE_AT_A_TIME, seeded(0), scoped_params(), poutine.block(), torch.no_grad():
        subjects = subjects if measured else filled(model, subjects, keywords)
        fitted = remembering(
            lambda model, _: _stated(model, subjects, keywords, given, measured),
            model,
            subjects,
            subjects.args,
            keywords,
        )
    # These subjects are no study, so that others are not beyond its range.
    covariates = {k: x | {"open": True} for k, x in fitted.memory.covariates.items()}
    fitted.memory = fitted.guide.memory = replace(fitted.memory, covariates=covariates)
    return fitted


def filled(model: Model, design: Subjects, kwargs: dict[str, Any]) -> Subjects:
    """A design with a 1 for every measurement, so that its sites are observed."""
    assert design.table is not None
    design = design.with_table(data := design.table.replace(values=None))
    nodes = Recorder(None).record(model, design.args, kwargs)
    sites = [x for x in Run(nodes, (), "", []).measurements if x["cond_indep_stack"]]
    if not sites:
        raise ValueError(
            "The model measures nothing of a design. Use observe() in a subject plate."
        )
    run = Run(nodes, (), sites[0]["cond_indep_stack"][0].name, [])
    channels = data.channels or Study(run.sites).channels[0]
    ones = torch.ones(*data.mask.shape[:2], len(channels)).to(run.sites[0].simulated)
    return design.with_table(data.replace(values=ones, channels=channels))


def set_shared(population: Population, values: Values) -> None:
    if population.shared is not None:
        standard = population.coordinates[1].unconstrain({k: x[None] for k, x in values.items()}, 1)
        population.shared.data.copy_(standard[0].clamp(-_FARTHEST, _FARTHEST))


def _stated(
    model: Model, subjects: Subjects, kwargs: dict[str, Any], given: dict[str, Any], measured: bool
) -> Fit:
    # What follows from a subject's sites shows only in how subjects differ.
    several = (
        Subjects.among(subjects.take(torch.zeros(2).long())) if subjects.count == 1 else subjects
    )
    surveyed = survey(model, several.args, kwargs, learned=lambda site: False)
    latent = [x for x in surveyed.nodes.values() if is_latent(x) and not is_occasion(x)]
    own = [x["name"] for x in latent if frame_of(x, surveyed.plate)]
    params = {name: x["value"] for name, x in surveyed.nodes.items() if x["type"] == "param"}
    known = [x["name"] for x in latent if x["name"] not in own] + [*params]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(
            f"values names {unknown}, but the shared values are {known}. A site of each subject "
            "follows its own distribution in the model."
        )
    supports = pyro.get_param_store().get_state()["constraints"]
    write_params(
        {k: _checked(k, given[k], x, supports[k]) for k, x in params.items() if k in given}
    )
    guide = AutoGaussianPopulation(model, correlated=False, plate=surveyed.plate, keep_prior=own)
    guide.prepare(*several.args, **kwargs)
    population = guide.population
    nodes = _Medians(surveyed.plate, given).record(model, several.args, kwargs)
    set_shared(population, {x.name: nodes[x.name]["value"] for x in population.common})
    source = source_of([population], None)
    bound = bind(model, several, kwargs, surveyed.plate, *source)
    learned = learn(model, [population], bound, *source)
    if subjects.table is not None and (start := start_of(subjects.table.times)) and start.assumed:
        learned = replace(learned, start=None)  # a first sample says nothing of other subjects
    guide.model_params, likelihood = learned.params, None
    reason: str | None = "it was stated for a design, which has no measurements"
    if measured:
        try:
            if several is not subjects:
                bound = bind(model, subjects, kwargs, surveyed.plate, *source)
            likelihood, reason = _likelihood(bound, population), None
        except OutOfReach as error:
            reason = str(error)
    parts = learned, likelihood, _rows(learned), reason, model, guide
    return Fit(
        [],
        None,
        [],
        subjects.count,
        *parts,
        kwargs=kwargs,
        known=Known(stated=True),
        levels=levels_of(model),
    )


class _Medians(Recorder):
    """Gives each shared site its stated value, or its prior's median given those before it."""

    def __init__(self, plate: str, given: dict[str, Any]) -> None:
        super().__init__(plate)
        self.given = given

    def _assign(self, msg: Message) -> None:
        super()._assign(msg)
        if msg["value"] is not None or not is_latent(msg) or frame_of(msg, self.plate):
            return
        name, prior, like = msg["name"], unwrapped(msg["fn"]), msg["fn"].sample()
        if name in self.given:
            msg["value"] = _checked(name, self.given[name], like, msg["fn"].support)
        elif prior.event_shape:
            site = describe(msg, None)
            free = like.new_tensor(site.loc).view(site.free_shape)
            msg["value"] = transform_onto(site.support, like)(free).reshape(like.shape)
        else:
            with suppress(NotImplementedError):
                msg["value"] = prior.icdf(torch.full_like(like, 0.5))
            if msg["value"] is None:
                msg["value"] = msg["fn"].sample((_DRAWS,)).median(0).values


def _checked(name: str, given: Any, like: Tensor, support: Any) -> Tensor:
    value = torch.as_tensor(given).to(like)
    if value.numel() not in (1, like.numel()):
        raise ValueError(
            f"values gives {name!r} {value.numel()} numbers, and it has {like.numel()}."
        )
    value = value.reshape(like.shape) if value.numel() > 1 else value.reshape(()).expand(like.shape)
    inside = support.check(value) | support.check(value + torch.finfo(value.dtype).tiny)
    if not (inside.all() and value.isfinite().all()):
        raise ValueError(
            f"values gives {name!r} {given!r}, which is outside its support, {support}."
        )
    return value


def _likelihood(bound: BoundModel, population: Population) -> Likelihood:
    joint = joint_of(bound, [population], insist=True).planned()
    with quietly():
        start = searched(Parameters.fitted(joint), np.flatnonzero(joint.weights))
        if len(lost := start.subjects[start.each("terms") < IMPOSSIBLE / 2]):
            warnings.warn(
                f"The model cannot produce the data of {listed(bound.subjects.ids[lost])}. Look "
                "for a value outside the noise's support, or a design that the solver fails on.",
                stacklevel=6,
            )
            raise OutOfReach(f"the likelihood of {len(lost)} subject(s) cannot be computed")
        fitted = finished(converge(start, SETTINGS.tolerance), SETTINGS.tolerance, exactly=False)
        return record([rung := Rung("as stated", 0, fitted)], rung)


def _rows(learned: Learned) -> list[Estimate]:
    """With no errors, and without the correlations of sites that are independent."""
    values = learned.statistics(draws := learned.typical(None), positive_labels(draws))
    return [
        Estimate(*key, float(x), float(x), np.nan, learned.scale_of(key))
        for key, x in values.items()
        if key[1] != "correlation" or abs(x) > 0.03
    ]
