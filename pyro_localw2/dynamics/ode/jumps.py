"""Name the jumps in a function that is not compiled, since torchdiffeq is blind to them."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..eager import Function, call_one

_STEPS = frozenset(
    ("lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal", "sign", "heaviside")
) | {"floor", "ceil", "round", "remainder", "fmod", "mod", "floor_divide", "floordiv"}


class _Watch(TorchFunctionMode):
    """Notes whether a step function meets a value that needs a gradient."""

    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.strip("_") in _STEPS:
            self.seen |= any(isinstance(x, Tensor) and x.requires_grad for x in args)
        return func(*args, **(kwargs or {}))


def _steps(rhs: Function, time: Tensor, state: Tensor, args: list[Any]) -> bool:
    # It may raise at math.exp(t), say, which needs no gradient in a solve.
    with _Watch() as watch, suppress(ValueError, RuntimeError):
        call_one(rhs, time, state.clone(), args)
    return watch.seen


def notice_jumps(
    rhs: Function, time: Tensor, state: Tensor, args: list[Any], max_step: float
) -> None:
    """``state`` needs a gradient if the solution does."""
    if state.requires_grad and _steps(rhs, time, state, args):
        warnings.warn(
            "The function compares or rounds a value that needs a gradient. If it jumps there, "
            "only the compiled solver's gradient follows that switch. Let it compile, or use "
            "onset=, lag= or duration=.",
            stacklevel=5,
        )
    plain = [x.detach() if isinstance(x, Tensor) else x for x in args]
    with torch.enable_grad():
        clock = time.clone().requires_grad_()
        if not np.isfinite(max_step) and _steps(rhs, clock, state.detach(), plain):
            warnings.warn(
                "The function compares or rounds the time, and without compiling, a brief pulse "
                "may be stepped over. Pass a max_step that is shorter than any pulse.",
                stacklevel=5,
            )
