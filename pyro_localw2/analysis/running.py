"""Run a fit's model at its fitted values, on any stack of subjects."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..dynamics.solution import collecting
from ..infer.params import write_params
from ..infer.plates import Message, frame_of, is_latent
from ..infer.population import Draw
from ..infer.process import ONE_AT_A_TIME, seeded
from ..infer.result import Fit
from ..infer.subjects import Data, Subjects
from ..infer.supports import describe_support
from .arguments import check_fit
from .reading import is_parameter, measured_sites, nodes, subject_first

Values = dict[str, Tensor]

_VALUES_PER_RUN = 400_000
_ANOTHER = "The fit was made with another model: {}. Pass the model that was fitted to load."


class Runner:
    """Runs the model with each shared site at its fitted value. Get one from `running`."""

    def __init__(self, fit: Fit, subjects: Subjects) -> None:
        self.fit, self.subjects, self.plate = fit, subjects, fit._plate
        self.everyone = torch.arange(subjects.count)
        self.inputs = [
            each.encoding.of_values(subjects.table, subjects.count) for each in fit._populations
        ]
        self.shared = {k: x[0] for k, x in fit._table.items() if fit._roles[k] == "shared"}
        for population in fit._populations:
            self.shared |= population.shared_values()
        self.rows_per_run = subjects.count

    def draws(self, rows: Tensor) -> list[Draw]:
        """A draw from each of the fit's populations, at the covariates of each of ``rows``."""
        pairs = zip(self.fit._populations, self.inputs, strict=True)
        return [each.draw(len(rows), None if x is None else x[rows]) for each, x in pairs]

    def population(self, rows: Tensor) -> Values:
        return {name: x for draw in self.draws(rows) for name, x in draw.values.items()}

    def constrain(self, standard: Tensor) -> Values:
        """The continuous learned sites, from all generators' ``(rows, width)`` output."""
        populations = self.fit._populations
        values: Values = {}
        parts = standard.split([each.width for each in populations], -1)
        for population, part in zip(populations, parts, strict=True):
            values |= population.constrain(part.to(population.loc)) if population.width else {}
        return values

    def trace(self, rows: Tensor, values: Mapping[str, Tensor]) -> Trace:
        """One run, with ``(len(rows), ...)`` values. The model draws the sites that have none."""
        given = _Given(self.plate, len(rows), {**self.shared, **values})
        with poutine.trace() as recorder, given, collecting() as solutions:
            self.fit.model(*self.subjects.take(rows), **self.fit.kwargs)
        vars(recorder.trace)["solutions"] = solutions
        return recorder.trace

    def map(
        self, read: Callable[[Trace, str], Values], rows: Tensor, values: Values | None = None
    ) -> Values:
        """``read`` of as many runs as ``rows`` need, joined. By default at population draws."""
        parts = []
        for start in range(0, len(rows), self.rows_per_run):
            part = slice(start, start + self.rows_per_run)
            if values is None:
                given = self.population(rows[part])
            else:
                given = {name: value[part] for name, value in values.items()}
            parts.append(read(self.trace(rows[part], given), self.plate))
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def probe(self) -> Trace:
        """One run of the study itself, at fresh draws."""
        return self.trace(self.everyone, self.population(self.everyone))


