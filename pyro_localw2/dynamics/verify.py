"""Check a trace once against the function that it came from."""

import operator
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..compiler.derivatives import magnitudes
from ..compiler.expression import COMPARISONS, LIBRARY, Expr, in_order
from ..compiler.layout import CLOCK, INPUTS
from ..compiler.operations import Untraceable
from ..compiler.tracing import Node, Tracer
from .eager import Function, call_one
from .problem import Problem, to_numpy

_MOST_OPERATIONS = 60_000
_MEANINGS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", *COMPARISONS)},
    **{op: (lambda *x, op=op: getattr(torch, op)(*map(torch.tensor, x))) for op in LIBRARY},
    **{"div": np.divide, "sqrt": np.sqrt, "floor": np.floor, "detach": lambda x: x},
    "where": lambda condition, yes, no: yes if condition else no,
}
_VERIFIED: WeakKeyDictionary[Node, set[Any]] = WeakKeyDictionary()
"""The pieces of code that each trace was checked against."""
_POINTS = ((0.618034, 1.0), (0.971736, 2.718282), (0.137216, 0.367879))
"""Each has a share of the span of times, and a factor of the initial state."""


def _interpret(outputs: Sequence[Expr], memory: dict[str, Any]) -> np.ndarray:
    values: dict[Expr, np.float64] = {}
    with np.errstate(all="ignore"):
        for node in in_order(outputs):
            if node.op == "load":
                value = memory[node.value[0]][node.value[1]]
            elif node.op == "constant":
                value = node.value
            else:
                value = _MEANINGS[node.op](*(values[operand] for operand in node.operands))
            values[node] = np.float64(float(value))
    return np.array([values[output] for output in outputs])


def _sample_point(
    problem: Problem, dtype: torch.dtype, share: float, factor: float
) -> tuple[Tensor, Tensor, list[Any]]:
    """Near the first subject's start, but off zeros and round times, where terms vanish or flip."""
    start = np.nan_to_num(to_numpy(problem.initial).reshape(-1, problem.size)[0].astype(float))
    ramp = 1 + np.sqrt(np.arange(2, problem.size + 2)) % 1 / 8
    state = np.where(start == 0, 0.3 * (np.abs(start).max() or 1), start) * ramp * factor
    first, last = to_numpy(problem.times).reshape(-1, problem.times.shape[-1])[0, [0, -1]].tolist()
    like = torch.empty(0, dtype=dtype, device=problem.device)

    def one(arg: Tensor) -> Tensor:
        value = arg.detach().reshape(-1)[0]
        return value.to(like, copy=True) if value.is_floating_point() else value.clone()

    args = [one(arg) if isinstance(arg, Tensor) else arg for arg in problem.args]
    return like.new_tensor(first + share * (last - first)), like.new_tensor(state), args


@torch.no_grad()
def _agrees(
    function: Function, outputs: list[Expr], tracer: Tracer, problem: Problem, dtype: torch.dtype
) -> bool:
    points = (_sample_point(problem, dtype, *point) for point in _POINTS)
    return all(_agrees_at(function, outputs, tracer, *point) for point in points)


def _agrees_at(
    function: Function,
    outputs: list[Expr],
    tracer: Tracer,
    time: Tensor,
    state: Tensor,
    args: list[Any],
) -> bool:
    inputs = dict(enumerate((x.item() for x in args if isinstance(x, Tensor)), INPUTS))
    memory = {"work": inputs | {CLOCK: time.item()}, "a": state.tolist(), "shared": tracer.shared}
    expected = to_numpy(call_one(function, time, state, args)).reshape(-1)  # it may write into them
    traced, scale = np.split(_interpret([*outputs, *magnitudes(outputs)], memory), 2)
    if len(expected) != len(traced):
        return False
    with np.errstate(invalid="ignore"):  # float32 can overflow where the trace does not
        return not (abs(traced - expected) > 1e-4 * scale + 1e-30)[np.isfinite(expected)].any()


def _verify(function: Function, node: Node, tracer: Tracer, problem: Problem) -> None:
    if len(in_order(node.elements)) > _MOST_OPERATIONS:
        raise Untraceable(f"it takes more than {_MOST_OPERATIONS:,} scalar operations")
    try:
        same = _agrees(function, node.elements, tracer, problem, torch.float64)
    except RuntimeError:  # an operation that does not mix dtypes met a captured float32
        same = _agrees(function, node.elements, tracer, problem, torch.float32)
    if not same:
        raise Untraceable("its trace gives other values than the function itself")


def trace_checked(tracer: Tracer, function: Function, problem: Problem) -> Node:
    node = tracer.trace(function, problem.size, problem.args)
    inner = getattr(function, "func", function)
    code = getattr(inner, "__code__", type(inner))
    if code not in _VERIFIED.get(node, ()):
        _verify(function, node, tracer, problem)
        _VERIFIED.setdefault(node, set()).add(code)
    return node
