"""Hand a solve that ran outside torch to autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..compiler.expression import Expr, load
from ..compiler.tracing import Tracer
from .problem import Problem, to_numpy
from .system import input_leaf


@dataclass(frozen=True)
class Wanted:
    """What needs a gradient. Its columns are the initial states, inputs, then captured values."""

    initial: bool
    inputs: tuple[int, ...]
    shared: tuple[int, ...]

    @property
    def leaves(self) -> list[Expr]:
        return [*map(input_leaf, self.inputs), *(load("shared", i) for i in self.shared)]

    def columns(self, size: int) -> int:
        return size * self.initial + len(self.inputs) + len(self.shared)


class _NoTransform(torch.autograd.Function):
    """Without ``setup_context``, torch refuses this under every transform of ``torch.func``."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def refuse_transforms(solver: str) -> None:
    """A solve runs outside torch, where a trace or a transform would take it for a constant."""
    if torch.jit.is_tracing():
        raise RuntimeError(
            f"{solver} cannot run under torch.jit.trace, which would keep this call's result for "
            "every later input. It compiles itself: use Trace_ELBO in place of JitTrace_ELBO, "
            "jit_compile=False in HMC and NUTS, or call the function untraced."
        )
    try:
        _NoTransform.apply()
    except RuntimeError:
        raise RuntimeError(
            f"{solver} cannot run under torch.func (vmap, grad, jvp, jacrev, jacfwd). In place of "
            "vmap, give args and initial leading batch dimensions; for derivatives, use "
            "torch.autograd.grad or torch.autograd.functional.jacobian."
        ) from None


def refuse_tangents(*values: Any) -> None:
    if any(isinstance(x, Tensor) and unpack_dual(x).tangent is not None for x in values):
        raise RuntimeError(
            "A solve has no forward-mode derivative, but one of its inputs is a dual tensor. Use "
            "torch.autograd.grad or torch.autograd.functional.jacobian."
        )


def find_wanted(
    problem: Problem, inputs: Sequence[Tensor], tracer: Tracer
) -> tuple[Wanted, list[Tensor]]:
    refuse_tangents(problem.initial, problem.times, *inputs, *tracer.captured)
    if not torch.is_grad_enabled():
        return Wanted(False, (), ()), []
    indices = tuple(i for i, x in enumerate(inputs) if x.requires_grad)
    captured = tracer.trainable.values()
    shared = tuple(i for x, first in captured for i in range(first, first + x.numel()))
    tensors = [problem.initial] * problem.initial.requires_grad + [inputs[i] for i in indices]
    wanted = Wanted(problem.initial.requires_grad, indices, shared)
    return wanted, tensors + [x for x, _ in captured]


def gather(problem: Problem, inputs: Sequence[Tensor], spare: int = 0) -> tuple[np.ndarray, ...]:
    """The initial states ``(B, S)`` and the inputs ``(B, P + spare)``, in float64."""
    initial = np.empty((*problem.batch, problem.size))
    initial[...] = to_numpy(problem.initial)
    values = np.zeros((*problem.batch, len(inputs) + spare))
    for i, tensor in enumerate(inputs):
        values[..., i] = to_numpy(tensor)
    return tuple(x.reshape(problem.count, x.shape[-1]) for x in (initial, values))


# From the gradient of the output, (B, T, S), to that of each column, (columns, B).
PullBack = Callable[[Tensor], Tensor]


class _Solution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: list[Tensor], plan: Any, *tensors: Tensor) -> Tensor:
        ctx.plan, ctx.kinds = plan, [(x.shape, x.dtype, x.device) for x in tensors]
        return values.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A compiled solve has first derivatives only. Drop create_graph=True, or pass "
                "compiled=False to the solver."
            )
        problem, wanted, pull_back = ctx.plan
        columns = pull_back(gradient.reshape(problem.count, *gradient.shape[-2:]))
        results, used = [], 0
        for i, (shape, dtype, device) in enumerate(ctx.kinds):
            if i < wanted.initial:
                width = problem.size
                total = columns[:width].T.reshape(*problem.batch, width).sum_to_size(shape)
            elif i < wanted.initial + len(wanted.inputs):
                width, total = 1, columns[used].reshape(problem.batch).sum_to_size(shape)
            else:
                width = shape.numel()
                total = columns[used : used + width].sum(1).reshape(shape)
            results.append(total.to(device, dtype))
            used += width
        return None, None, *results


def attach(
    values: Tensor, problem: Problem, wanted: Wanted, tensors: list[Tensor], pull_back: PullBack
) -> Tensor:
    """``values``, ``(B, T, S)``, in the problem's shape and dtype, and with its gradient."""
    if len(problem.batch) != 1:
        values = values.reshape(*problem.batch, *values.shape[1:])
    # A copy, so that the caller may write into it, and so that it keeps no tangents alive.
    values = values.to(problem.device, problem.dtype, copy=bool(tensors))
    return _Solution.apply([values], (problem, wanted, pull_back), *tensors) if tensors else values
