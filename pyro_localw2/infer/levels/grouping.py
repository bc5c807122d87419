"""Run a model in long format as one with a plate of subjects.

The model only ever runs on its whole table. Subjects that are asked for several times, or at many
draws, are dealt into copies of that table, and their rows' distributions are read from those.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent

from ..._process import seeded
from ...data import Trajectories
from ...dynamics.solution import collecting
from ...model.observations import unwrapped
from ...model.observe import observe
from ...model.plates import Message, is_latent
from ...model.run import Values
from .structure import Probe, by_member, in_long_format, plates_of

_ALTERNATIVES = ("probs", "logits"), ("gate", "gate_logits")
_ALTERNATIVES_OF_SCALE = "covariance_matrix", "precision_matrix"


class _Form(NamedTuple):
    """How to make a site's distribution anew, from its parameters for any of its rows."""

    kind: type
    shapes: dict[str, torch.Size]
    """Of each parameter, for one row."""
    batch: torch.Size
    """Of the rows, in the model."""

    @staticmethod
    def of(site: Message, rows: torch.Size) -> "_Form":
        fn = unwrapped(site["fn"])
        kind = dist.Categorical if isinstance(fn, Categorical) else type(fn)
        names = [x for x in fn.arg_constraints if x not in _ALTERNATIVES_OF_SCALE]
        for one, other in _ALTERNATIVES:
            names = [x for x in names if x != (one if other in vars(fn) else other)]
        within = site["value"].shape[len(rows) : site["value"].dim() - len(fn.event_shape)]
        with suppress(Exception):
            given = {name: getattr(fn, name) for name in names}
            trailing = {k: x.shape[len(fn.batch_shape) :] for k, x in given.items()}
            if (
                kind(**given)
                .log_prob(site["value"])
                .allclose(fn.log_prob(site["value"]), 1e-4, 1e-4, True)
            ):
                return _Form(kind, {name: within + x for name, x in trailing.items()}, rows)
        raise ValueError(
            f"Site {site['name']!r}, a {type(fn).__name__}, cannot be taken apart by subject. "
            "Write the model with one plate of subjects, as read_table gives them."
        )

    def read(self, fn: Distribution, lead: tuple[int, ...]) -> Values:
        """``(*lead, rows, ...)``."""
        parameters = {}
        for name, shape in self.shapes.items():
            value, whole = getattr(unwrapped(fn), name), self.batch + shape
            value = value.expand(torch.broadcast_shapes(value.shape, whole))
            parameters[name] = value.reshape(-1, self.batch.numel(), *shape).expand(
                math.prod(lead), -1, *shape
            )
        return parameters if lead else {name: x[0] for name, x in parameters.items()}


class _Enough(Exception):
    pass


class _Inside(Messenger):
    """Gives sites their values, and keeps them from the caller. The others pass."""

    def __init__(self, values: Values, hidden: Sequence[str], last: str | None) -> None:
        super().__init__()
        self.values, self.hidden, self.last = values, hidden, last
        self.nodes: dict[str, Message] = {}

    def _pyro_sample(self, msg: Message) -> None:
        msg["stop"] = msg["name"] in self.hidden or msg["is_observed"]
        msg["value"] = self.values.get(msg["name"], msg["value"])
        self.nodes[msg["name"]] = msg
        if msg["name"] == self.last:
            raise _Enough


