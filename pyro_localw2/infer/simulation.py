"""Simulate a study under a guide: the step that every population loss starts with."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuideList
from pyro.poutine.messenger import Messenger
from pyro.poutine.replay_messenger import ReplayMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .._devices import common_device
from ..dynamics.solution import collecting
from ..transport.residuals import hold_after
from .guide import PopulationGuide, Substitute
from .observations import Observation, read_observation
from .plates import Message, Trace, frame_of, is_latent, is_measurement, subject_plate
from .study import Study, join, last_indices

Model = Callable[..., Any]


def population_guides(guide: Any) -> list[PopulationGuide]:
    """The guide itself, or those of its parts, that hold a population."""
    if isinstance(guide, AutoGuideList):
        return [found for part in guide for found in population_guides(part)]
    return [guide] if isinstance(guide, PopulationGuide) else []


def only_populations(guide: Any) -> bool:
    if isinstance(guide, AutoGuideList):
        return all(map(only_populations, guide))
    return isinstance(guide, PopulationGuide)


@dataclass(frozen=True)
class Run:
    """One run of the model, batched over plates of shape ``outer``."""

    trace: Trace
    outer: tuple[int, ...]
    plate: str
    sites: list[Observation]

    @property
    def copies(self) -> int:
        return self.outer[0] if self.outer else 1

    def latent(self, per_subject: bool) -> list[Message]:
        sites = filter(is_latent, self.trace.nodes.values())
        return [site for site in sites if bool(frame_of(site, self.plate)) == per_subject]

    def by_subject(self, site: Message, values: Tensor, event_dim: int) -> Tensor:
        """A site's value or log probability as ``(copies, N, anything else)``."""
        frame = frame_of(site, self.plate)
        assert frame is not None and frame.dim is not None
        values = values.movedim(frame.dim - event_dim, 1 if self.outer else 0)
        return values.reshape(self.copies, frame.size, -1)

    def failed(self) -> Tensor:
        """``(copies, N)``: the subjects for which a solver gave up."""
        like = self.sites[0].simulated
        failed = torch.zeros(like.shape[:2], dtype=torch.bool, device=like.device)
        for report in self.trace.solutions:
            if not report.any_failed:
                continue
            if report.failed.numel() == failed.numel():
                failed |= report.failed.reshape(failed.shape)
            else:
                aligned = report.failed.shape[-1:] == failed.shape[-1:]
                failed |= report.failed.reshape(-1, failed.shape[1] if aligned else 1).any(0)
        return failed


@dataclass(frozen=True)
class Simulation:
    """``K`` simulations of the same subjects."""

    runs: list[Run]
    values: Tensor
    """``(K, N, T, D)``: finite, and before any censoring or dropout."""
    failed: Tensor
    """``(K, N)``: the solver gave up, or a measured value was not finite."""
    last: Tensor | None
    """``(K, N, 1, D)``: where a stopping rule ended each subject."""

    @staticmethod
    def of(runs: list[Run], mask: Tensor) -> "Simulation":
        each = [join([site.simulated for site in run.sites]) for run in runs]
        values = each[0] if len(each) == 1 else torch.cat(each)
        failed = runs[0].failed() if len(runs) == 1 else torch.cat([run.failed() for run in runs])
        if not math.isfinite(values.detach().sum()):
            finite = values.isfinite()
            failed = failed | (mask & ~finite).flatten(2).any(2)
            values = torch.where(finite, values, 0.0)
        lasts = [x for run in runs if (x := last_indices(run.sites, simulated=True)) is not None]
        return Simulation(runs, values, failed, torch.cat(lasts) if lasts else None)

    @cached_property
    def failures(self) -> int:
        return int(self.failed.sum())

    def censored(self, study: Study) -> Tensor:
        """The values at the data's limits. The gradient passes, or none could leave a limit."""
        if study.limits is None:
            return self.values
        fixed = self.values.detach()
        return fixed.clamp(*study.limits) + (self.values - fixed)

    def recorded(self, study: Study) -> Tensor:
        """What would have been recorded, in the data's units, with zeros under the mask.

        A failed subject is put beyond all the others, so that failing never pays.
        """
        values = torch.where(study.mask, hold_after(self.censored(study), self.last), 0.0)
        if not self.failures:
            return values
        others = torch.cat([study.observed, values.detach()[~self.failed]])
        low, high = others.amin(0), others.amax(0)
        return torch.where(self.failed[..., None, None], (2 * high - low) * study.mask, values)

    @property
    def stochastic(self) -> bool:
        return any(report.stochastic for report in self.runs[0].trace.solutions)


class _Batch(Messenger):
    """Batch the sites that the model samples itself, and keep the subjects of an earlier run."""

    def __init__(self, outer: tuple[int, ...], earlier: Trace | None) -> None:
        super().__init__()
        self.outer, self.earlier = outer, earlier

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            if self.earlier is not None:
                msg["value"] = self.earlier.nodes[msg["name"]]["value"]
        elif self.outer and msg["value"] is None:
            msg["fn"] = msg["fn"].expand(torch.broadcast_shapes(self.outer, msg["fn"].batch_shape))


