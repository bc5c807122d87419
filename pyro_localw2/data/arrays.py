"""Conversion, checking and indexing that the containers of this layer share."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

ArrayLike: TypeAlias = Tensor | np.ndarray | Sequence[Any] | float
Index: TypeAlias = int | slice | Tensor | np.ndarray | Sequence[int]
Target: TypeAlias = torch.device | torch.dtype | str

C = TypeVar("C")
_epoch = 0


def as_floats(value: ArrayLike, name: str, dtype: torch.dtype | None = None) -> Tensor:
    """A floating-point tensor: arrays keep their precision, anything else takes ``dtype``."""
    dtype = dtype or torch.get_default_dtype()
    if isinstance(value, Tensor):
        return value if value.is_floating_point() else value.to(dtype)
    try:
        array = np.array(value, dtype=np.float64, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{name} must be numbers in rows of equal length: {error} Pad short rows of times by "
            "repeating the last one, of values with NaN, and of dose amounts with 0."
        ) from None
    given = {"float32": torch.float32, "float64": torch.float64}
    return torch.from_numpy(array).to(given.get(str(getattr(value, "dtype", None)), dtype))


def _has_precision(value: ArrayLike) -> bool:
    return str(getattr(value, "dtype", "")).endswith(("float32", "float64"))


def as_times(value: ArrayLike, name: str) -> Tensor:
    """Like `as_floats`, but in float64 where the default dtype would blur the times."""
    if _has_precision(value):
        return as_floats(value, name)
    return cast_times(as_floats(value, name, torch.float64), torch.get_default_dtype())


def cast_times(times: Tensor, dtype: torch.dtype) -> Tensor:
    """``times`` in ``dtype`` if that holds them, else unchanged (as for epoch seconds)."""
    cast = times.to(dtype)
    if dtype.itemsize >= times.dtype.itemsize or times.numel() == 0:
        return cast
    exact, rounded = times.detach().reshape(-1), cast.detach().reshape(-1)
    # A lone time has no span to be judged by, but there may be a dose near it.
    span = (exact.max() - exact.min()) or exact.abs().max().clamp(max=1e3)
    blurred = (rounded.to(exact.dtype) - exact).abs().max() > 1e-6 * span
    # Steps as small as float64's own rounding are noise in the file, not distinct times.
    merged = (rounded.diff() == 0) & (exact.diff().abs() > 1e-12 * span)
    return times if blurred or merged.any() else cast


def as_values(value: ArrayLike, name: str, axis: int) -> Tensor:
    """Like `as_floats`, but in float64 where the default dtype would blur changes along an axis."""
    if isinstance(value, Tensor) or _has_precision(value):
        return as_floats(value, name)
    exact, dtype = as_floats(value, name, torch.float64), torch.get_default_dtype()
    return exact.to(dtype) if exact.dim() <= max(axis, 0) or resolves(dtype, exact, axis) else exact


def resolves(dtype: torch.dtype, exact: Tensor, axis: int) -> bool:
    """Whether rounding stays below 1% of the usual step between neighbours, in each channel."""
    if exact.dim() == 3 and exact.shape[2] > 1:
        return all(resolves(dtype, channel, axis) for channel in exact.unbind(2))
    seen = exact.movedim(axis, -1)
    seen = seen[seen.isfinite()]
    steps, errors = seen.diff().abs(), (seen.to(dtype).double() - seen).abs()
    errors = errors[1:].maximum(errors[:-1])
    real = steps > 1e-12 * seen[1:].abs()  # a smaller one is float64's own rounding
    return not real.any() or bool((errors / steps)[real].median() < 0.01)


def move(tensor: Tensor, target: Target) -> Tensor:
    """``tensor.to(target)``, except that a dtype leaves codes and flags alone."""
    if isinstance(target, torch.dtype) and not tensor.is_floating_point():
        return tensor
    return tensor.to(target)


def move_times(times: Tensor, target: Target) -> Tensor:
    return cast_times(times, target) if isinstance(target, torch.dtype) else times.to(target)


def as_rows(index: Index) -> slice | Tensor:
    """An index that keeps the subject axis, and that NumPy and torch read alike."""
    if isinstance(index, slice):
        return index
    if isinstance(index, tuple | str):
        raise TypeError(
            f"Only subjects can be indexed, but got {index!r}. Use an int, a slice, a tensor of "
            "indices or a boolean mask, and reach the other axes through the attributes."
        )
    rows = torch.as_tensor(index.copy() if isinstance(index, np.ndarray) else index)
    if rows.dim() > 1 or (rows.is_floating_point() and rows.numel()):
        raise TypeError(
            "Subjects are indexed by integers or booleans along one axis, but got "
            f"{rows.dtype} of shape {tuple(rows.shape)}."
        )
    return rows.reshape(-1).cpu() if rows.dtype == torch.bool else rows.reshape(-1).long().cpu()


def first(flags: Tensor) -> tuple[int, ...] | None:
    """The position of the first true flag, if any."""
    return tuple(flags.nonzero()[0].tolist()) if flags.any() else None


def check_times(times: Tensor, name: str, ids: np.ndarray | None = None) -> None:
    """Refuse ``(T,)`` or ``(N, T)`` times that are not finite or that run backwards."""

    def whose(at: tuple[int, ...]) -> str:
        return name if len(at) == 1 else f"{name} of subject {at[0] if ids is None else ids[at[0]]}"

    if at := first(~times.isfinite()):
        raise ValueError(
            f"{whose(at)} hold {times[at].item()} at position {at[-1]}. Times must be finite: "
            "pad a short row by repeating its last time."
        )
    if at := first(times.diff(dim=-1) < 0):
        raise ValueError(
            f"{whose(at)} are out of order: {times[..., 1:][at].item():g} follows "
            f"{times[at].item():g} at position {at[-1] + 1}. Sort them together with the values, "
            "and pad a short row by repeating its last time."
        )


def revision(tensors: Iterable[Tensor | None]) -> tuple[int, ...]:
    """It changes when one of the tensors is written in place, and with `forget_derived`."""
    counted = (x for x in tensors if x is not None and not x.is_inference())
    return (_epoch, *(x._version for x in counted))  # noqa: SLF001 (torch has no public name)


def forget_derived() -> None:
    """Torch counts no write that goes through NumPy, so each fit and analysis starts with this."""
    global _epoch
    _epoch += 1


def derived(
    owner: Any, key: Hashable, sources: Iterable[Tensor | None], compute: Callable[[], C]
) -> C:
    """What follows from a container's tensors, kept only as long as they stay as they are."""
    kept, now = vars(owner).setdefault("_derived", {}), revision(sources)
    if key not in kept or kept[key][0] != now:
        kept[key] = now, compute()
    return kept[key][1]


def unchecked(cls: type[C], **fields: Any) -> C:
    """An instance from fields known to be valid, so that a minibatch pays for no validation."""
    instance = object.__new__(cls)
    instance.__dict__.update(fields)
    return instance
