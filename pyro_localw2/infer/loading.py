"""Open a saved fit, and make a guide that goes on from one."""

import os
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

from pyro import poutine
from pyro.infer.autoguide import AutoGuideList

from ..model.run import Model
from ..population.learned import Learned
from ..population.population import Population
from . import storage
from .autoguides import AutoGaussianPopulation, AutoParticles, AutoSNN
from .estimates import Estimate, Likelihood
from .guide import PopulationGuide, population_guides
from .known import Known
from .levels.models import Levels, Multilevel
from .memory.fitted import departure
from .memory.statistics import anchored
from .memory.study import Memory
from .notices import Notice
from .result import Fit


def load(path: str | os.PathLike[str], model: Model | None = None) -> Fit:
    """Open a file written by `Fit.save`.

    It samples and summarises as the saved fit did. Give the ``model`` too, to simulate or to go
    on training with ``fit.guide``, which also restores the params and module weights. A model
    that predicts otherwise than the fitted one is refused.
    """
    header, groups = storage.read(Path(path).expanduser())
    populations = [Population.restore(description) for description in header["populations"]]
    for index, population in enumerate(populations):
        population.load_state_dict(groups.get(f"population{index}", {}))
    table, supports = dict(sorted(groups.get("table", {}).items())), header.get("supports", {})
    parts = groups.get("params", {}), table, header["roles"], header["plate"], supports
    fit = Fit(
        **{name: header[name] for name in ("losses", "converged", "subjects")},
        notices=[Notice.of("", text) for text in header["notices"]],
        learned=Learned(populations, *parts, header.get("start"), header.get("broad", 0.0)),
        likelihood=Likelihood(*header["likelihood"]) if header.get("likelihood") else None,
        estimated=[Estimate(*row) for row in header.get("estimates", [])],
        unrefined=header.get("unrefined", "it was saved by a release that had none"),
        seed=header.get("seed"),
        kwargs=header.get("kwargs", {}),
        memory=Memory(**header.get("memory", {"kept": False})),
        marks={name: groups[name] for name in ("example", "traits") if name in groups},
        steps=header.get("history", []),
        levels=Levels(**header.get("levels", {})),
        known=Known.restore(header.get("known", {})),
    )
    if model is not None:
        literals = storage.literals(model)
        missing = [name for name in header["spelled_out"] if name not in literals]
        model = Multilevel(model, fit.levels) if fit.levels != Levels() else model
        model = anchored(model, fit.memory.statistics)
        reason = f"this one has no site {missing}" if missing and "sample" in literals else None
        if reason is None and "traits" in fit.marks:
            reason = departure(fit.learned, fit.memory, model, fit.kwargs, fit.marks)
        if reason is not None:
            raise ValueError(
                f"{path} was fitted with another model: {reason}. Pass the model that was fitted, "
                "or none to only sample."
            )
        fit.model, fit.guide = model, rebuild_guide(fit.learned, model)
        for part in population_guides(fit.guide):
            part.memory = fit.memory
    return fit


def rebuild_guide(learned: Learned, model: Model, *, fresh: bool = False) -> Any:
    """A new guide that starts from a copy of the populations and params, or ``fresh``."""
    drawn = (name for name in learned.table if name not in learned.owned)
    kept, guides = [name for name in drawn if learned.roles[name] != "derived"], []
    for population in learned.populations:
        options, alone = population.options, len(learned.populations) == 1
        kind: Callable[..., PopulationGuide] = AutoSNN
        if options["kind"] == "particles":
            kind = AutoParticles
        elif "correlated" in options:
            kind = AutoGaussianPopulation
        part = model if alone else poutine.block(model, expose=list(population.sites))
        guide = kind(part, plate=learned.plate, keep_prior=kept)
        guide.options, guide.covariates = options, list(population.encoding.columns)
        if not fresh:
            guide.adopt(deepcopy(population))
            guide.model_params = learned.params
        guides.append(guide)
    if len(guides) == 1:
        return guides[0]
    whole = AutoGuideList(model)
    for guide in guides:
        whole.append(guide)
    return whole
