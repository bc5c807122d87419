"""The formulas of a file, as the compiler's expressions: to rewrite, to evaluate and to solve.

A name is the label of a leaf, and is gone before any code is generated.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..compiler.expression import COMPARISONS, LIBRARY, Expr, apply, as_expr, in_order, load, where
from ..compiler.operations import ELEMENTWISE, as_array
from ..compiler.tracing import Node, Proxy

Values = Mapping[Expr, Tensor]
TIME = load("time", "time")

_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "pow")
_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in (*_ARITHMETIC, *LIBRARY, "abs", "sqrt", "floor")},
    **{op: (lambda a, b, op=op: getattr(torch, op)(a, b).double()) for op in COMPARISONS},
    "detach": Tensor.detach,
    "where": lambda condition, yes, no: torch.where(condition.bool(), yes, no),
}


def number(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64)


def name_of(leaf: Expr) -> str:
    return leaf.value[1]


def leaves(outputs: Iterable[Expr], *kinds: str) -> list[Expr]:
    """The names that the outputs read: all, or those of some kinds."""
    loads = [node for node in in_order(outputs) if node.op == "load"]
    return [leaf for leaf in loads if not kinds or leaf.value[0] in kinds]


def simplified(op: str, *operands: Expr) -> Expr:
    """The operation, worked out if its operands are constant."""
    if all(x.op == "constant" for x in operands):
        return as_expr(_IN_TORCH[op](*(number(x.value) for x in operands)).item())
    if op == "where":
        return where(*operands)
    return ELEMENTWISE[op](*operands) if op in _ARITHMETIC else apply(op, *operands)


def expand(outputs: Iterable[Expr], definitions: Mapping[Expr, Expr]) -> list[Expr]:
    """Put in the definitions, and theirs in turn, and work out whatever is then constant."""
    outputs, done, opened = list(outputs), dict[Expr, Expr](), set[Expr]()
    pending = list(outputs)
    while pending:
        if (node := pending.pop()) in done:
            continue
        parts = [definitions[node]] if node in definitions else node.operands
        if missing := [part for part in parts if part not in done]:
            if node in opened:
                circle = pending[pending.index(node) :]
                names = sorted({name_of(x) for x in circle if x in opened and x.op == "load"})
                raise ValueError(f"The formulas of {names} depend on themselves. Break the circle.")
            opened.add(node)
            pending += [node, *missing]
        elif node in definitions:
            done[node] = done[parts[0]]
        else:
            done[node] = simplified(node.op, *(done[x] for x in parts)) if parts else node
    return [done[output] for output in outputs]


def under_a_branch(outputs: Iterable[Expr]) -> set[Expr]:
    """What a choice may leave unused, and may then be no number."""
    choices = (node for node in in_order(outputs) if node.op == "where")
    return set(in_order(branch for node in choices for branch in node.operands[1:]))


def _finite(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.nan_to_num(0, 0, 0)


class Formulas:
    """Expressions as a function of float64 tensors, which broadcast against each other.

    As in compiled code, a branch that is not taken and a root of 0 add nothing to a gradient.
    """

    def __init__(self, outputs: Iterable[Expr]) -> None:
        outputs = list(outputs)
        nodes = in_order(outputs)
        self.steps = [node for node in nodes if node.operands]
        self.outputs, self.leaves = outputs, leaves(outputs)
        self.constants = {x: number(x.value) for x in nodes if x.op == "constant"}
        curved = {x for x in under_a_branch(outputs) if x.op in ("mul", "div", *LIBRARY)}
        self.guarded = curved | {x for x in nodes if x.op in ("pow", "sqrt")}

    def __call__(self, values: Values) -> list[Tensor]:
        known = self.constants | {leaf: values[leaf] for leaf in self.leaves}
        for node in self.steps:
            operands = [known[x] for x in node.operands]
            if node in self.guarded and any(x.requires_grad for x in operands):
                # Each element on its own, before broadcasting adds it to the others.
                operands = [x.view_as(x) for x in torch.broadcast_tensors(*operands)]
                for operand in (x for x in operands if x.requires_grad):
                    operand.register_hook(_finite)
            known[node] = _IN_TORCH[node.op](*operands)
        return [known[output] for output in self.outputs]


def stacked(parts: Sequence[Tensor]) -> Tensor:
    """Along a new last axis."""
    return torch.stack(torch.broadcast_tensors(*parts), -1) if parts else torch.zeros(0).double()


class RightHandSide:
    """The function that `solve_ode` takes, with an arg for each of ``inputs``."""

    def __init__(
        self, rates: Sequence[Expr], states: Sequence[Expr], inputs: Sequence[Expr]
    ) -> None:
        places = {x: load("input", i) for i, x in enumerate(inputs)}
        self.rates = Formulas(expand(rates, places))
        self.leaves = [TIME, *states, *places.values()]

    def __call__(self, time: Tensor, state: Tensor, *args: Tensor) -> Any:
        if isinstance(state, Proxy):  # there is nothing to trace: the expressions are at hand
            return Proxy(state.tracer, _placed(self, *(x.node for x in (time, state, *args))))
        values = zip(self.leaves, [time, *state.unbind(-1), *args], strict=True)
        return stacked(self.rates(dict(values)))


@lru_cache(maxsize=256)
def _placed(function: RightHandSide, *nodes: Node) -> Node:
    places = zip(function.leaves, (x for node in nodes for x in node.elements), strict=True)
    return Node(as_array(expand(function.rates.outputs, dict(places))))
