"""The past of what ``delay`` reads, as Chebyshev series that are short enough to be exact.

The solver sees a delayed value as one more series, over a *window* that ends before the present
would be needed: the method of steps.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compiler.expression import Expr, load
from ..formulas import TIME, Formulas, Values, name_of

_TERMS = 12
_ANGLES = (torch.arange(_TERMS, dtype=torch.float64, device="cpu").flip(0) + 0.5) * math.pi / _TERMS
_NODES = (_ANGLES.cos() + 1) / 2
_TO_SERIES = (_ANGLES[:, None] * torch.arange(_TERMS, device="cpu")).cos() * 2 / _TERMS
_TO_SERIES[:, 0] /= 2
_FROM, _LENGTH = load("window", "from"), load("window", "length")
_SHORTEST = 1e-8
"""Of a series, as a share of the whole time. A jump in one so short does no harm."""


class Delayed(NamedTuple):
    value: Formulas
    past: Formulas
    """The value before time 0."""
    delay: Formulas


def _terms(leaf: Expr) -> list[Expr]:
    return [load("window", f"{name_of(leaf)}, term {k}") for k in range(_TERMS)]


def _sum(terms: list[Any], x: Any) -> Any:
    """By Clenshaw's recurrence."""
    near = far = terms[0] * 0
    for term in terms[:0:-1]:
        near, far = term + 2 * x * near - far, near
    return terms[0] + x * near - far


def in_window(leaves: Iterable[Expr]) -> dict[Expr, Expr]:
    return {x: _sum(_terms(x), 2 * (TIME - _FROM) / _LENGTH - 1) for x in leaves}


