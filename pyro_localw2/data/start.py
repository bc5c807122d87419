"""When a study's clock starts.

A model gives its solver ``data.times`` and not the data, so that tensor carries the start along,
and hands it on to a cast, a copy or a change of unit.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .arrays import ArrayLike, as_floats, first, revision

_ATTRIBUTE = "study_start"
_COPYING = frozenset(
    "__getitem__ as_tensor broadcast_to clone contiguous cpu cuda detach double expand expand_as "  # noqa: SIM905
    "flatten float repeat reshape squeeze tile to type type_as unsqueeze view".split()
)
_SCALING = {"mul", "__mul__", "__rmul__", "multiply", "div", "__truediv__", "divide", "true_divide"}
_SHIFTING = {"add", "__add__", "__radd__", "sub", "__sub__", "subtract"}


class Start(NamedTuple):
    times: Tensor
    """float64, ``()`` or ``(N,)``. No measurement is earlier."""
    assumed: bool
    """Whether nothing but a first sample, later than time 0, speaks for some subject's start."""


class _Times(Tensor):
    """Times from which their start cannot be read off. All else made of them is a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(kind, Tensor) for kind in types):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001 (as torch's manual shows)
            result = func(*args, **(kwargs or {}))
            if type(result) is Tensor and args and isinstance(args[0], cls):
                start = _handed_on(func, args, kwargs, result)
                return result if start is None else with_start(result, start)
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


def _handed_on(func: Any, args: Any, kwargs: Any, result: Tensor) -> Start | None:
    name, (times, *others) = func.__name__, args
    copied = name in _COPYING
    converted = len(others) == 1 and _is_number(others[0]) and not kwargs
    if not (copied or converted) or (start := start_of(times)) is None:
        return None
    if copied:
        whole = result.dim() >= times.dim() and result.shape[-1] == times.shape[-1]
        if not (whole and result.is_floating_point()):
            return None
        if name == "__getitem__" and start.times.dim() and times.dim() == 2:
            starts = start.times[:, None].expand(times.shape)[others[0]]  # each goes with its row
            start = start._replace(times=starts[..., 0].flatten())
        rows = start.times.dim() and result.dim() > 1
        return None if rows and start.times.shape != result.shape[-2:-1] else start
    if (name in _SCALING and others[0] > 0) or (name in _SHIFTING and not start.assumed):
        return start._replace(times=func(start.times, float(others[0])))
    return None


def _is_number(value: Any) -> bool:
    fixed = type(value) is Tensor and not value.dim() and not value.requires_grad
    return fixed or isinstance(value, int | float)


def check_start_was_kept(times: Tensor, solved: Tensor | None) -> None:
    """Refuse a solve that began at a study's first times, for want of its earlier start."""
    if solved is None or solved.shape[-1] != times.shape[-1] or (start := start_of(times)) is None:
        return
    earliest = times.detach()[..., 0].to(start.times)
    if (start.times < earliest).any() and solved.detach()[..., 0].any():
        raise ValueError(
            f"These subjects start at {float(start.times.min()):g}, but the solver began at their "
            "first samples, since its times were made from data.times in a way that loses the "
            "start. Pass data.times itself, or t0=data.start in the solver's unit."
        )


def with_start(times: Tensor, start: Start) -> Tensor:
    """The same times as a tensor of their own, which knows its start."""
    ordinary = type(times) in (Tensor, _Times)  # another backend's tensors cannot change class
    plain = times.as_subclass(Tensor) if ordinary else times.view_as(times)
    plain = plain if times.requires_grad else plain.detach()
    earliest = plain.detach()[..., 0].to(start.times.device, torch.float64, copy=True)
    evident = not start.assumed and times.is_cpu and bool((earliest == start.times).all())
    carrier = plain if evident or not ordinary else plain.as_subclass(_Times)
    setattr(carrier, _ATTRIBUTE, (*start, earliest, revision([plain])[1:]))
    return carrier


def start_of(times: Tensor) -> Start | None:
    if (held := getattr(times, _ATTRIBUTE, None)) is None:
        return None
    start, assumed, before, version = held
    if version == revision([times])[1:] or start.shape not in ((), before.shape):
        return Start(start, assumed)
    now = times.detach()[..., 0].to(before)  # they were corrected in place
    moved = torch.where(
        start == before, now, torch.where(start < before, start.minimum(now), start)
    )
    return Start(_shared(moved), assumed)


def settle_start(
    given: ArrayLike | Start | None, times: Tensor, values: Tensor | None, ids: np.ndarray
) -> Start:
    """A `Start` comes from other times, and gives way to earlier ones. A number must fit."""
    earliest = times.detach()[..., 0].double()
    if given is None:
        return Start(_shared(earliest), bool((earliest > 0).any()))
    if values is not None:  # on a shared grid, a subject may start after the first time
        measured = ~values.isnan().all(-1)
        grid = times.detach().double().to(values.device)
        earliest = torch.where(measured, grid, grid[..., -1:]).amin(-1).to(times.device)
    start = given.times if isinstance(given, Start) else as_floats(given, "start", torch.float64)
    start = start.detach().to(times.device, times.dtype).double()
    if isinstance(given, Start):
        start = start if start.shape in ((), ids.shape) else start.min()
        return Start(_shared(torch.minimum(start, earliest)), given.assumed)
    if start.shape not in ((), ids.shape) or not start.isfinite().all():
        raise ValueError(
            f"start must be one finite time, or one for each of the {len(ids)} subjects, but got "
            f"{start.flatten()[:5].tolist()} of shape {tuple(start.shape)}."
        )
    if at := first((start > earliest).expand(ids.shape)):
        raise ValueError(
            f"start={start.expand(ids.shape)[at]:g} is after the first time of subject "
            f"{ids[at[0]]}, {earliest.expand(ids.shape)[at]:g}. Use an earlier start."
        )
    return Start(_shared(start), False)


def _shared(start: Tensor) -> Tensor:
    return start[0] if start.dim() and (start == start[0]).all() else start
