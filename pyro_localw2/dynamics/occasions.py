"""A parameter that takes another value on each occasion, and how a solver reads it."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..data import Stepwise
from .eager import Function

_USES = (
    "A value that differs by occasion takes elementwise arithmetic with other parameters. Then "
    "pass it to solve_ode, in args or as lag, bioavailability, rate or duration; or index it with "
    "[..., None] to get its value at each time."
)


@dataclass(frozen=True, eq=False)
class ByOccasion:
    """Behaves as a ``(..., N)`` parameter does, until ``[..., None]`` spreads it over the times."""

    values: tuple[Tensor, ...]
    occasions: Stepwise
    times: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _elementwise(partial(func, **kwargs or {}), *args)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(method := getattr(Tensor, name, None)):
            raise AttributeError(f"There is no attribute {name!r}. {_USES}")
        return lambda *args, **kwargs: _elementwise(partial(method, **kwargs), self, *args)

    def __getitem__(self, index: Any) -> Tensor:
        if not isinstance(index, tuple) or index[:2] not in ((..., None), (slice(None), None)):
            raise TypeError(_USES)
        stacked = torch.stack(torch.broadcast_tensors(*self.values), -1)
        which = self.occasions.at(self.times).long()
        return stacked.gather(-1, which.expand(*stacked.shape[:-1], -1))[(..., *index[2:])]

    def unsqueeze(self, dim: int) -> Tensor:
        return self[(..., None) if dim == -1 else dim]

    def __neg__(self) -> "ByOccasion":
        return _elementwise(operator.neg, self)


def _elementwise(function: Callable[..., Any], *args: Any) -> ByOccasion:
    like = next((x for x in args if isinstance(x, ByOccasion)), None)
    if like is None:  # it is inside a list, as for torch.stack
        raise TypeError(_USES)
    values = []
    for index in range(len(like.values)):
        operands = [x.values[index] if isinstance(x, ByOccasion) else x for x in args]
        values.append(function(*operands))
        shape = torch.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
        if getattr(values[-1], "shape", None) != shape:
            raise TypeError(_USES)
    return replace(like, values=tuple(values))


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _op = getattr(operator, _name)
    setattr(ByOccasion, f"__{_name}__", lambda self, x, op=_op: _elementwise(op, self, x))
    setattr(ByOccasion, f"__r{_name}__", lambda self, x, op=_op: _elementwise(op, x, self))


def each_of(value: Any) -> tuple[Any, ...]:
    return value.values if isinstance(value, ByOccasion) else (value,)


def spread(
    functions: Sequence[Function | None], args: Sequence[Any], before: int = 0
) -> tuple[Sequence[Any], Sequence[Any]]:
    """The same functions of plain args: the occasion, and then every value of every arg.

    The caller will put so many args of its own ``before`` those.
    """
    given = args if isinstance(args, tuple | list) else ()
    like = next((x for x in given if isinstance(x, ByOccasion)), None)
    if like is None:
        return functions, args
    counts = [len(each_of(x)) for x in args]

    def chosen(function: Function, time: Tensor, state: Tensor, *flat: Any) -> Any:
        occasion, values, current = flat[before], iter(flat[before + 1 :]), list(flat[:before])
        for count in counts:
            current.append(next(values))
            for index in range(1, count):
                current[-1] = torch.where(occasion >= index, next(values), current[-1])
        return function(time, state, *current)

    flat = [like.occasions, *(value for arg in args for value in each_of(arg))]
    return [function and partial(chosen, function) for function in functions], flat
