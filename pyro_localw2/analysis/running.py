"""Bind a fit's model to some subjects, at its fitted values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from .._process import ONE_AT_A_TIME, seeded
from ..data.start import Start, start_of
from ..infer.fitting import as_fit
from ..infer.levels.models import arranged
from ..infer.memory.review import review
from ..infer.memory.statistics import anchored
from ..infer.memory.study import ENTANGLED, Memory
from ..infer.notices import Notices
from ..infer.result import Fit
from ..likelihood.applicability import OutOfReach, missing_likelihood
from ..likelihood.joint import Joint
from ..likelihood.terms import Broad
from ..model.bound import BoundModel, Own, bind
from ..model.params import holding_params, scoped_params
from ..model.plates import frame_of, is_occasion
from ..model.run import Recorder, Run, Simulation, Source, Values, is_parameter
from ..model.study import Study
from ..model.subjects import Data, Subjects
from ..model.supports import describe_support

_ANOTHER = "The fit was made with another model: {}. Pass the model that was fitted to load."


@dataclass(frozen=True)
class Fitted:
    """A bound model, with the fit's shared values and its population for these subjects."""

    fit: Fit
    bound: BoundModel
    shared: Values
    own: Source

    def map(self, read: Callable[[Run], Values], count: int, own: Own = None) -> Values:
        """``(count, N, ...)``, by default at fresh draws of the population."""
        return self.bound.map(read, self.shared, self.own if own is None else own, count)

    def on(self, rows: Tensor) -> "Fitted":
        bound = self.bound.on(rows)
        return Fitted(self.fit, bound, *self.fit.learned.source(bound.subjects.table))

    def under(self, subjects: Subjects) -> "Fitted":
        """On a design of the same kinds of arguments."""
        subjects = _as_the_study(self.fit, subjects, design=False)
        shared, own = self.fit.learned.source(subjects.table)
        bound = self.bound.given(subjects.args, self.bound.kwargs)
        plain = bound.run(shared, own)
        size = sum(site.recorded[0].numel() for site in plain.sites)
        return Fitted(self.fit, replace(bound, plain=plain, size=size), shared, own)

    def joint(self) -> Joint:
        """The density of each subject's data, or `OutOfReach` with the reason why there is none."""
        if reason := missing_likelihood(self.bound, filtered=True):
            raise OutOfReach(reason)
        learned = self.fit.learned
        others = {name: x for name, x in self.shared.items() if name not in learned.owned}
        joint = Joint.of(self.bound, learned.populations, others).planned()
        return replace(joint, broad=Broad(learned.broad))

    def study(self, times: Tensor | None = None, context: Tensor | None = None) -> Study:
        """The data as a loss reads them."""
        return Study(self.bound.plain.sites, times, context, len(self.bound))

    def as_fitted(self) -> Study:
        """The data at the times that the fit's loss was given, if any."""
        return self.study(getattr(self.fit.loss, "times", None))

    def is_the_study(self) -> bool:
        """Whether these are the fitted measurements and designs, as far as the fit knows them."""
        memory, table = self.fit.memory, self.bound.subjects.table
        digests = self.study().digest(), memory.design_of(table)
        return not memory.measurements or (memory.measurements, memory.design) == digests

    def replicate(self, count: int) -> tuple[Simulation, Tensor]:
        """``count`` simulations of the subjects, and their noise-free means."""
        outcomes = self.map(lambda run: run.outcomes() | {"mean": run.moment("mean")}, count)
        return Simulation.of(outcomes, [self.bound.plain]), outcomes["mean"]


def subjects_of(fit: Any, data: Data) -> Subjects:
    """Those of a model in long format are its groups of rows."""
    return Subjects.of(arranged(fit.model, data, fit.kwargs) if isinstance(fit, Fit) else data)


def fit_of(fit: Any, data: Data) -> Fit:
    return fit if isinstance(fit, Fit) else as_fit(fit, *Subjects.of(data).args)


