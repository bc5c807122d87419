"""Torch operations in terms of the simpler ones that a `Recording` follows."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .operations import Untraceable

_LONGEST = 64


def _columns(x: Tensor, dim: int) -> Sequence[Tensor]:
    if x.shape[dim] > _LONGEST:
        raise Untraceable(f"it works along an axis of length {x.shape[dim]}")
    return x.unbind(dim)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.dim() == 1:
        return (a * b).sum(-1)
    return (a[..., None] * (b if a.dim() == 1 else b[..., None, :, :])).sum(-2)


def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    parts = (torch.where(index == i, y.unsqueeze(dim), 0) for i, y in enumerate(_columns(x, dim)))
    return reduce(torch.add, parts)


def _logsumexp(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    total = reduce(torch.logaddexp, _columns(x, dim))
    return total.unsqueeze(dim) if keepdim else total


def _log_softmax(x: Tensor, dim: int, **_: Any) -> Tensor:
    return x - _logsumexp(x, dim, True)


def _cross_entropy(logit: Tensor, value: Tensor, *, reduction: str, **options: Any) -> Tensor:
    if reduction != "none" or any(x is not None for x in options.values()):
        raise Untraceable("it weighs or sums a cross entropy")
    return torch.logaddexp(logit, torch.zeros_like(logit)) - logit * value


def _written(x: Tensor, index: Any, value: Any) -> Tensor:
    """After ``x[..., index] = value``, as a tensor is filled column by column."""
    first, last = index
    if first is not Ellipsis or x._base is not None or type(last) not in (int, slice):  # noqa: SLF001
        raise Untraceable("it writes into a tensor")
    columns, value = [*_columns(x, -1)], torch.as_tensor(value).to(x)
    if isinstance(last, int):
        columns[last] = value.expand(x.shape[:-1])
    else:
        columns[last] = value.expand(*x.shape[:-1], len(columns[last])).unbind(-1)
    return torch.stack(columns, -1)


REWRITTEN: dict[str, Callable[..., Tensor]] = {
    "bool": lambda x: x != 0,
    "matmul": _matmul,
    "gather": _gather,
    "cat": lambda parts, dim=0: torch.stack([y for x in parts for y in _columns(x, dim)], dim),
    "cumsum": lambda x, dim: torch.stack([*accumulate(_columns(x, dim), torch.add)], dim),
    "logsumexp": _logsumexp,
    "log_softmax": _log_softmax,
    "softmax": lambda x, dim, **_: _log_softmax(x, dim).exp(),
    "log_sigmoid": lambda x: -torch.logaddexp(-x, torch.zeros_like(x)),
    "binary_cross_entropy_with_logits": _cross_entropy,
    "setitem": _written,
}