@dataclass(frozen=True, eq=False)
class Table:
    """A model's own arguments, with the rows of each subject.

    Attributes:
        own: The sites that each subject has.
        cells: For each observed site, the ``(subjects, T)`` places of its values, or -1.
        batching: How copies are run: along a ``"new axis"``, by ``"vmap"``, or in a ``"loop"``.
    """

    probe: Probe
    plate: str
    own: list[str]
    cells: dict[str, Tensor]
    batching: str = "loop"

    @staticmethod
    def of(probe: Probe, plate: str, own: list[str]) -> tuple[Trajectories, "Table"]:
        if not probe.observed:
            raise ValueError(
                "A model in long format finds its rows by their measurements. For a design, pass "
                "any values that it could measure in place of None: they do not count."
            )
        members = probe.members(own, in_long_format)
        if members is None:
            raise ValueError(f"A row of these data takes several members of the plate {plate!r}.")
        _check_plain(probe)
        # A row that takes no member counts alike in any subject, and goes with the one before.
        known = (members >= 0) * torch.arange(len(members))
        members = members[known.cummax(0).values].clamp(min=0)
        count, sites = len(by_member(probe.nodes[own[0]])), probe.observed
        rows = members.split([site["value"].numel() for site in sites])
        measured = [_measured(site).flatten().nonzero()[:, 0] for site in sites]
        length = max(int(x[y].bincount().max()) for x, y in zip(rows, measured, strict=True))
        dtype = torch.promote_types(sites[0]["value"].dtype, torch.get_default_dtype())
        cells, values = {}, torch.full((count, length, len(sites)), torch.nan, dtype=dtype)
        for channel, (site, owner, places) in enumerate(zip(sites, rows, measured, strict=True)):
            at = owner[places], _turns(owner[places])
            first = torch.full((count,), -1).index_put(at[:1], places)  # a gap repeats a row
            cells[site["name"]] = first[:, None].expand(-1, length).index_put(at, places)
            values[..., channel][at] = site["value"].flatten()[places].to(dtype)
        data = Trajectories(torch.arange(length), values, channels=[*cells])
        return data, Table(probe, plate, own, cells)._fastest()  # noqa: SLF001

    def __call__(self, data: Trajectories) -> None:
        """The model, for these of its subjects."""
        index, forms, nodes = torch.from_numpy(data.ids.astype(int)), self._forms, self.probe.nodes
        if data.times.shape[-1] != next(iter(self.cells.values())).shape[1]:
            raise ValueError("A model in long format runs only at the rows of its own arguments.")
        with collecting():
            inner = self._run({name: nodes[name]["value"].detach() for name in self.own})
        shared = {k: x["value"] for k, x in inner.items() if k in nodes and is_latent(nodes[k])}
        shared, own = {k: x for k, x in shared.items() if k not in self.own}, Values()
        plate = pyro.plate(self.plate, len(data))  # which the model's own may not be inside
        for name in self.own:
            if name in self._leaning:
                given = self._gathered(shared, own, index, [name])[name]
            else:
                given = {k: x[index] for k, x in forms[name].read(inner[name]["fn"], ()).items()}
            prior = forms[name].kind(**given)
            prior = prior.to_event(by_member(nodes[name]).dim() - 1 - len(prior.event_shape))
            with plate:
                own[name] = pyro.sample(name, prior, infer=nodes[name]["infer"].copy())
        by_site = self._gathered(shared, own, index, [*self._derived, *self.cells])
        with plate:
            for name in self._derived:
                pyro.deterministic(name, by_site[name]["v"], 0)
            for name in self.cells:
                observe(name, forms[name].kind(**by_site[name]), data, channel=name)

    @cached_property
    def _derived(self) -> list[str]:
        """The deterministic sites with a value for each subject."""
        first, nodes = self.probe.nodes[self.own[0]], self.probe.nodes
        shape = first["value"].shape[: max(len(first["fn"].batch_shape), 1)]
        marked = [k for k, x in nodes.items() if x.get("infer", {}).get("_deterministic")]
        return [
            k
            for k in marked
            if nodes[k]["value"].shape == shape and {*plates_of(nodes[k])} <= {*plates_of(first)}
        ]

    @cached_property
    def _forms(self) -> dict[str, _Form]:
        nodes = self.probe.nodes
        rows = {
            k: nodes[k]["value"].shape[: max(len(nodes[k]["fn"].batch_shape), 1)] for k in self.own
        }
        forms = {
            k: _Form.of(nodes[k], x)
            for k, x in (rows | {k: nodes[k]["value"].shape for k in self.cells}).items()
        }
        return forms | {
            k: _Form(dist.Delta, {"v": torch.Size()}, nodes[k]["value"].shape)
            for k in self._derived
        }

    @cached_property
    def _leaning(self) -> list[str]:
        """The sites whose priors depend on others of the same subject."""
        return [k for i, k in enumerate(self.own) if i and self.probe.leans_on(k, self.own[:i])]

    @cached_property
    def _hidden(self) -> list[str]:
        nodes = self.probe.nodes
        passing = {
            x for k, site in self.probe.latent.items() if k not in self.own for x in plates_of(site)
        }
        return self.own + [
            k
            for k, x in nodes.items()
            if site_is_subsample(x) and (k not in passing or k == self.plate)
        ]

    def _run(self, values: Values, last: str | None = None) -> dict[str, Message]:
        with suppress(_Enough), _Inside(values, self._hidden, last) as inside:
            self.probe.model(*self.probe.args, **self.probe.kwargs)
        return inside.nodes

    def _spoiled(self, name: str, given: Values, failed: Tensor) -> Values:
        """With NaN in the rows of a solve that failed, for its ``(*lead, anything)`` flags."""
        cells, rows = self.cells[name], self._forms[name].batch.numel()
        if failed.shape[-1] == len(cells) != rows:  # it solves for each subject
            owners = torch.arange(len(cells))[:, None].expand_as(cells)
            failed = failed[
                ..., torch.zeros(rows).long().index_put((cells[cells >= 0],), owners[cells >= 0])
            ]
        failed = failed if failed.shape[-1] == rows else failed.any(-1, keepdim=True)
        shaped = {
            k: failed.reshape(failed.shape + (1,) * (x.dim() - failed.dim()))
            for k, x in given.items()
        }
        return {k: (1.0 * x).masked_fill(shaped[k], torch.nan) for k, x in given.items()}

    def _gathered(
        self, shared: Values, own: Values, index: Tensor, names: list[str]
    ) -> dict[str, Values]:
        """The parameters of these sites' distributions, at the ``(..., n, *event)`` own values."""
        nodes, turns, tables = self.probe.nodes, _turns(index), {}
        events = {k: by_member(nodes[k]).shape[1:] for k in own}
        lead = torch.broadcast_shapes(
            *(x.shape[: x.dim() - len(events[k]) - 1] for k, x in own.items())
        )
        # A subject with no row at a site reads one of a last copy, in which nobody has been dealt.
        copies = int(turns.max()) + 1 + any(x.min() < 0 for x in self.cells.values())
        for name, x in own.items():
            x = x.expand(*lead, len(index), *events[name]).reshape(-1, len(index), *events[name])
            filler = by_member(nodes[name]).detach().to(x).expand(len(x), copies, -1, *events[name])
            tables[name] = filler.index_put((torch.arange(len(x))[:, None], turns, index), x)
        by_site = self._copies(shared, {k: x.flatten(0, 1) for k, x in tables.items()}, names)
        for name, given in by_site.items():
            rows = self.cells[name][index] if name in self.cells else index
            at = torch.where(rows < 0, -1, turns.view(-1, *[1] * (rows.dim() - 1))), rows
            each = {k: x.unflatten(0, (-1, copies))[:, at[0], at[1]] for k, x in given.items()}
            by_site[name] = {k: x.reshape(lead + x.shape[1:]) for k, x in each.items()}
        return by_site

    def _copies(self, shared: Values, own: Values, names: list[str]) -> dict[str, Values]:
        """``(copies, rows, ...)``, from ``(copies, subjects, ...)`` values."""
        nodes, count = self.probe.nodes, len(next(iter(own.values())))
        last = names[0] if names[0] in self.own else None
        own = {k: x.reshape(count, *nodes[k]["value"].shape) for k, x in own.items()}

        def read(own: Values, lead: tuple[int, ...] = ()) -> dict[str, Values]:
            with poutine.block(), collecting() as solutions:
                inner = self._run(shared | own, last)
            by_site = {name: self._forms[name].read(inner[name]["fn"], lead) for name in names}
            for failed in (x.failed.reshape(*lead, -1) for x in solutions if x.any_failed):
                by_site |= {
                    k: self._spoiled(k, by_site[k], failed) for k in names if k in self.cells
                }
            return by_site

        if self.batching == "vmap":
            return torch.vmap(read)(own)
        if self.batching == "new axis":
            depth = max(
                len(x["fn"].batch_shape)
                for x in nodes.values()
                if x["type"] == "sample" and not site_is_subsample(x)
            )
            room = {
                k: [1] * (depth - len(nodes[k]["fn"].batch_shape)) * bool(plates_of(nodes[k]))
                for k in own
            }
            return read({k: x.unflatten(0, (count, *room[k])) for k, x in own.items()}, (count,))
        each = [read({k: x[i] for k, x in own.items()}) for i in range(count)]
        return {
            name: {k: torch.stack([x[name][k] for x in each]) for k in each[0][name]}
            for name in names
        }

    @pyro.validation_enabled(False)
    def _fastest(self) -> "Table":
        """With the first way of batching that gives what a loop does."""
        nodes, names = self.probe.nodes, [*self._derived, *self.cells]
        shared = {k: x["value"].detach() for k, x in self.probe.latent.items() if k not in self.own}
        with seeded(0), torch.no_grad():
            own = {k: by_member(nodes[k]).detach() for k in self.own}
            own = {k: torch.stack([x, x.roll(1, 0), x.flip(0)]) for k, x in own.items()}
            right = self._copies(shared, own, names)
            for table in (replace(self, batching=x) for x in ("new axis", "vmap")):
                with suppress(Exception):  # whatever the model raises when it is run so
                    batched = table._copies(shared, own, names)  # noqa: SLF001
                    torch.testing.assert_close(batched, right, rtol=1e-3, atol=1e-6, equal_nan=True)
                    return table
        return self


