"""Open a saved fit, and make a guide that goes on from one."""

import os
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

from pyro import poutine
from pyro.infer.autoguide import AutoGuideList

from . import storage
from .autoguides import AutoGaussianPopulation, AutoParticles, AutoSNN
from .guide import PopulationGuide
from .population import Population
from .result import Fit
from .simulation import Model


def load(path: str | os.PathLike[str], model: Model | None = None) -> Fit:
    """Open a file written by `Fit.save`.

    It samples and summarises as the saved fit did. Give the ``model`` too, to simulate or to go
    on training with ``fit.guide``, which also restores the params and module weights.
    """
    header, groups = storage.read(Path(path))
    populations = [Population.restore(description) for description in header["populations"]]
    for index, population in enumerate(populations):
        population.load_state_dict(groups.get(f"population{index}", {}))
    fit = Fit(
        **{name: header[name] for name in ("losses", "converged", "notices", "subjects")},
        params=groups.get("params", {}),
        _populations=populations,
        _table=dict(sorted(groups.get("table", {}).items())),
        _roles=header["roles"],
        _plate=header["plate"],
    )
    if model is not None:
        literals = storage.literals(model)
        missing = [name for name in header["spelled_out"] if name not in literals]
        if missing and "sample" in literals:
            raise ValueError(
                f"{path} was fitted with another model: this one has no site {missing}. Pass the "
                "model that was fitted, or none to only sample."
            )
        fit.model, fit.guide = model, rebuild_guide(fit, model)
    return fit


def rebuild_guide(fit: Fit, model: Model) -> Any:
    """A new guide that starts from a copy of the fit's populations, and its params."""
    owned = {name for population in fit._populations for name in population.sites}
    kept = [name for name in fit._table if name not in owned and fit._roles[name] != "derived"]
    if len(fit._populations) == 1:
        return _guide_of(fit._populations[0], model, fit, kept)
    guide = AutoGuideList(model)
    for population in fit._populations:
        part = poutine.block(model, expose=list(population.sites))
        guide.append(_guide_of(population, part, fit, kept))
    return guide


def _guide_of(population: Population, model: Model, fit: Fit, kept: list[str]) -> PopulationGuide:
    options = population.options
    kind: Callable[..., PopulationGuide] = AutoSNN
    if options["kind"] == "particles":
        kind = AutoParticles
    elif "correlated" in options:
        kind = AutoGaussianPopulation
    guide = kind(model, plate=fit._plate, keep_prior=kept)
    guide._options, guide.covariates = options, list(population.encoding.columns)
    guide._params = fit.params
    guide.add_module("_population", deepcopy(population))
    return guide
