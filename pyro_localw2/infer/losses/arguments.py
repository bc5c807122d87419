"""The design of subjects that come as plain tensors: covariates, doses and times."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro import poutine
from torch import Tensor

from ..._process import seeded
from ...model.bound import BoundModel
from ...model.run import Run, Source, Values

_MOST_COLUMNS = 32


class Place(NamedTuple):
    """An argument, by its position or keyword, or one of its columns."""

    key: int | str
    column: int | None = None

    def read(self, bound: BoundModel) -> Tensor:
        given = _given(bound)[self.key]
        given = torch.as_tensor(given.copy() if isinstance(given, np.ndarray) else given)
        given = given if self.column is None else given[:, self.column]
        return given.detach().double().nan_to_num(0, 0, 0)


@torch.no_grad()
def design_places(bound: BoundModel, shared: Values, own: Source | None, run: Run) -> list[Place]:
    """The arguments whose rows, when shuffled, change the simulations and not what is observed.

    Neighbourhoods that knew anything of the outcome would hide the spread between subjects.
    """
    count, observed = run.nodes[run.plate]["fn"].size, [x["value"] for x in run.measurements]
    given = {
        key: x
        for key, x in _given(bound).items()
        if (isinstance(x, Tensor) or (isinstance(x, np.ndarray) and x.dtype.kind in "biuf"))
        and x.shape[:1] == (count,)
        and key not in bound.subjects.common
        and not any(x is value for value in observed)
    }
    if not given:
        return []

    def outcome(changed: dict[int | str, Any]) -> tuple[Tensor, Tensor]:
        args = tuple(changed.get(i, x) for i, x in enumerate(bound.subjects.args))
        kwargs = {key: changed.get(key, x) for key, x in bound.kwargs.items()}
        with seeded(0), poutine.block():
            other = replace(bound, subjects=replace(bound.subjects, args=args), kwargs=kwargs)
            sites = other.run(shared, own, like=run).sites
            seen = [torch.where(x.measured, x.recorded, 0).flatten() for x in sites]
            drawn = [x.simulated.flatten() for x in sites]
        return torch.cat(seen).nan_to_num(), torch.cat(drawn).nan_to_num()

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
