"""A model with its data: the one way in which a user's model is run."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor

from .._devices import common_device
from .._process import aside
from .decentring import eta_of
from .dropout import with_planned_times
from .plates import Message, subject_plate
from .run import Draw, Ending, Model, Recorder, Run, Simulation, Source, Values
from .subjects import Subjects

Own = Values | Source | None

_VALUES_PER_RUN = 400_000
"""More than this saves no overhead, and leaves the processor's cache."""
_RUNS_DESPITE = 8
"""A simulator may also raise by chance, and so again once the culprits are replaced."""


@dataclass(frozen=True, eq=False)
class BoundModel:
    """Simulates the subjects, or gives their likelihood, for a batch of draws.

    ``own`` gives the per-subject sites: as ``(count, N, ...)`` values, or as a `Source`. ``shared``
    gives the others. The model itself draws a site that is in neither. Get one from `bind`.
    """

    model: Model
    subjects: Subjects
    kwargs: dict[str, Any]
    plate: str
    depth: int
    """How many axes the model's plates take."""
    batchable: bool
    """Whether the model is seen to give the same results under one more axis."""
    divisible: bool
    """Whether its plate follows its arguments, so that `on` can be used."""
    size: int
    """The number of values in one subject's trajectories."""
    plain: Run = field(repr=False)
    """A run of the subjects that were first bound, with one value for each."""

    def on(self, rows: Tensor) -> "BoundModel":
        """The same model on some of its subjects, in this order. A row may be repeated."""
        some = replace(self.subjects, args=self.subjects.take(rows), count=len(rows))
        return replace(self, subjects=some)

    def given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "BoundModel":
        """The same model on other arguments of the same kinds."""
        subjects = replace(Subjects.among(args), common=self.subjects.common)
        return replace(self, subjects=_planned(subjects, self.plain), kwargs=kwargs)

    def __len__(self) -> int:
        return self.subjects.count if self.divisible else self.plain.subjects

    def run(
        self,
        shared: Mapping[str, Tensor],
        own: Own,
        copies: int = 1,
        like: Run | None = None,
    ) -> Run:
        """One run; where the model subsamples, of the subjects of ``like`` if it is given."""
        outer = (copies,) + (1,) * self.depth if copies > 1 else ()
        source = (lambda *_: Draw(own)) if isinstance(own, dict) else own
        recorder = Recorder(self.plate, shared, source, outer, like.nodes if like else None)
        try:
            nodes = recorder.record(self.model, self.subjects.args, self.kwargs)
        except Exception as error:
            if not (self.divisible and recorder.draw.values):
                raise
            return self._despite(error, shared, recorder.draw, copies)
        return Run(nodes, outer, self.plate, recorder.solutions, self.plain.ending)

    def _despite(
        self, error: Exception, shared: Mapping[str, Tensor], draw: Draw, copies: int
    ) -> Run:
        """Find by halving the draws on which the model raises, and run a typical one for them."""
        count, strict = copies * len(self), replace(self, divisible=False)
        values = {name: x.reshape(count, -1) for name, x in draw.values.items()}

        def raises(rows: Tensor, draws: Tensor) -> bool:
            with suppress(Exception), poutine.block():
                strict.on(rows % len(self)).run(shared, {k: x[draws] for k, x in values.items()})
                return False
            return True

        def culprits(rows: Tensor) -> list[int]:
            twice = rows.repeat(2) if len(rows) == 1 else rows  # a lone subject may be squeezed
            if not raises(twice, twice):
                return []
            if len(rows) == 1:
                return rows.tolist()
            return [x for half in rows.chunk(2) for x in culprits(half)]

        rows, typical = torch.arange(count), _typical(values)
        if all(raises(rows[:2], typical.repeat(2)[: min(count, 2)]) for _ in range(3)):
            raise error  # it is no fault of some draws
        failed = torch.zeros(count, dtype=torch.bool)
        for _ in range(_RUNS_DESPITE):
            failed[[x for half in rows[~failed].chunk(2) for x in culprits(half)]] = True
            others = {name: x[torch.where(failed, typical, rows)] for name, x in values.items()}
            with suppress(Exception):
                run = strict.run(shared, partial(_drawn, Draw(others, draw.log_weight)), copies)
                return replace(run, raised=(rows[failed], f"{type(error).__name__}: {error}"))
        error.add_note("If the model raises by chance, catch that and give the subject NaN.")
        raise error

    @pyro.validation_enabled(False)
    def simulate(
        self, shared: Mapping[str, Tensor], own: Source | None, count: int, like: Run | None = None
    ) -> Simulation:
        """``count`` simulations, with their runs and gradients."""
        runs = [self.run(shared, own, count if self.batchable else 1, like)]
        runs += [self.run(shared, own, 1, runs[0]) for _ in range(count - runs[0].copies)]
        return Simulation.of(_joined([run.outcomes() for run in runs]), runs)

    def log_likelihood(self, shared: Mapping[str, Tensor], own: Values, count: int) -> Tensor:
        """``(count, N)``, and ``-inf`` for a subject that failed."""
        return self.map(lambda run: {"": run.log_likelihood()}, shared, own, count)[""]

    @torch.no_grad()
    @pyro.validation_enabled(False)
    def map(
        self, read: Callable[[Run], Values], shared: Mapping[str, Tensor], own: Own, count: int
    ) -> Values:
        """``read`` of ``count`` copies of the subjects, in as few runs as memory allows."""
        subjects = len(self)
        most = max(1, _VALUES_PER_RUN // (subjects * self.size))
        most = most if self.batchable or self.divisible else 1
        parts = []
        for start in range(0, count, most):
            copies = min(most, count - start)
            part = slice(start, start + copies)
            values = {k: x[part] for k, x in own.items()} if isinstance(own, dict) else own
            if self.batchable or copies == 1:
                parts.append(read(self.run(shared, values, copies)))
            else:
                stacked = read(self.on(torch.arange(subjects).repeat(copies)).run(shared, values))
                parts.append({k: x[0].unflatten(0, (copies, subjects)) for k, x in stacked.items()})
        return _joined(parts)

    def own_values(self, run: Run) -> Values:
        """Each latent or deterministic site that has a value for each subject."""
        values = {site["name"]: run.value_of(site) for site in run.latent(per_subject=True)}
        for name, site in self.plain.nodes.items():
            shape = site["value"].shape if site.get("infer", {}).get("_deterministic") else ()
            if shape[:1] == (self.plain.subjects,):
                value = run.nodes[name]["value"].reshape(-1, run.subjects, *shape[1:])
                values[name] = value.expand(run.copies, *value.shape[1:])
        return {name: values[name] for name in run.nodes if name in values}


@pyro.validation_enabled(False)
def bind(
    model: Model,
    subjects: Subjects,
    kwargs: dict[str, Any],
    plate: str,
    shared: Mapping[str, Tensor],
    own: Source | None,
    *,
    batch: bool = True,
) -> BoundModel:
    """Try the model at such values as it will be given, to see how it can be run."""
    with aside(), torch.no_grad(), poutine.block():
        recorder = Recorder(plate, shared, own)
        try:
            nodes = recorder.record(model, subjects.args, kwargs)
        except Exception:  # perhaps only on an extreme draw
            if not recorder.draw.values:
                raise
            count = len(recorder.nodes[plate]["value"])
            own = partial(_alike, recorder.draw.values, subjects=count)
            recorder = Recorder(plate, shared, own)
            nodes, batch = recorder.record(model, subjects.args, kwargs), False
        plain = Run(nodes, (), plate, recorder.solutions)
        if missing := [x for x in (*shared, *recorder.draw.values) if x not in plain.nodes]:
            raise ValueError(
                f"The model has no site {missing}, which was learned with another model. Pass "
                "that one, or make a new guide."
            )
        if not plain.measurements or any(site["is_observed"] for site in plain.measurements):
            subject_plate(plain.nodes, plate)
        for site in plain.sites:
            common_device(**{"the data": site.recorded, f"site {site.name!r}": site.simulated})
        events = tuple(site.name for site in plain.sites if site.ends_subjects())
        unrecorded = tuple(site.name for site in plain.sites if site.stops_unrecorded())
        plain = replace(plain, ending=Ending(events, unrecorded))
        if (planned := _planned(subjects, plain)).table is not subjects.table:
            return bind(model, planned, kwargs, plate, shared, own, batch=batch)
        samples = [site for site in plain.nodes.values() if site["type"] == "sample"]
        depth = max(-(frame.dim or 0) for site in samples for frame in site["cond_indep_stack"])
        size = sum(site.recorded[0].numel() for site in plain.sites)
        bound = BoundModel(model, subjects, kwargs, plate, depth, False, False, size, plain)
        with suppress(Exception):  # whatever a model raises on an extra axis, it runs without one
            bound = replace(bound, batchable=batch and _batches_exactly(bound, shared, own))
        for count in reversed(range(max(len(subjects.doubtful), 1))):
            for common in combinations(subjects.doubtful, count):
                if _follows(bound, settled := replace(subjects, common=common), shared, own):
                    return replace(bound, subjects=settled, divisible=True)
    return bound


def _planned(subjects: Subjects, run: Run) -> Subjects:
    """With times to simulate a subject at, after the data's has been stopped."""
    ruled = [x for x in run.sites if x.until is not None or x.ended_by is not None]
    if not ruled:
        return subjects
    if subjects.table is not None:
        return subjects.with_table(with_planned_times(subjects.table))
    if any(x.data is not None and with_planned_times(x.data) is not x.data for x in ruled):
        raise ValueError(
            f"observe({ruled[0].name!r}) stops subjects, so it needs the times at which they would "
            "have been measured. Pass the Trajectories as a positional argument of the model."
        )
    return subjects


def _typical(values: Values) -> Tensor:
    """``(1,)``: the one of the ``(count, size)`` draws that is nearest to their middle."""
    ranks = torch.cat([x.argsort(0).argsort(0).cpu() for x in values.values()], 1)
    return (ranks - len(ranks) / 2).abs().amax(1).argmin()[None]


def _drawn(draw: Draw, *_: Any) -> Draw:
    return draw


def _alike(values: Values, rows: Tensor, copies: int, *, subjects: int) -> Draw:
    flat = {name: x.reshape(subjects, -1) for name, x in values.items()}
    return Draw({name: x[_typical(flat).repeat(copies * len(rows))] for name, x in flat.items()})


def _follows(bound: BoundModel, subjects: Subjects, shared: Mapping[str, Tensor], own: Own) -> bool:
    """Whether the model runs on another number of these subjects, and has them all in its plate."""
    count = 3 if subjects.count == 2 else 2
    with suppress(Exception):
        whole = bound.plain.nodes[bound.plate]["fn"].size == bound.plain.subjects == subjects.count
        part = replace(bound, subjects=subjects).on(torch.arange(count) % subjects.count)
        return whole and all(len(site.recorded) == count for site in part.run(shared, own).sites)
    return False


def _batches_exactly(bound: BoundModel, shared: Mapping[str, Tensor], own: Source | None) -> bool:
    """Whether a batched run agrees with a plain run at the same parameters."""
    batched = bound.run(shared, own, 2, bound.plain)
    outside = {x["name"]: x["value"][1] for x in batched.latent(False) if x["name"] not in shared}
    inside = {x["name"]: batched.value_of(x)[1] for x in batched.latent(True)}
    again = bound.run({**shared, **outside}, inside, 1, bound.plain)
    for both, one in zip(batched.sites, again.sites, strict=True):
        for moment in ("mean", "variance"):
            wide, narrow = getattr(both.base, moment), getattr(one.base, moment)
            if narrow.isnan().all():  # a Cauchy has no moments
                wide, narrow = both.gaps()[0], one.gaps()[0]
            slack = 1e-6 * float(narrow.nan_to_num(0, 0, 0).abs().median())
            wide = wide.reshape(2, *narrow.shape)[1]
            if not torch.allclose(wide, narrow, rtol=1e-3, atol=slack, equal_nan=True):
                return False
    return True


def _joined(parts: list[Values]) -> Values:
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class _Reached(Exception):
    pass


class _Until(Messenger):
    def __init__(self, names: Iterable[str]) -> None:
        super().__init__()
        self.left = set(names)

    def _pyro_post_sample(self, msg: Message) -> None:
        self.left -= {msg["name"], eta_of(msg["name"])}
        if not self.left:
            raise _Reached


def as_far_as(bound: BoundModel, names: list[str], *, gradient: bool = False) -> BoundModel:
    """Its runs end with the last of these sites, which spares their solves and observations.

    They have a ``gradient`` even under `map`.
    """

    def head(*args: Any, **kwargs: Any) -> None:
        with suppress(_Reached), _Until([bound.plate, *names]), torch.set_grad_enabled(gradient):
            bound.model(*args, **kwargs)

    return replace(bound, model=head)
