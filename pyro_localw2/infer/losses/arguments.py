"""The design of subjects that come as plain tensors: covariates, doses and times."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro import poutine
from torch import Tensor

from ..._process import seeded
from ...model.bound import BoundModel
from ...model.decentring import eta_of, is_gaussian
from ...model.run import Run, Source, Values
from ..native.surroundings import Surroundings

_MOST_COLUMNS = 32


class Place(NamedTuple):
    """An argument by its position or keyword, or a tensor that the model holds; or one column."""

    key: int | str | Tensor
    column: int | None = None

    def is_gone(self, bound: BoundModel, run: Run) -> bool:
        return isinstance(self.key, Tensor) and all(self.key is not x for x in _reached(bound))

    def read(self, bound: BoundModel) -> Tensor:
        given = self.key if isinstance(self.key, Tensor) else _given(bound)[self.key]
        given = torch.as_tensor(given.copy() if isinstance(given, np.ndarray) else given)
        given = given if self.column is None else given[:, self.column]
        return given.detach().double().nan_to_num(0, 0, 0)


class Imprint(NamedTuple):
    """A design that no tensor holds, as in a DataFrame, by what it does to equal subjects."""

    predictions: Tensor
    observed: Tensor

    def is_gone(self, bound: BoundModel, run: Run) -> bool:
        return not self.observed.equal(_observed(run))

    def read(self, bound: BoundModel) -> Tensor:
        return self.predictions


@torch.no_grad()
def design_places(
    bound: BoundModel, shared: Values, own: Source | None, run: Run
) -> Sequence[Place | Imprint]:
    """What tells subjects apart before they are measured, beyond any `Trajectories`."""
    return _places(bound, shared, own, run) or _imprints(bound, shared, run)


def _imprints(bound: BoundModel, shared: Values, run: Run) -> list[Imprint]:
    count, latent = run.subjects, run.latent(per_subject=True)
    tabled = any(site.data is not None for site in run.sites)
    if tabled or run.stochastic or count < run.nodes[run.plate]["fn"].size:
        return []
    alike = Values()
    for site in latent:
        value = run.value_of(site)[:1, :1].detach()
        standard = is_gaussian(site["fn"]) and not site["infer"].get("learned")
        name, value = (eta_of(site["name"]), 0 * value) if standard else (site["name"], value)
        alike[name] = value.expand(1, count, *value.shape[2:])

    def predictions(seed: int) -> Tensor:
        with seeded(seed), poutine.block():
            means = bound.run(shared, alike, like=run).moment("mean")[0]
        return means.flatten(1).double().nan_to_num(0, 0, 0)

    with suppress(NotImplementedError):  # its noise has no mean
        means = predictions(0)
        differing = means[:, means.std(0) > 1e-5 * means.abs().mean(0)]
        if differing.numel() and means.equal(predictions(1)):
            every = math.ceil(differing.shape[1] / _MOST_COLUMNS)
            return [Imprint(differing[:, ::every], _observed(run))]
    return []


def _observed(run: Run) -> Tensor:
    return torch.cat([torch.where(x.measured, x.recorded, 0).flatten() for x in run.sites])


def _places(bound: BoundModel, shared: Values, own: Source | None, run: Run) -> list[Place]:
    """The inputs whose rows, when shuffled, change the simulations and not what is observed.

    Neighbourhoods that knew anything of the outcome would hide the spread between subjects.
    """
    count, observed = run.nodes[run.plate]["fn"].size, [x["value"] for x in run.measurements]
    given = {
        key: x
        for key, x in [*_given(bound).items(), *((x, x) for x in _held(bound, run))]
        if (isinstance(x, Tensor) or (isinstance(x, np.ndarray) and x.dtype.kind in "biuf"))
        and x.shape[:1] == (count,)
        and not (isinstance(key, int) and key in bound.subjects.common)
        and not any(x is value for value in observed)
    }
    if not given:
        return []

    def outcome(changed: dict[Any, Any]) -> tuple[Tensor, Tensor]:
        args = tuple(changed.get(i, x) for i, x in enumerate(bound.subjects.args))
        kwargs = {key: changed.get(key, x) for key, x in bound.kwargs.items()}
        with seeded(0), poutine.block(), _standing_in(changed):
            other = replace(bound, subjects=replace(bound.subjects, args=args), kwargs=kwargs)
            there = other.run(shared, own, like=run)
            drawn = [x.simulated.flatten() for x in there.sites]
        return _observed(there).nan_to_num(), torch.cat(drawn).nan_to_num()

    def places(place: Place) -> list[Place]:
        whole = given[place.key]
        mixed = whole[order]
        if place.column is not None:
            mixed = whole.clone() if isinstance(whole, Tensor) else whole.copy()
            mixed[:, place.column] = whole[order, place.column]
        with suppress(Exception):  # it is no table of subjects if its rows cannot be swapped
            seen, drawn = outcome({place.key: mixed})
            if seen.equal(base[0]):
                return [] if drawn.equal(base[1]) else [place]
            if place.column is None and whole.ndim == 2 and whole.shape[1] <= _MOST_COLUMNS:
                return [x for i in range(whole.shape[1]) for x in places(Place(place.key, i))]
        return []

    order, base = np.random.default_rng(0).permutation(count), outcome({})
    return [place for key in given for place in places(Place(key))]


def _given(bound: BoundModel) -> dict[int | str, Any]:
    return dict([*enumerate(bound.subjects.args), *bound.kwargs.items()])


def _reached(bound: BoundModel) -> list[Tensor]:
    return _tensors_in(*bound.subjects.args, bound.kwargs, bound.model)


def _held(bound: BoundModel, run: Run) -> list[Tensor]:
    """The tensors in a closure, a global, an attribute or a dict, but in no `Trajectories`."""
    if str(getattr(inspect.unwrap(bound.model), "__module__", "")).startswith("pyro_localw2."):
        return []
    tables = [bound.subjects.table, *(site.data for site in run.sites)]
    known = {*map(id, _given(bound).values()), *map(id, _tensors_in(*tables))}
    return [x for x in _reached(bound) if id(x) not in known and not x.requires_grad]


def _tensors_in(*roots: Any) -> list[Tensor]:
    return [x for x in Surroundings(*roots).objects if isinstance(x, Tensor)]


@contextmanager
def _standing_in(changed: dict[Any, Any]) -> Iterator[None]:
    """Point each key that is a tensor at other values, without writing to its own memory."""
    before = {x: x.data for x in changed if isinstance(x, Tensor)}
    try:
        for x in before:
            x.data = changed[x]
        yield
    finally:
        for x, values in before.items():
            x.data = values