class Simulator:
    """Runs one model under one guide, in one batched run where the model is seen to allow it."""

    def __init__(self, model: Model, guide: Any, plate: str | None = None) -> None:
        self.model, self.guide = model, guide
        self.parts = population_guides(guide)
        self.direct = only_populations(guide)
        self.plate = plate
        self.depth: int | None = None
        self.batchable = False

    def runs(
        self, count: int, args: tuple[Any, ...], kwargs: dict[str, Any], earlier: Run | None = None
    ) -> list[Run]:
        """Runs that hold ``count`` simulations, of the subjects of ``earlier`` if it is given."""
        for part in self.parts if self.direct else ():
            part._prepare(*args, **kwargs)
        if self.depth is None:
            with torch.random.fork_rng(), torch.no_grad(), poutine.block():
                self._probe(args, kwargs)
        assert self.depth is not None
        if self.batchable and count > 1:
            return [self._run((count,) + (1,) * self.depth, args, kwargs, earlier)]
        runs = [self._run((), args, kwargs, earlier)]
        return runs + [self._run((), args, kwargs, runs[0]) for _ in range(count - 1)]

    def _run(
        self,
        outer: tuple[int, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        earlier: Run | None = None,
        model: Model | None = None,
    ) -> Run:
        before = None if earlier is None else earlier.trace
        with ExitStack() as stack:
            # Validation would raise on a diverged draw, which the loss has to see and count.
            stack.enter_context(pyro.validation_enabled(False))
            guided = None if self.direct else self._guide_trace(args, kwargs, before)
            recorder = stack.enter_context(poutine.trace())
            stack.enter_context(_Batch(outer, before))
            if guided is not None:
                stack.enter_context(_Replay(guided))
            for part in self.parts if self.direct else ():
                stack.enter_context(Substitute(part, outer, args, kwargs))
            solutions = stack.enter_context(collecting())
            (model or self.model)(*args, **kwargs)
        trace: Trace = recorder.trace
        trace.solutions = solutions
        if self.depth is None:
            self.plate = subject_plate(
                trace, self.plate or next((p.plate for p in self.parts), None)
            )
        assert self.plate is not None
        observed = [site for site in trace.nodes.values() if is_measurement(site)]
        if not observed:
            subject_plate(trace, self.plate)
        return Run(
            trace, outer, self.plate, [read_observation(x, self.plate, outer) for x in observed]
        )

    def _guide_trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], earlier: Trace | None
    ) -> Trace:
        with poutine.trace() as recorder, _Batch((), earlier):
            self.guide(*args, **kwargs)
        return recorder.trace

    def _probe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        plain = self._run((), args, kwargs)
        for site in plain.sites:
            common_device(**{"the data": site.observed, f"site {site.name!r}": site.simulated})
        owned = [name for part in self.parts for name in part._learned.sites]
        if missing := [name for name in owned if name not in plain.trace.nodes]:
            raise ValueError(
                f"The model has no site {missing}, which the guide has learned. It belongs to "
                "another model: pass that one, or make a new guide."
            )
        samples = [site for site in plain.trace.nodes.values() if site["type"] == "sample"]
        self.depth = max(-(f.dim or 0) for site in samples for f in site["cond_indep_stack"])
        if self.direct:
            try:
                self.batchable = self._batches_exactly(args, kwargs, plain)
            except Exception:  # whatever a model raises on an extra axis, it runs without one
                self.batchable = False

    def _batches_exactly(self, args: tuple[Any, ...], kwargs: dict[str, Any], plain: Run) -> bool:
        """Whether a batched run agrees with a plain run at the same parameters."""
        assert self.depth is not None
        batched = self._run((2,) + (1,) * self.depth, args, kwargs, plain)
        values = {
            name: site["value"][1].reshape(plain.trace.nodes[name]["value"].shape)
            for name, site in batched.trace.nodes.items()
            if is_latent(site) and site["value"].numel() > plain.trace.nodes[name]["value"].numel()
        }

        def fixed(*args: Any, **kwargs: Any) -> None:
            with _Fix(values):
                self.model(*args, **kwargs)

        again = self._run((), args, kwargs, plain, fixed)
        for both, one in zip(batched.sites, again.sites, strict=True):
            for moment in ("mean", "variance"):
                wide, narrow = getattr(both.base, moment), getattr(one.base, moment)
                wide = wide.reshape(2, *narrow.shape)[1]
                slack = 1e-6 * float(narrow.nan_to_num(0, 0, 0).abs().median())
                if not torch.allclose(wide, narrow, rtol=1e-3, atol=slack):
                    return False
        return True


class _Fix(Messenger):
    def __init__(self, values: dict[str, Tensor]) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, msg: Message) -> None:
        msg["value"] = self.values.get(msg["name"], msg["value"])


class _Replay(ReplayMessenger):
    """Replay a guide, but not a plate that has kept the size of other data."""

    trace: Trace

    def _pyro_sample(self, msg: Message) -> None:
        guided = self.trace.nodes.get(msg["name"])
        if guided and site_is_subsample(msg) and guided["fn"].size != msg["fn"].size:
            raise ValueError(
                f"The guide's plate {msg['name']!r} has {guided['fn'].size} subjects, but the "
                f"model's has {msg['fn'].size}. Pyro's own autoguides keep the size that they "
                "first saw: make a new guide, or give it create_plates=."
            )
        super()._pyro_sample(msg)
