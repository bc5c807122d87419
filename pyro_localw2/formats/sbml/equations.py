"""Solve a network for some of its values, with the file's numbers for all the others."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compiler.expression import ZERO, Expr, apply, as_expr, in_order, reading, substitute, where
from ...dynamics import solve_ode
from ...dynamics.solution import collecting, publish, solutions_so_far
from ..formulas import TIME, Formulas, RightHandSide, Values, expand, leaves, name_of, stacked
from .events import Course, Plan
from .history import Delayed, History, in_window
from .network import Network, given

_FLOOR = 1e-6
"""A state keeps its relative accuracy down to this share of the size that it will reach."""
_FEW = 20
"""With no more states than this, the halts of events take longer than the steps between."""


class _Seeds(NamedTuple):
    """Zeros that carry the gradients of some initial values, to the solver as args.

    Given an initial state that needs a gradient, it would follow one tangent for every state.
    """

    relative: dict[int, bool]
    """For each such state: is it scaled by 1 + shift, which keeps a decline accurate, or moved?"""
    shifts: list[Tensor]

    @staticmethod
    def of(initial: Sequence[Tensor]) -> "_Seeds":
        relative = {i: bool(x.all()) for i, x in enumerate(initial) if x.requires_grad}
        sizes = {i: initial[i].detach() if scaled else 1 for i, scaled in relative.items()}
        return _Seeds(relative, [(initial[i] - initial[i].detach()) / x for i, x in sizes.items()])

    def shifted(self, state: Tensor, shifts: Sequence[Tensor]) -> Tensor:
        if not shifts:
            return state
        parts = list(state.unbind(-1))
        for (i, scaled), shift in zip(self.relative.items(), shifts, strict=True):
            parts[i] = parts[i] + (parts[i] * shift if scaled else shift)
        return torch.stack(parts, -1)

    def unshifted(self, slopes: Tensor, shifts: Sequence[Tensor]) -> Tensor:
        parts = list(slopes.unbind(-1))
        for (i, scaled), shift in zip(self.relative.items(), shifts, strict=True):
            parts[i] = parts[i] / (1 + shift) if scaled else parts[i]
        return torch.stack(parts, -1)


def _without_roots_below_zero(rates: list[Expr], states: list[Expr]) -> list[Expr]:
    """A species that runs out dips below 0 by rounding, where a fractional power is no number."""
    moving, new = reading(rates, states), dict[Expr, Expr]()
    for node in (x for x in in_order(rates) if x in moving and x.operands):
        base, *others = parts = [new.get(x, x) for x in node.operands]
        power = node.op in ("pow", "sqrt") and node.operands[0] in moving
        if power and {x.op for x in in_order([base])} <= {"load", "constant", "mul", "div"}:
            fractional = apply("floor", others[0]) < others[0] if others else as_expr(1)
            parts[0] = where(expand([fractional], {})[0], where(base < 0, 0, base), base)
        new[node] = apply(node.op, *parts)
    return [new.get(x, x) for x in rates]


class Equations:
    """``names`` are left open. The other numbers become constants of the compiled code."""

    def __init__(
        self, network: Network, names: frozenset[str], rtol: float, atol: float | None
    ) -> None:
        self.network, self.open, self.states = network, set(map(given, names)), list(network.rates)
        self.rtol, self.atol, self.scales = rtol, atol, dict[int, Tensor | None]()
        chosen = dict(network.settable[name] for name in names)
        if len(chosen) < len(names):
            twice = sorted(name for name in names if f"[{name}]" in names)
            raise ValueError(f"{twice} got both an amount and a concentration. Pass one.")
        numbers = {given(k): as_expr(x) for k, x in network.defaults.items() if k not in names}
        past = network.initial | chosen | numbers  # initial assignments also hold before time 0
        for leaf, parts in network.delays.items():
            delay, value = expand(parts[1:], past)
            past[leaf] = substitute([value], {TIME: TIME - delay})[0]
        starts = expand(network.initial, past | {TIME: ZERO})
        initial = dict(zip(network.initial, starts, strict=True))
        self.constants = {store: x for store, x in initial.items() if store not in network.rates}
        self.initial = self.formulas(initial[store] for store in self.states)
        rates = _without_roots_below_zero(
            self.formulas(network.rates.values()).outputs, self.states
        )
        self.inputs = leaves(rates, "given")
        self.rhs = RightHandSide(rates, self.states, self.inputs)
        self.constraints = {k: self.formulas([x]) for k, x in network.constraints.items()}
        self.outputs: dict[str, Formulas] = {}
        self.delayed = {
            leaf: Delayed(
                self.formulas([x]), self.formulas(expand([resting], past)), self.formulas([delay])
            )
            for leaf, (x, delay, resting) in network.delays.items()
        }
        self.fed = leaves([*rates, *(x.trigger for x in network.events)], "delayed")
        for leaf in self.fed:
            read = self.delayed[leaf].delay.leaves
            for state in (x for x in read if network.rates.get(x, ZERO) is not ZERO):
                raise ValueError(
                    f"A rate or a trigger has a delay whose length follows {name_of(state)!r}. It "
                    "may follow only the time, and what events set."
                )
        self.plan, windows = None, in_window(self.fed)
        if network.events or network.delays:
            flows = dict(zip(self.states, expand(rates, windows), strict=True))
            self.plan = Plan(network.events, flows, windows, self.formulas)

    def formulas(self, outputs: Iterable[Expr]) -> Formulas:
        formulas = Formulas(expand(outputs, self.constants))
        if unset := [name_of(x) for x in leaves(formulas.outputs, "given") if x not in self.open]:
            raise ValueError(f"The file gives no value for {unset}. Pass one to solve.")
        return formulas

    def solve(self, times: Tensor, values: Values, resolution: float) -> tuple[Tensor, History]:
        """``(..., N, T, S)``. Outside a Pyro model, it is an error if no subject is solved."""
        with collecting() as solutions:
            solved = self._quickly(times, values, resolution)
        failed = [x for x in solutions if x.any_failed and x.failed.all()]
        for solution in solutions:
            publish(solution)
        if failed and not solutions_so_far():
            raise ValueError(f"The model cannot be solved: {failed[0].reason}.")
        return solved

    def _quickly(self, times: Tensor, values: Values, resolution: float) -> tuple[Tensor, History]:
        """Solve with an absolute tolerance for each state, where that does no harm.

        A cascade's species leave 0 as high powers of time, and to follow each to its own size
        takes most of the steps. So errors are allowed that are negligible beside its later size.
        """
        gains = self.atol is None and (self.plan is None or len(self.states) > _FEW)
        if gains and (scales := self._scales(times, values)) is not None:
            path, history = self._path(
                times, values, resolution, scales.to(times), _FLOOR * self.rtol
            )
            sizes = self._sizes(path, values)
            if ((sizes == 0) | (sizes >= _FLOOR * scales.to(times))).all():
                return path, history
            solutions_so_far().clear()
        return self._path(times, values, resolution, None, self.atol or 0.0)

    def _path(
        self, times: Tensor, values: Values, resolution: float, scales: Tensor | None, atol: float
    ) -> tuple[Tensor, History]:
        initial = self.initial(values)
        history = History(self.delayed, self.fed, self.states, self.rtol)
        state = stacked(initial).to(times)
        units = times.new_ones(len(self.states)) if scales is None else scales
        options: dict[str, Any] = {"rtol": self.rtol, "atol": atol, "compiled": True}

        def advance(
            plan: Plan, state: Tensor, start: Tensor, times: Tensor, known: Values
        ) -> Tensor:
            every = torch.cat([units, units.new_ones(2)])

            def rhs(time: Tensor, state: Tensor, *args: Tensor) -> Tensor:
                return plan.rhs(time, state * every, *args) / every

            def stop(time: Tensor, state: Tensor, *args: Tensor) -> Tensor:
                return plan.stop(time, state * every, *args)  # type: ignore[misc]

            given = {"args": [known[x] for x in plan.inputs], "t0": start, **options}
            if scales is None:
                return solve_ode(plan.rhs, state, times, stop=plan.stop, **given)
            return every * solve_ode(rhs, state / every, times, stop=plan.stop and stop, **given)

        if self.plan:
            course = Course(self.plan, history, state, values, advance)
            return course.through(times, resolution), history
        if not self.states:
            return state, history
        seeds, args = _Seeds.of(initial), [values[x] for x in self.inputs]

        def rhs(time: Tensor, state: Tensor, *inputs: Tensor) -> Tensor:
            parameters, shifts = inputs[: len(args)], inputs[len(args) :]
            slopes = self.rhs(time, seeds.shifted(state * units, shifts), *parameters)
            return seeds.unshifted(slopes, shifts) / units

        start, inputs = state.detach() / units, [*args, *seeds.shifts]
        path = units * solve_ode(rhs, start, times, args=inputs, t0=times.new_zeros(()), **options)
        return seeds.shifted(path, [x[..., None] for x in seeds.shifts]), history

    @torch.no_grad()
    def _sizes(self, path: Tensor, values: Values) -> Tensor:
        """Each state's initial value, or if that is 0 its peak."""
        initial = stacked(self.initial(values)).to(path).abs()
        return torch.where(initial > 0, initial, path.abs().amax(-2))

    @torch.no_grad()
    def _scales(self, times: Tensor, values: Values) -> Tensor | None:
        """The sizes at the file's numbers. None if a smaller error matters, as when it grows."""
        if not self.states or not 0 < (horizon := float(times.max())) < math.inf:
            return None
        if (octave := math.ceil(math.log2(horizon))) not in self.scales:
            numbers = self.network.defaults
            typical = {
                leaf: x.nanmedian() for leaf, x in values.items() if name_of(leaf) not in numbers
            }
            for leaf in values.keys() - typical.keys():
                typical[leaf] = values[leaf].new_tensor(numbers[name_of(leaf)])
            grid = torch.linspace(0, 2.0**octave, 33, dtype=times.dtype, device=times.device)
            with collecting() as solutions:
                exact, _ = self._path(grid, typical, 0.0, None, 0.0)
                if solutions[-1].any_failed:  # rounding noise in a state can meet no relative error
                    solutions.clear()
                    noise = 1e-14 * (float(exact.abs().max()) or 1)
                    exact, _ = self._path(grid, typical, 0.0, None, noise)
                sizes = self._sizes(exact, typical)
                least = sizes.masked_fill(sizes == 0, 1).min()
                # Powers of 2, which round nothing.
                scales = torch.where(sizes > 0, sizes, 1e-30 * least).log2().floor().exp2()
                quick, _ = self._path(grid, typical, 0.0, scales, _FLOOR * self.rtol)
            same = ((quick - exact).abs() <= 3 * self.rtol * exact.abs().amax(0)).all()
            failed = any(x.any_failed for x in solutions)
            self.scales[octave] = scales if same and not failed else None
        return self.scales[octave]