@contextmanager
def running(fit: Any, data: Data, seed: int | None, *, design: bool = False) -> Iterator[Fitted]:
    """Check that the fit, its model and the data belong together, and put the params in place.

    The caller's param store, handlers and module weights are as they were afterwards.
    """
    subjects = subjects_of(fit, data)
    if not design and subjects.table is not None and subjects.table.values is None:
        raise ValueError("data is a design with no values. Pass the study's measurements.")
    fit = fit_of(fit, data)
    if fit.model is None:
        raise ValueError(
            "This fit was loaded without its model, so it can be sampled but not simulated. "
            "Open it with load(path, model)."
        )
    fit = fit if fit.memory.kept else _with_statistics(fit, subjects)
    if fit.memory.entangled:
        raise ValueError(ENTANGLED)
    if missing := [name for name in fit.memory.keywords if name not in fit.kwargs]:
        raise ValueError(
            f"The model was fitted with the keyword arguments {missing}, which a file does not "
            f"hold. Give them again, as in fit.kwargs[{missing[0]!r}] = ..."
        )
    learned = fit.learned
    subjects = _as_the_study(fit, _from_the_studys_start(fit, subjects), design)
    with ONE_AT_A_TIME, seeded(seed), scoped_params(), poutine.block(), torch.no_grad():
        shared, own = learned.source(subjects.table)
        recorder = Recorder(learned.plate, etas=learned.owned)
        _check_model(fit, recorder.record(fit.model, subjects.args, fit.kwargs))
        with holding_params(fit.params):
            bound = bind(fit.model, subjects, fit.kwargs, learned.plate, shared, own)
            if not bound.divisible:
                raise ValueError(
                    f"The plate {learned.plate!r} does not follow the number of subjects that the "
                    "model is given. Take its size from the arguments, as in pyro.plate(name, "
                    "len(data)), and subsample with fit(batch_size=...)."
                )
            yield Fitted(fit, bound, shared, own)


def _with_statistics(fit: Fit, subjects: Subjects) -> Fit:
    """A file of format 1 or 2 has none, so a model that takes any can only run on its study."""
    study = subjects.count == fit.subjects
    some = subjects if study else Subjects.among(subjects.take(torch.arange(2) % subjects.count))
    with ONE_AT_A_TIME, seeded(0):
        memory = Memory.of(fit.model, some, some.args, fit.kwargs)
    model = anchored(fit.model, memory.statistics)
    memory = review(memory, fit.learned, model, some, fit.kwargs, Notices(held=True))
    if memory.statistics and not study:
        raise ValueError(
            "The model takes a statistic of its subjects, such as a median, and this file does not "
            "hold the study's. Write it into the model as a number; or fit the study again, with "
            "guide=fit.guide, and save that."
        )
    known = replace(fit.memory, statistics=memory.statistics, entangled=memory.entangled)
    return replace(fit, model=anchored(model, memory.statistics), memory=known)


def _as_the_study(fit: Fit, subjects: Subjects, design: bool) -> Subjects:
    if (table := subjects.table) is None:
        return subjects
    return subjects.with_table(
        fit.memory.conformed(table, fit.learned.populations, simulated=design)
    )


def _from_the_studys_start(fit: Fit, subjects: Subjects) -> Subjects:
    """Subjects that do not say when their clock starts get the start of those that were fitted."""
    table, start = subjects.table, fit.learned.start
    stated = None if table is None else start_of(table.times)
    if table is None or start is None or stated is None or not stated.assumed:
        return subjects
    return subjects.with_table(
        table.replace(start=Start(torch.tensor(start, dtype=torch.float64), False))
    )


def _check_model(fit: Fit, nodes: dict[str, Any]) -> None:
    learned, store = fit.learned, pyro.get_param_store()
    latent = {name: site for name, site in nodes.items() if is_parameter(site)}
    params = [name for name, site in nodes.items() if site["type"] == "param"]
    expected = [name for name, role in learned.roles.items() if role != "derived"]
    if missing := [name for name in {*expected, *fit.params} if name not in [*latent, *params]]:
        raise ValueError(_ANOTHER.format(f"this one has no site {sorted(missing)}"))
    extra = [k for k, site in latent.items() if k not in learned.roles and not is_occasion(site)]
    if extra := extra + [name for name in params if name in store and name not in fit.params]:
        raise ValueError(_ANOTHER.format(f"it has no value for {extra}"))
    for name, value in fit.params.items():
        if store[name].shape != value.shape:
            raise ValueError(_ANOTHER.format(f"its param {name!r} has shape {tuple(value.shape)}"))
    for site in (site for population in learned.populations for site in population.sites.values()):
        support = describe_support(latent[site.name]["fn"].support) or site.support
        if support["kind"] != site.support["kind"]:
            raise ValueError(_ANOTHER.format(f"its site {site.name!r} has another support"))
    sites = Run(nodes, (), learned.plate, []).measurements
    if not sites or not all(frame_of(site, learned.plate) for site in sites):
        raise ValueError(_ANOTHER.format(f"this one observes nothing in a plate {learned.plate!r}"))