def _turns(index: Tensor) -> Tensor:
    """How often each value has come before."""
    ordered, order = index.sort(stable=True)
    return torch.empty_like(index).index_put(
        (order,), torch.arange(len(index)) - torch.searchsorted(ordered, ordered)
    )


def _measured(site: Message) -> Tensor:
    """Under every mask of the site."""
    fn, value = site["fn"], site["value"]
    measured, mask = torch.ones_like(value, dtype=torch.bool), site["mask"]
    while True:
        if mask is not None:
            mask = torch.as_tensor(mask)
            measured = measured & mask.reshape(mask.shape + (1,) * len(fn.event_shape))
        if not isinstance(fn, Independent | dist.MaskedDistribution):
            break
        fn, mask = fn.base_dist, getattr(fn, "_mask", None)
    if (measured & value.isnan()).any():
        raise ValueError(f"Site {site['name']!r} observes a NaN. Leave that row out, or mask it.")
    return measured


def _check_plain(probe: Probe) -> None:
    sites = [x for x in probe.nodes.values() if x["type"] == "sample" and not site_is_subsample(x)]
    for site in sites:
        weighted = isinstance(site["fn"], dist.Unit) or (torch.as_tensor(site["scale"]) != 1).any()
        if weighted or (
            any(site is x for x in probe.observed) and unwrapped(site["fn"]).event_shape
        ):
            raise ValueError(
                f"Site {site['name']!r} is a factor, is scaled or subsampled, or is multivariate, "
                "which a model in long format may not have. Write it with one plate of subjects."
            )
