"""Draws of the sites that only the model can make, where a fit's table of them will not do.

That table has a fixed number of rows, and is of the study's own covariates.
"""

import hashlib
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._process import seeded
from ...data import Trajectories
from ...model.bound import as_far_as
from ...model.decentring import eta_of
from ...model.run import Model, Values
from ...population.learned import Covariates, Learned
from ...population.population import covariate_columns
from .fitted import Trial, differs, trying
from .study import Memory

_AT_ONCE, _TRIED, _DIMENSIONS = 100_000, 9, 8
_BLUR = 0.15
"""In SDs of an eta. It takes 1% off its correlations."""


def sample(
    learned: Learned,
    memory: Memory,
    model: Model | None,
    kwargs: dict[str, Any],
    n: int,
    covariates: Covariates,
    seed: int | None,
    even: bool = False,
) -> Values:
    linked = covariate_columns(learned.populations)
    tabled = [k for k in learned.table if k not in learned.owned and learned.roles[k] != "shared"]
    given = None if covariates is None else _by_name(covariates, n)
    if given and (odd := [name for name, x in given.items() if len(x) not in (1, n)]):
        raise ValueError(
            f"Covariate {odd[0]!r} has {len(given[odd[0]])} values. Give one, or one for each "
            f"of the {n} draws."
        )
    memory.check(given or {}, linked, strict=True)
    # A file of format 2 has no memory to make subjects from, so its table has to do.
    if not tabled or (given is None and (n <= len(learned.table[tabled[0]]) or not memory.kept)):
        return learned.sample(n, covariates, seed, even)
    if isinstance(covariates, Mapping):
        covariates = {k: x for k, x in covariates.items() if k in linked or k not in memory.read}
    shared = {k: x for k, x in learned.table.items() if learned.roles[k] == "shared"}
    draws = replace(learned, table=shared).sample(n, covariates, seed, even)
    seed, by_model = None if seed is None else seed + 1, Values()
    if model is not None and (example := memory.example(_TRIED, _part(given, slice(1)))):
        with (
            suppress(ValueError, RuntimeError, TypeError),
            trying(learned, model, (example,), kwargs, seed) as trial,
        ):
            names = _within_reach(trial, learned, tabled)
            parts = [
                _through_model(trial, memory, names, draws, given, slice(i, min(i + _AT_ONCE, n)))
                for i in range(0, n, _AT_ONCE)
            ]
            by_model = {name: torch.cat([part[name] for part in parts]) for name in names}
    missing = [name for name in tabled if name not in by_model]
    if missing and given is not None and (memory.read or not memory.layout):
        warnings.warn(
            f"The sites {missing} are left out, since only the model can draw them at other "
            "covariates. Load the fit with it and give every covariate, or use simulate.",
            stacklevel=3,
        )
    elif missing:
        with seeded(seed):
            rows = _nearest_rows(learned, by_model | draws, n)
        by_model |= {name: learned.table[name][rows] for name in missing}
    draws = by_model | draws
    return {name: draws[name] for name in learned.roles if name in draws}


def table_to_save(learned: Learned, memory: Memory) -> Values:
    """With a little noise in each eta, as a site less its eta would give a subject's covariate."""
    table = dict(learned.table)
    for name in (x for x in map(eta_of, learned.table) if x in table and memory.read):
        eta = table[name].cpu()
        # The seed is of what the file will not hold, so that the noise cannot be taken out again.
        random = np.random.default_rng([*hashlib.sha256(eta.numpy().tobytes()).digest()])
        noise = _BLUR * eta.std(0) * torch.from_numpy(random.standard_normal(eta.shape)).to(eta)
        table[name] = eta.mean(0) + (eta - eta.mean(0) + noise) / (1 + _BLUR**2) ** 0.5
    return table


def _by_name(covariates: Mapping[str, Any] | Trajectories, n: int) -> dict[str, Any]:
    """One value for each draw, or one for all."""
    if not isinstance(covariates, Trajectories):
        return {k: np.ravel(x.cpu() if isinstance(x, Tensor) else x) for k, x in covariates.items()}
    codes = {k: np.resize(x.cpu().numpy(), n) for k, x in covariates.covariates.items()}
    return codes | {k: np.array(x, dtype=object)[codes[k]] for k, x in covariates.levels.items()}


def _part(given: dict[str, Any] | None, rows: slice) -> dict[str, Any]:
    return {name: x if len(x) == 1 else x[rows] for name, x in (given or {}).items()}


def _within_reach(trial: Trial, learned: Learned, names: list[str]) -> list[str]:
    """The sites that depend on nothing in which made-up subjects differ from real ones."""
    alike = {name: x[:, :1].expand_as(x) for name, x in trial.draw().items()}
    priors = [x for name, x in trial.traits(alike).items() if name.endswith(" prior")]
    if any(differs(x, x[:1]).any() for x in priors):
        return []
    same = trial.bound.map(trial.bound.own_values, trial.shared, alike, 1)
    rows = {name: learned.table[name][None, :_TRIED] for name in alike if name in learned.table}
    again = trial.bound.map(trial.bound.own_values, trial.shared, rows, 1)

    def reached(name: str) -> bool:
        if name not in same or not same[name].allclose(same[name][:, :1], rtol=1e-4):
            return False
        tabled = learned.table[name][:_TRIED].to(again[name])
        return eta_of(name) in alike or again[name].allclose(tabled, rtol=1e-3)

    return list(filter(reached, names))


def _through_model(
    trial: Trial,
    memory: Memory,
    names: list[str],
    draws: Values,
    given: dict[str, Any] | None,
    rows: slice,
) -> Values:
    if not names:
        return {}
    example = memory.example(rows.stop - rows.start, _part(given, rows))
    bound = as_far_as(trial.bound.given((example,), trial.bound.kwargs), names)
    own = {name: draws[name][None, rows] for name in trial.source(torch.arange(1), 1).values}
    run = bound.run(trial.shared, own)
    shapes = {name: x.shape[2:] for name, x in trial.bound.own_values(trial.bound.plain).items()}
    return {name: run.nodes[name]["value"].reshape(-1, *shapes[name]) for name in names}


def _nearest_rows(learned: Learned, draws: Values, n: int) -> Tensor:
    """For each draw, the row of the table that is most like it."""
    from scipy.spatial import KDTree

    names = [k for k in learned.table if k in draws and learned.roles[k] != "shared"]
    if not names:
        return torch.randint(max(map(len, learned.table.values())), (n,))
    known, wanted = (
        torch.cat([x[k].reshape(len(x[k]), -1).cpu().double() for k in names], 1)[:, :_DIMENSIONS]
        for x in (learned.table, draws)
    )
    known, wanted = (x / known.std(0).clamp(min=1e-30) for x in (known, wanted))
    return torch.from_numpy(KDTree(known).query(wanted)[1])
