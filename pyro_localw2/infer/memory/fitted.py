"""Run a fit's model on a few subjects, to see whether they and it are what they should be."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from ..._process import ONE_AT_A_TIME, seeded
from ...model.bound import BoundModel, bind
from ...model.params import holding_params, scoped_params
from ...model.run import Model, Recorder, Run, Source, Values
from ...model.subjects import Subjects
from ...population.learned import Learned
from .study import Memory

_MADE_UP = 48


@dataclass(frozen=True)
class Trial:
    """A model with some subjects, at a fit's values."""

    bound: BoundModel
    shared: Values
    source: Source

    def draw(self) -> Values:
        """``(1, N, ...)`` values of every latent site of a subject."""
        run = self.bound.run(self.shared, self.source)
        return {site["name"]: run.value_of(site) for site in run.latent(per_subject=True)}

    def traits(self, own: Values, densities: bool = False) -> Values:
        """``(N, anything)``: all that the model says of each subject, at these values."""
        run = self.bound.run(self.shared, own)
        traits = {f"{x.name} {k}": x.moment(k)[0] for x in run.sites for k in ("mean", "variance")}
        for site in run.measurements if densities else ():  # a likelihood may have no moments
            with suppress(ValueError, NotImplementedError):
                density = site["fn"].log_prob(site["value"])
                traits[f"{site['name']} likelihood"] = run.by_subject(site, density, 0)[0]
        for site in run.latent(per_subject=True):
            if site["name"] not in self.source(torch.arange(1), 1).values:
                density = site["fn"].log_prob(site["value"])
                traits[f"{site['name']} prior"] = run.by_subject(site, density, 0)[0]
        return {name: _blank_failed(run, x) for name, x in traits.items()}

    def repeatable(self, own: Values, densities: bool = False) -> Values:
        """The traits, with NaN for those that chance or rounding would change, as in chaos."""
        nudged = {
            k: x * (1 + 1e-6) if x.is_floating_point() and (x % 1).any() else x
            for k, x in own.items()
        }
        first, second = self.traits(own, densities), self.traits(nudged, densities)
        unsure = {k: differs(x, second[k], 1e-4).any(1, True) for k, x in first.items()}
        means = (k for k in unsure if "mean" in k)
        doubtful = any(unsure[k].any() or not (first[k] % 1).nan_to_num().any() for k in means)
        # Random counts are often the same twice, but not in so many subjects.
        if self.bound.divisible and doubtful:
            rows = torch.arange(len(self.bound)).repeat(8)
            many, copies = self.on(rows), {k: x[:, rows] for k, x in own.items()}
            one, other = many.traits(copies, densities), many.traits(copies, densities)
            unsure = {k: x | differs(one[k], other[k], 1e-4).any() for k, x in unsure.items()}
        return {k: x.masked_fill(unsure[k], torch.nan) for k, x in first.items()}

    def on(self, rows: Tensor) -> "Trial":
        return replace(self, bound=self.bound.on(rows))

    def under(self, **changes: Any) -> "Trial":
        return replace(self, bound=replace(self.bound, **changes))


def _blank_failed(run: Run, values: Tensor) -> Tensor:
    return values.flatten(1).masked_fill(run.failed()[0, :, None], torch.nan).cpu().double()


def differs(one: Tensor, other: Tensor, tolerance: float = 3e-3) -> Tensor:
    """Where ``(N, anything)`` values differ by over this share of their size. No NaN does."""
    size = one.abs().nan_to_num(0, 0, 0)
    return (one - other).abs() > tolerance * (size + 0.1 * size.amax(1, keepdim=True))


@contextmanager
def trying(
    learned: Learned,
    model: Model,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    seed: int | None = 0,
) -> Iterator[Trial]:
    subjects = Subjects.among(args)
    with ONE_AT_A_TIME, seeded(seed), scoped_params(), poutine.block(), torch.no_grad():
        shared, source = learned.source(subjects.table)
        if learned.params:  # the model has to make them first
            Recorder(learned.plate, shared, source).record(model, args, kwargs)
        with holding_params(learned.params):
            bound = bind(model, subjects, kwargs, learned.plate, shared, source, batch=False)
            yield Trial(bound, shared, source)


def fingerprint(
    learned: Learned, memory: Memory, model: Model, kwargs: dict[str, Any]
) -> dict[str, Values]:
    """What the model says of made-up subjects, by which an edited one is known. It may be empty."""
    with suppress(Exception), trying(learned, model, (memory.example(_MADE_UP),), kwargs) as trial:
        own = trial.draw()
        return {"example": own, "traits": trial.repeatable(own, True)}
    return {}


def departure(
    learned: Learned, memory: Memory, model: Model, kwargs: dict[str, Any], marks: dict[str, Values]
) -> str | None:
    """How a model differs from the one that left this fingerprint, if it is seen to."""
    try:
        with trying(learned, model, (memory.example(_MADE_UP),), kwargs) as trial:
            traits = trial.traits(marks.get("example", {}), True)
    except (KeyError, ValueError) as error:
        return f"this one fails on subjects like the study's, with {error!r}"
    except Exception:  # it may need another device or dtype
        return None
    for name, x in marks["traits"].items():
        if name in traits and (x.shape != traits[name].shape or differs(x, traits[name]).any()):
            site, _, trait = name.rpartition(" ")
            return f"at the fitted values, this one gives site {site!r} another {trait}"
    return None
