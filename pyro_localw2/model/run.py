"""One run of a model at given values, and all that can be read from it, subject by subject."""

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import pyro
import torch
from pyro.distributions import Delta
from pyro.distributions.util import broadcast_shape
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..dynamics.solution import Solution, collecting
from ..transport.residuals import hold_after
from .decentring import eta_of, follow, standard_site
from .observations import Observation, unwrapped
from .observe import Measured
from .plates import Message, Nodes, frame_of, is_latent, is_measurement, subject_dim
from .sites import arranged
from .study import Study, join, last_indices

Model = Callable[..., Any]
Values = dict[str, Tensor]


class Draw(NamedTuple):
    values: Values
    """Each per-subject site, ``(count, *shape)``."""
    log_weight: Tensor | None = None
    """``(count,)`` log probability of the choices that a gradient cannot pass through."""


class Ending(NamedTuple):
    """How a study's subjects come to an end, which only the whole of it can show."""

    events: tuple[str, ...] = ()
    """The sites of the events after which nothing is measured."""
    unrecorded: tuple[str, ...] = ()
    """The sites that lack the value which met their stopping rule."""


Source = Callable[[Tensor, int], Draw]
"""Draws for the subjects in the plate, given their indices and a number of copies of them."""


class Recorder(Messenger):
    """Give sites their values as the model reaches them, and keep every site.

    The run is batched over plates of shape ``outer``. A site that gets no value is drawn by the
    model, and a plate that subsamples takes the subjects that it had in ``earlier``. A site
    follows from its eta if that is given, or is among the ``etas``.
    """

    def __init__(
        self,
        plate: str | None,
        shared: Mapping[str, Tensor] | None = None,
        own: Source | None = None,
        outer: tuple[int, ...] = (),
        earlier: Nodes | None = None,
        etas: Container[str] = (),
    ) -> None:
        super().__init__()
        self.plate, self.shared, self.own = plate, shared or {}, own
        self.outer, self.earlier, self.etas = outer, earlier, etas
        self.nodes: Nodes = {}
        self.draw = Draw({})

    def record(self, model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Nodes:
        # Validation would raise on a diverged draw, which the caller has to see and count.
        with pyro.validation_enabled(False), collecting() as self.solutions, self:
            model(*args, **kwargs)
        return self.nodes

    def _pyro_sample(self, msg: Message) -> None:
        self._assign(msg)

    def _assign(self, msg: Message) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            self._keep_subjects(msg)
        elif msg["value"] is not None:
            conditioned = not msg["cond_indep_stack"] and _is_conditioned(name)
            if conditioned or _is_masked_point(msg["fn"]):
                msg["infer"] = {**msg["infer"], "_deterministic": True}  # held, and not measured
        elif name in self.shared or name in self.draw.values:
            msg["infer"] = {**msg["infer"], "learned": True}
            msg["value"] = self._given(msg)
        elif eta_of(name) in self.draw.values or eta_of(name) in self.etas:
            self._decentre(msg)
        elif self.outer:
            msg["fn"] = msg["fn"].expand(broadcast_shape(self.outer, msg["fn"].batch_shape))

    def _decentre(self, msg: Message) -> None:
        self._assign(eta := standard_site(msg))
        eta["value"] = eta["fn"].rsample() if eta["value"] is None else eta["value"]
        self.nodes[eta["name"]] = eta
        follow(msg, eta["value"])

    def _pyro_post_sample(self, msg: Message) -> None:
        if msg["name"] in self.nodes and not site_is_subsample(msg):
            raise ValueError(f"The model has two sites named {msg['name']!r}. Rename one.")
        if msg["name"] == self.plate and self.own is not None:
            self.draw = self.own(torch.as_tensor(msg["value"]), math.prod(self.outer))
        self.nodes[msg["name"]] = dict(msg)

    def _pyro_post_param(self, msg: Message) -> None:
        self.nodes[msg["name"]] = dict(msg)

    def _given(self, msg: Message) -> Tensor:
        name, inside = msg["name"], frame_of(msg, self.plate) is not None
        if inside != (name in self.draw.values):
            raise ValueError(
                f"Site {name!r} has moved into or out of the plate {self.plate!r}. Its values were "
                "learned with another model: pass that one, or make a new guide."
            )
        try:
            if not inside:
                return self.shared[name].reshape(msg["fn"].shape())
            if name == next(iter(self.draw.values)):
                msg["infer"]["log_weight"] = self.draw.log_weight
            return arranged(self.draw.values[name], msg, self.plate, self.outer)
        except RuntimeError as error:
            raise ValueError(
                f"Site {name!r} has another shape or other plates than its values, which were "
                "learned with another model. Pass that one."
            ) from error

    def _keep_subjects(self, msg: Message) -> None:
        guided = self.nodes.get(msg["name"])
        if guided is not None and guided["fn"].size != msg["fn"].size:
            raise ValueError(
                f"The guide's plate {msg['name']!r} has {guided['fn'].size} subjects, but the "
                f"model's has {msg['fn'].size}. Pyro's own autoguides keep the size that they "
                "first saw: make a new guide, or give it create_plates=."
            )
        if self.earlier is not None:
            msg["value"] = self.earlier[msg["name"]]["value"]


def _is_masked_point(fn: Any) -> bool:
    """This is what ``poutine.reparam`` leaves of the site that it replaces."""
    return getattr(fn, "_mask", None) is False and isinstance(unwrapped(fn), Delta)


def _is_conditioned(name: str) -> bool:
    return any(isinstance(x, ConditionMessenger) and name in x.data for x in _PYRO_STACK)


def is_parameter(site: Message) -> bool:
    """Under a design, `observe` makes a latent site too."""
    return is_latent(site) and not isinstance(unwrapped(site["fn"]), Measured)


@dataclass(frozen=True)
class Run:
    """A run that holds ``copies`` of ``N`` subjects. What it gives is ``(copies, N, ...)``."""

    nodes: Nodes
    outer: tuple[int, ...]
    plate: str
    solutions: list[Solution]
    ending: Ending = field(default_factory=Ending)
    raised: tuple[Tensor, str] | None = None
    """The draws for which the model raised, and its words. Others were run in their place."""

    @property
    def copies(self) -> int:
        return self.outer[0] if self.outer else 1

    @property
    def subjects(self) -> int:
        return len(self.nodes[self.plate]["value"])

    @property
    def stochastic(self) -> bool:
        return any(solution.stochastic for solution in self.solutions)

    @property
    def measurements(self) -> list[Message]:
        sites = self.nodes.values()
        return [x for x in sites if is_measurement(x) or (is_latent(x) and not is_parameter(x))]

    @cached_property
    def sites(self) -> list[Observation]:
        sites = [Observation(site, self.plate, self.outer) for site in self.measurements]
        events = [site for site in sites if site.name in self.ending.events]
        for site in sites:
            site.unrecorded = site.name in self.ending.unrecorded
            site.alone = self.subjects == 1 and not self.latent(per_subject=True)
            if not site.is_event:
                site.ended_by = [event for event in events if event.data is site.data] or None
        return sites

    def latent(self, per_subject: bool) -> list[Message]:
        sites = filter(is_parameter, self.nodes.values())
        return [site for site in sites if bool(frame_of(site, self.plate)) == per_subject]

    def by_subject(self, site: Message, values: Tensor, event_dim: int) -> Tensor:
        """A site's value or log probability as ``(copies, N, anything else)``."""
        values = values.movedim(subject_dim(site, self.plate) - event_dim, 1 if self.outer else 0)
        return values.reshape(self.copies, self.subjects, -1)

    def value_of(self, site: Message) -> Tensor:
        """A per-subject site's value, without the unit axes of the plates."""
        event, batch = site["fn"].event_shape, list(site["fn"].batch_shape)
        del batch[subject_dim(site, self.plate)]
        if self.outer and len(batch) == len(self.outer) - 1:
            del batch[0]
        flat = self.by_subject(site, site["value"], len(event))
        return flat.reshape(*flat.shape[:2], *(size for size in batch if size > 1), *event)

    def failed(self) -> Tensor:
        """The subjects for which a solver gave up, or the model raised."""
        failed = self.sites[0].measured.new_zeros(self.copies, self.subjects)
        if self.raised is not None:
            failed.view(-1)[self.raised[0]] = True
        for flags in (solution.failed for solution in self.solutions if solution.any_failed):
            if flags.numel() == failed.numel():
                failed |= flags.reshape(failed.shape)
            else:
                aligned = flags.shape[-1:] == failed.shape[-1:]
                failed |= flags.reshape(-1, self.subjects if aligned else 1).any(0)
        return failed

    def moment(self, name: str) -> Tensor:
        """The ``"mean"`` or ``"variance"`` of every measurement, over all observed sites."""
        return join([site.moment(name) for site in self.sites])

    def log_likelihood(self) -> Tensor:
        """In float64, and ``-inf`` where a solve failed or it is not a number."""
        terms = [torch.where(x.measured, x.log_terms(), 0.0).double() for x in self.sites]
        total = join(terms).sum((2, 3)) + sum(site.log_stop() for site in self.sites)
        total = total.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        return total.masked_fill(self.failed(), -torch.inf)

    def outcomes(self) -> Values:
        """The fields of a `Simulation`, where a subject with no number has not yet failed."""
        fields = {"values": join([site.simulated for site in self.sites]), "failed": self.failed()}
        last = last_indices(self.sites, simulated=True)
        return fields if last is None else fields | {"last": last}


@dataclass(frozen=True)
class Simulation:
    """``K`` simulations of the same subjects."""

    values: Tensor
    """``(K, N, T, D)``: finite, and before any censoring or dropout."""
    failed: Tensor
    """``(K, N)``: the solver gave up, or a measured value was not finite."""
    last: Tensor | None
    """``(K, N, 1, D)``: where a stopping rule ended each subject."""
    runs: list[Run] = field(repr=False)

    @staticmethod
    def of(outcomes: Values, runs: list[Run]) -> "Simulation":
        values, failed = outcomes["values"], outcomes["failed"]
        if not math.isfinite(values.detach().sum()):
            finite = values.isfinite()
            failed = failed | (Study(runs[0].sites).mask & ~finite).flatten(2).any(2)
            values = torch.where(finite, values, 0.0)
        return Simulation(values, failed, outcomes.get("last"), runs)

    @cached_property
    def failures(self) -> int:
        return int(self.failed.sum())

    def solved(self, values: Tensor) -> Tensor:
        """``values`` with solved subjects in the place of failed ones."""
        if self.failures in (0, self.failed.numel()):
            return values
        solved = values[~self.failed]
        stand_ins = solved[torch.arange(self.failures, device=values.device) % len(solved)]
        return values.index_put((self.failed,), stand_ins)

    def censored(self, study: Study) -> Tensor:
        """The values at the data's limits. The gradient passes, or none could leave a limit."""
        if study.limits is None:
            return self.values
        fixed = self.values.detach()
        return study.censored(fixed) + (self.values - fixed)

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