class History:
    """Of one solve. The rates or triggers read those delayed values that are ``fed``."""

    def __init__(
        self, delayed: dict[Expr, Delayed], fed: list[Expr], states: list[Expr], rtol: float
    ) -> None:
        self.delayed, self.fed, self.states, self.rtol = delayed, fed, states, rtol
        self.pieces: list[tuple[Tensor, Tensor, dict[Expr, Tensor]]] = []
        self.end = self.longest = self.stride = torch.tensor(math.inf, dtype=torch.float64)
        self.breaks, self.peaks = [torch.zeros((), dtype=torch.float64)], dict[Expr, Tensor]()
        self.inputs: dict[Expr, Tensor] = {}

    def evaluate(self, formulas: Formulas, known: Values, axis: bool = False) -> list[Tensor]:
        """With ``axis``, what is ``known`` has a last axis of times."""
        values = dict(known)
        for leaf in (x for x in formulas.leaves if x in self.delayed):
            (delay,) = self.evaluate(self.delayed[leaf].delay, known, axis)
            if (delay < 0).any():
                raise ValueError(f"The {name_of(leaf)} looks a negative time back.")
            time = known[TIME] - delay
            value = self._look_up(leaf, time if axis else time[..., None])
            values[leaf] = value if axis else value[..., 0]
        return formulas(values)

    def _look_up(self, leaf: Expr, times: Tensor) -> Tensor:
        """At the time of an event, the value after it."""
        margin, past = 1e-11 * self.span[..., None], self.delayed[leaf].past
        (value,), left = past(self.given | {TIME: times.clamp(max=0)}), times > -margin
        for start, end, series in reversed(self.pieces):
            if (inside := left & (times >= start - margin) & (end > start)).any():
                x = (2 * (times - start) / (end - start + 1e-300) - 1).clamp(-1 - 1e-6, 1 + 1e-6)
                terms = list(series[leaf][..., None].unbind(-2))
                value, left = torch.where(inside, _sum(terms, x), value), left & ~inside
            if not left.any():
                break
        return value + 0 * times

    def mark(self, now: Tensor, acting: Tensor) -> None:
        """An event makes the past jump, and may change a delay."""
        if self.fed:
            self.breaks.append(now.where(acting, 0))
            if any(x in self.states for leaf in self.fed for x in self.delayed[leaf].delay.leaves):
                self.end = self.end.where(~acting, -1)

    def window(self, here: Values, span: Tensor) -> dict[Expr, Tensor]:
        """The solver's inputs, with a new window for each subject who is at the end of one."""
        now, self.span = here[TIME], span
        self.given = {leaf: x[..., None] for leaf, x in here.items()} if self.delayed else {}
        if not self.fed or (self.inputs and not (self.end <= now + 1e-11 * span).any()):
            return {}
        start, shortest = now.detach(), _SHORTEST * span + 1e-300
        end = start + torch.minimum(2 * self.longest, span).maximum(shortest)
        for leaf in self.fed:
            (delay,) = self.evaluate(self.delayed[leaf].delay, here)
            end = end.minimum(start + delay.detach().maximum(shortest))
            for moment in (x + delay for x in self.breaks):
                end = torch.where((moment > start + 1e-11 * span) & (moment <= end), moment, end)
        while True:
            length = (end - start).detach()
            at = self.given | {TIME: start[..., None] + length[..., None] * _NODES.to(start)}
            values = self.evaluate(Formulas(self.fed), at, True)
            series, rough = self._fit(dict(zip(self.fed, values, strict=True)))
            for leaf in self.fed:
                (delay,) = self.evaluate(self.delayed[leaf].delay, at, True)
                rough = rough | (at[TIME] - delay > start[..., None]).any(-1)
            if not (rough := rough & (length > shortest)).any():
                break
            end, self.longest = torch.where(rough, start + length / 2, end), length / 2
        new = {_FROM: start, _LENGTH: length}
        for leaf in self.fed:
            new |= zip(_terms(leaf), series[leaf].unbind(-1), strict=True)
        over = (self.end <= now + 1e-11 * span) | (not self.inputs)
        self.inputs = {k: x.where(over, self.inputs.get(k, x)) for k, x in new.items()}
        self.end, self.longest = end.where(over, self.end), torch.maximum(length, self.longest * 2)
        return self.inputs

    def record(
        self, here: Values, end: Tensor, solve: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Add a piece from now on, and give its end: sooner than ``end`` if one series cannot."""
        if not self.delayed:
            return end
        start = here[TIME].detach()
        end = end.minimum(start + 2 * self.stride)
        length = solve(start[..., None], end.detach())[..., -1, len(self.states)].detach()
        while True:
            times = start[..., None] + length[..., None] * _NODES.to(start)
            path = solve(times, start + length)[..., :-1, :].unbind(-1)
            at = self.given | dict(zip(self.states, path, strict=False)) | {TIME: times}
            self.pieces.append((start[..., None], (start + length)[..., None], series := {}))
            rough = length < 0
            for leaf, delayed in self.delayed.items():  # an inner delay comes before the outer
                value = self.evaluate(delayed.value, at, True)[0] + 0 * times
                fitted, unconverged = self._fit({leaf: value})
                series[leaf], rough = fitted[leaf], rough | unconverged
            if not (rough := rough & (length > _SHORTEST * self.span)).any():
                stopped = end > start + length * (1 + 1e-9)
                self.stride = torch.where(stopped, self.stride, self.stride * 2)
                return end
            self.pieces.pop()
            length = torch.where(rough, length / 2, length)
            end = torch.where(rough, start + length, end)
            self.stride = self.stride.where(~rough, length / 2)

    def _fit(self, values: dict[Expr, Tensor]) -> tuple[dict[Expr, Tensor], Tensor]:
        """Each one's series, from its values at the nodes; and where any has not converged."""
        series = {leaf: x @ _TO_SERIES.to(x) for leaf, x in values.items()}
        rough = []
        for leaf, terms in series.items():
            size = values[leaf].detach().abs().amax(-1)
            self.peaks[leaf] = torch.maximum(size, self.peaks.get(leaf, size))
            tail = terms[..., -2:].abs().amax(-1)
            rough.append(tail > self.rtol * (size + 1e-6 * self.peaks[leaf]))
        return series, torch.stack(torch.broadcast_tensors(*rough), -1).any(-1)
