"""Call a user's function on real tensors: for one subject, or for a batch of them."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..compiler.operations import Untraceable
from ..compiler.tracing import BUILDERS, RANDOM, RandomFunction, drops_gradient, holds_tensor

Function = Callable[..., Any]
_ONE_DTYPE = frozenset(
    ("linear", "bilinear", "layer_norm", "conv1d", "conv2d", "prelu", "einsum", "linalg_solve")
) | {"matmul", "__matmul__", "__rmatmul__", "mm", "mv", "dot", "addmm", "addmv"}
"""Operations for which torch does not promote dtypes itself."""


class UntracedWarning(UserWarning):
    """A function could not be compiled, and runs on a much slower path."""


_NOTICED: set[tuple[Any, str]] = set()


def notice(function: Function, reason: Exception, instead: str) -> None:
    """Say once for each piece of code why it is not compiled."""
    inner = getattr(function, "func", function)
    key = (getattr(inner, "__code__", type(inner)), str(reason))
    if key not in _NOTICED:
        _NOTICED.add(key)
        name = getattr(inner, "__name__", type(inner).__name__)
        why = reason if isinstance(reason, Untraceable) else f"tracing it raised {reason!r}"
        message = f"{name} cannot be compiled, because {why}. It runs {instead}, which is slower."
        warnings.warn(message, UntracedWarning, stacklevel=4)


def assemble(result: Any, like: Tensor) -> Tensor:
    """A tensor from nested sequences of tensors and numbers, keeping their gradients."""
    if isinstance(result, Tensor):
        return result
    if isinstance(result, np.ndarray):
        result = result.tolist()
    if not isinstance(result, list | tuple):
        if not isinstance(result, int | float | np.number):
            raise TypeError(
                f"The function must return a tensor or a sequence, but returned {result!r}."
            )
        return torch.as_tensor(result, dtype=like.dtype, device=like.device)
    parts = [assemble(item, like) for item in result]
    if all(part.numel() == 1 for part in parts) and not isinstance(result[0], list | tuple):
        return torch.stack([part.reshape(()) for part in parts])
    if len({part.shape for part in parts}) > 1:
        return torch.cat([part.reshape(-1) for part in parts])
    return torch.stack(parts)


def _promoted(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


class _AsCompiled(TorchFunctionMode):
    """Make a function mean in torch what it means when it is compiled.

    ``torch.tensor([x, y])`` keeps its gradients, and ``math.exp(x)``, which cannot, is refused.
    A float32 matrix or layer may meet a float64 state, as data from NumPy gives.
    """

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.like = like

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if func in BUILDERS and args and (holds_tensor(args[0]) or isinstance(args[0], Tensor)):
            return assemble(args[0], self.like)
        if name.startswith(RANDOM):
            raise RandomFunction(name)
        if drops_gradient(name, args):
            raise ValueError(
                "The function turns a tensor into a plain number, which would silently drop its "
                "gradient. Use torch functions in place of math, NumPy, float() and .item()."
            )
        if name in _ONE_DTYPE:
            args = [_promoted(x, self.like.dtype) for x in args]
            kwargs = {key: _promoted(x, self.like.dtype) for key, x in (kwargs or {}).items()}
        return func(*args, **(kwargs or {}))


def call_one(function: Function, time: Tensor, state: Tensor, args: Sequence[Any]) -> Tensor:
    with _AsCompiled(state):
        result = function(time, state, *args)
    return assemble(result, state).to(state.dtype)


class Batched:
    """``function`` on times ``(B,)``, states ``(B, S)`` and tensor args ``(B,)``.

    Calling it on a whole batch would silently break ``state.sum()``. ``vmap`` is right, but
    rejects Python branches, so those get a loop over subjects.
    """

    def __init__(self, function: Function, args: Sequence[Any]) -> None:
        self.function, self.args = function, args
        self.mapped: Function | None = torch.vmap(self._one)

    def _one(self, time: Tensor, state: Tensor, *tensors: Tensor) -> Tensor:
        given = iter(tensors)
        args = [next(given) if isinstance(arg, Tensor) else arg for arg in self.args]
        return call_one(self.function, time, state, args)

    def __call__(self, time: Tensor, state: Tensor, tensors: Sequence[Tensor]) -> Tensor:
        if self.mapped is not None:
            try:
                return self.mapped(time, state, *tensors)
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                self.mapped = None
        subjects = zip(time, state, *tensors, strict=True)
        return torch.stack([self._one(t, y.clone(), *args) for t, y, *args in subjects])
