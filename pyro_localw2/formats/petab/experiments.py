"""Take a network through the periods of each subject's experiment, one solve to a period."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compiler import layout as L
from ...compiler.expression import ZERO, Expr, load, substitute, where
from ...dynamics.solution import Solution, publish
from ..formulas import TIME, Formulas, Values, expand, leaves, name_of, stacked
from ..sbml.equations import Equations
from ..sbml.network import Network, given, store_of
from .tables import Changes, Tables

_BEGINS = given("the period's start")
_STILL = 1e-5
"""A steady state changes by no more than this share while its time doubles."""


def _setting(target: str) -> tuple[Expr, Expr]:
    """Whether a condition sets it, and to what."""
    return load("is set", target), load("set to", target)


class Period(NamedTuple):
    """Of all experiments. Each tensor has a value for each of them."""

    begins: Tensor
    ends: Tensor
    settles: Tensor
    """Whether it is a pre-equilibration."""
    changes: dict[str, tuple[Formulas, Tensor]]
    """For each target, its distinct values, and which one is taken, or -1."""


class Experiments:
    """``values`` put the parameter table into formulas, and into the network's initial values."""

    def __init__(
        self,
        tables: Tables,
        network: Network,
        names: Sequence[str],
        values: Mapping[str, Expr],
        resolve: Callable[..., Expr],
        tolerances: tuple[float, float | None],
    ) -> None:
        courses = [dict(sorted(tables.experiments.get(x, {}).items())) for x in names]
        for course in (x for x in courses if max(x, default=-math.inf) == -math.inf):
            course[0.0] = {}
        self.targets = list(dict.fromkeys(x for y in courses for z in y.values() for x in z))
        self.starts = [min(x for x in course if x > -math.inf) for course in courses]
        self.version, self.states = tables.version, list(network.rates)
        count = max(map(len, courses))
        if count > 1 and (network.delays or any(x.delay is not ZERO for x in network.events)):
            raise ValueError("Delays are not supported in an experiment of several periods.")
        initial = network.initial | {given(k): ZERO + x for k, x in network.defaults.items()}
        initial |= {
            given(k): ZERO + math.nan for k in network.settable if k not in network.defaults
        }
        initial |= {store_of(k): x * network.factors.get(k, 1) for k, x in values.items()}
        updates = {}
        for name in self.targets:
            (chosen, value), store = _setting(name), store_of(name)
            before = initial.get(store, ZERO + math.nan)
            initial[store] = where(chosen, value * network.factors.get(name, 1), before)
            updates[store] = where(chosen, value, network.symbols.get(name, store))
        # A compartment that is resized keeps its concentrations.
        resized = {
            x: y for x, y in updates.items() if network.factors.get(name_of(x), x).operands == ()
        }
        for name, factor in network.factors.items():
            if (new := substitute([factor], resized)[0]) is not factor or name in self.targets:
                updates[store_of(name)] = updates.get(store_of(name), network.symbols[name]) * new
        stores = [x for x in initial if x.value[0] == "store"]
        starts = dict(zip(stores, expand(stores, initial | {TIME: _BEGINS}), strict=True))
        self.open = [x for x in stores if x in network.rates or starts[x].op != "constant"]
        self.constants = {x: y for x, y in starts.items() if x not in self.open}
        self.periods = [
            _period(courses, k, lambda *x: expand([resolve(*x)], self.constants)[0])
            for k in range(count)
        ]
        self.initial = Formulas(starts[x] for x in self.open)
        self.updates = Formulas(expand((updates.get(x, x) for x in self.open), self.constants))
        self.triggers = Formulas(expand((x.trigger for x in network.events), self.constants))
        self.held = {given(f"event {i} held"): x.initial for i, x in enumerate(network.events)}
        self.equations = self._equations(network, tolerances)

    def _equations(self, network: Network, tolerances: tuple[float, float | None]) -> Equations:
        """With every open store given, and a clock that starts with the period."""

        def later(*formulas: Expr) -> list[Expr]:
            return substitute(formulas, {TIME: TIME + _BEGINS})

        opened = {x: given(name_of(x)) for x in self.open}
        events = [
            x._replace(
                trigger=later(x.trigger)[0],
                delay=later(x.delay)[0],
                priority=x.priority and later(x.priority)[0],
                values=later(*x.values),
                initial=held,
            )
            for x, held in zip(network.events, self.held, strict=True)
        ]
        inputs = [*opened.values(), _BEGINS, *self.held]
        network = replace(
            network,
            defaults={},
            settable={name_of(x): (store_of(name_of(x)), x) for x in inputs},
            initial=self.constants | opened,
            rates=dict(zip(network.rates, later(*network.rates.values()), strict=True)),
            delays={leaf: later(*parts) for leaf, parts in network.delays.items()},
            events=events,
            constraints={},
        )
        return Equations(network, frozenset(network.settable), *tolerances)

    def run(
        self,
        which: Tensor,
        times: Tensor,
        values: Values,
        outputs: Formulas,
        varying: Values,
        steady: Tensor,
    ) -> list[Tensor]:
        """The outputs, ``(..., N, T)``, in the experiments ``which``.

        The last time is inf, which only the subjects that are ``steady`` are taken to.
        """
        here = dict(values) | {leaf: times.new_tensor(x.value) for leaf, x in self.held.items()}
        results, horizon = list[Tensor](), times[:, -2]
        for index, period in enumerate(self.periods):
            begins, ends, settles = (x.to(times.device)[which] for x in period[:3])
            here |= self._changed(period, which, here | {_BEGINS: begins, TIME: begins}, index)
            here[_BEGINS], live = begins, (begins < ends) & ~settles
            inside = live[:, None] & (times >= begins[:, None]) & (times < ends[:, None])
            length = (ends.where(ends.isfinite(), horizon) - begins).where(live, 0).relu()
            elapsed = (times - begins[:, None]).relu().minimum(length[:, None])
            parts = [(inside, self._advance(here, elapsed, outputs, varying))] if live.any() else []
            if (resting := settles | (live & ends.isinf() & steady)).any():
                settled = self._settle(here, resting, length, outputs, varying)
                parts.append((times.isinf() & (resting & live)[:, None], settled))
            for rows, new in parts:
                before = results or [x.detach() for x in new]
                results = [x.where(rows, y) for x, y in zip(new, before, strict=True)]
        return results

    def _changed(
        self, period: Period, which: Tensor, here: dict[Expr, Tensor], index: int
    ) -> Values:
        known = dict(here)
        for target in self.targets:
            formulas, choice = period.changes.get(target) or (Formulas([ZERO]), -which.new_ones(1))
            choice = choice.to(which.device)[which if len(choice) > 1 else 0 * which]
            if not index and leaves(formulas.outputs, "store"):  # they have no value yet
                unset = {x: which * 0.0 for name in self.targets for x in _setting(name)}
                known |= zip(self.open, self.initial(here | unset), strict=True)
            values = stacked([*formulas(known), here[_BEGINS]])
            picked = values.gather(-1, choice.relu().expand(values.shape[:-1])[..., None])[..., 0]
            known |= zip(_setting(target), ((choice >= 0).double(), picked), strict=True)
        if not index:
            return dict(zip(self.open, self.initial(known), strict=True))
        new = dict(zip(self.open, self.updates(known), strict=True))
        if self.version == 1:  # all but the states are set up afresh after a pre-equilibration
            again = (period.begins < period.ends).to(which.device)[which]
            pairs = zip(self.open, self.initial(known), strict=True)
            new |= {x: y.where(again, new[x]) for x, y in pairs if x not in self.states}
        return new

    def _advance(
        self, here: dict[Expr, Tensor], times: Tensor, outputs: Formulas, varying: Values
    ) -> list[Tensor]:
        """Give the outputs at these times after the start, and move on to the last of them."""
        inputs = {given(name_of(x)): here[x] for x in (*self.open, _BEGINS, *self.held)}
        path, history = self.equations.solve(times, inputs, 2.0**-50)
        known = {leaf: x[..., None] for leaf, x in (here | inputs).items()} | {TIME: times}
        known |= zip(self.states, path.unbind(-1), strict=True)
        here |= {x: known[x][..., -1] for x in self.states}
        here[_BEGINS] = here[_BEGINS] + times[..., -1]
        if self.held:
            here |= zip(self.held, self.triggers(here | {TIME: here[_BEGINS]}), strict=True)
        return [x + 0 * times for x in history.evaluate(outputs, {**known, **varying}, True)]

    def _settle(
        self,
        here: dict[Expr, Tensor],
        rows: Tensor,
        length: Tensor,
        outputs: Formulas,
        varying: Values,
    ) -> list[Tensor]:
        """Run on, for longer and longer, until doubling the time changes nothing."""
        span = (1e4 * length.clamp(min=1) * rows)[:, None]
        for _ in range(5):
            first = stacked([here[x] for x in self.states] + [length]).detach()
            self._advance(here, span, Formulas([]), {})
            half = stacked([here[x] for x in self.states] + [length]).detach()
            results = self._advance(here, span, outputs, varying)
            last = stacked([here[x] for x in self.states] + [length]).detach()
            size = last.abs() + 1e-6 * (first.abs() + last.abs())[..., :-1].sum(-1, keepdim=True)
            moving = ~((last - half).abs() <= _STILL * size).all(-1)
            if not moving.any():
                return results
            span = 100 * span
        status = np.where(moving.numpy(force=True), L.UNSTEADY, L.SOLVED)
        publish(Solution(last[..., None, :], status.ravel()))
        return results

    def output(self, formula: Expr) -> Expr:
        return substitute(expand([formula], self.constants), {TIME: TIME + _BEGINS})[0]


def _period(
    courses: list[dict[float, Changes]], index: int, resolve: Callable[..., Expr]
) -> Period:
    """An experiment with fewer periods stands still in this one."""
    spans, distinct, choices = [], dict[str, dict[Expr, int]](), dict[str, Tensor]()
    for number, course in enumerate(courses):
        begins, ends = [*course, math.inf, math.inf][min(index, len(course)) :][:2]
        for target, (row, formula) in course.get(begins, {}).items():
            formulas = distinct.setdefault(target, {})
            choice = choices.setdefault(target, torch.full((len(courses),), -1))
            choice[number] = formulas.setdefault(resolve(row, formula, target), len(formulas))
        spans.append((begins, ends, False) if math.isfinite(begins) else (0, 0, begins < 0))
    table = torch.tensor(spans, dtype=torch.float64)
    changes = {target: (Formulas(distinct[target]), choices[target]) for target in distinct}
    return Period(table[:, 0], table[:, 1], table[:, 2] > 0, changes)