@contextmanager
def running(fit: Fit, data: Data, seed: int | None, *, design: bool = False) -> Iterator[Runner]:
    """Check that the fit, its model and the data belong together, and put the params in place.

    The caller's param store, handlers and module weights are as they were afterwards.
    """
    check_fit(fit)
    if fit.model is None:
        raise ValueError(
            "This fit was loaded without its model, so it can be sampled but not simulated. "
            "Open it with load(path, model)."
        )
    subjects = Subjects.of(data)
    if not design and subjects.table is not None and subjects.table.values is None:
        raise ValueError("data is a design with no values. Pass the study's measurements.")
    with (
        ONE_AT_A_TIME,
        seeded(seed),
        pyro.get_param_store().scope(),
        poutine.block(),
        pyro.validation_enabled(False),
        torch.no_grad(),
    ):
        runner = Runner(fit, subjects)
        trace = runner.probe()
        _check_model(fit, trace)
        size = sum(site["value"].numel() for site in measured_sites(trace)) // subjects.count
        runner.rows_per_run = max(_VALUES_PER_RUN // size, 64)
        with _fitted_params(fit.params):
            yield runner


@contextmanager
def _fitted_params(params: Values) -> Iterator[None]:
    state = pyro.get_param_store().get_state()
    before = {name: state["params"][name].detach().clone() for name in params}
    try:
        write_params(params)
        yield
    finally:
        for name, value in before.items():
            state["params"][name].data.copy_(value)


class _Given(Messenger):
    def __init__(self, plate: str, subjects: int, values: Values) -> None:
        super().__init__()
        self.plate, self.subjects, self.values = plate, subjects, values

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            if msg["name"] == self.plate:
                self._check_plate(msg["fn"])
        elif msg["name"] in self.values and is_latent(msg):
            msg["value"] = self._arranged(msg, self.values[msg["name"]])

    def _arranged(self, msg: Message, value: Tensor) -> Tensor:
        shape, frame = list(msg["fn"].shape()), frame_of(msg, self.plate)
        if value.numel() != torch.Size(shape).numel():
            raise ValueError(
                _ANOTHER.format(f"its site {msg['name']!r} has another shape or other plates")
            )
        if frame is None or frame.dim is None:
            return value.reshape(shape)
        axis = len(msg["fn"].batch_shape) + frame.dim
        return value.reshape(shape.pop(axis), *shape).movedim(0, axis)

    def _check_plate(self, plate: Any) -> None:
        if plate.size != self.subjects or (plate.subsample_size or plate.size) != plate.size:
            raise ValueError(
                f"The plate {self.plate!r} holds {plate.subsample_size or plate.size} subjects "
                f"when the model is given {self.subjects}. Take its size from the arguments, as "
                "in pyro.plate(name, len(data)), and subsample with fit(batch_size=...)."
            )


def _check_model(fit: Fit, trace: Trace) -> None:
    latent = {name: site for name, site in nodes(trace).items() if is_parameter(site)}
    fitted = {name: site for each in fit._populations for name, site in each.sites.items()}
    store = pyro.get_param_store()
    params = [name for name, site in nodes(trace).items() if site["type"] == "param"]
    expected = [name for name, role in fit._roles.items() if role != "derived"]
    if missing := [name for name in {*expected, *fit.params} if name not in [*latent, *params]]:
        raise ValueError(_ANOTHER.format(f"this one has no site {sorted(missing)}"))
    extra = [name for name in latent if name not in fit._roles]
    if extra := extra + [name for name in params if name in store and name not in fit.params]:
        raise ValueError(_ANOTHER.format(f"it has no value for {extra}"))
    for name, value in fit.params.items():
        if store[name].shape != value.shape:
            raise ValueError(_ANOTHER.format(f"its param {name!r} has shape {tuple(value.shape)}"))
    for name, site in fitted.items():
        support = describe_support(latent[name]["fn"].support) or site.support
        if support["kind"] != site.support["kind"]:
            raise ValueError(_ANOTHER.format(f"its site {name!r} has another support"))
    sites = measured_sites(trace)
    if not sites or not all(frame_of(site, fit._plate) for site in sites):
        raise ValueError(_ANOTHER.format(f"this one observes nothing in a plate {fit._plate!r}"))


def kept_sites(runner: Runner, trace: Trace) -> dict[str, Message]:
    """The per-subject sites that the model draws from its own distribution."""
    owned = {name for each in runner.fit._populations for name in each.sites}
    return {
        name: site
        for name, site in nodes(trace).items()
        if is_parameter(site) and frame_of(site, runner.plate) and name not in owned
    }


def own_values(trace: Trace, plate: str) -> Values:
    """Each latent or deterministic site that has a value per subject, subjects first."""
    values: Values = {}
    for name, site in nodes(trace).items():
        frame = frame_of(site, plate) if site["type"] == "sample" else None
        if frame is not None and is_parameter(site):
            values[name] = subject_first(site, plate, site["value"])
        elif site.get("infer", {}).get("_deterministic"):
            size = nodes(trace)[plate]["fn"].size
            values |= {name: site["value"]} if site["value"].shape[:1] == (size,) else {}
    return values
