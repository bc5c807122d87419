"""Check and broadcast what the ODE and SDE solvers are given."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._devices import common_device
from ..data import Doses, Stepwise
from ..data.start import start_of, with_start

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Problem:
    """``batch`` is ``(..., N)``. Tensors keep their own shapes, which broadcast against it."""

    initial: Tensor
    times: Tensor
    args: tuple[Any, ...]
    batch: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def size(self) -> int:
        return self.initial.shape[-1]

    @property
    def count(self) -> int:
        return math.prod(self.batch)

    @property
    def tensors(self) -> list[Tensor]:
        return [arg for arg in self.args if isinstance(arg, Tensor)]

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def largest(self) -> float:
        """A state beyond this has blown up. The margin leaves room for interpolation."""
        return torch.finfo(self.dtype).max / 256

    def flat_args(self) -> list[Tensor]:
        """The tensor args as the function meets them in torch, each ``(count,)``."""
        dtypes = [self.dtype if x.is_floating_point() else x.dtype for x in self.tensors]
        return [self.flat(x.to(self.device, d)) for x, d in zip(self.tensors, dtypes, strict=True)]

    def resting(self) -> Tensor:
        """``(count, T, S)``: finite stand-ins for failed subjects, whose gradient is zero."""
        held = self.flat(self.initial.detach().to(self.dtype), self.size).nan_to_num(0, 0, 0)
        nothing = sum(x.reshape(-1)[:0].sum() for x in (self.initial, *self.tensors))
        return (held + nothing).to(self.dtype)[:, None].repeat(1, self.times.shape[-1], 1)

    def flat(self, tensor: Tensor, *event: int) -> Tensor:
        """One row for each of the ``count`` subjects."""
        return tensor.expand((*self.batch, *event)).reshape(self.count, *event)

    def cyclic(self, array: np.ndarray, event_dims: int = 0) -> np.ndarray:
        """As few float64 rows as will do, if subject ``b`` reads row ``b % len(rows)``."""
        split = array.ndim - event_dims
        shape, event = array.shape[:split], array.shape[split:]
        if math.prod(shape) != 1 and shape != self.batch[len(self.batch) - split :]:
            array = np.broadcast_to(array, self.batch + event)
        return np.array(array, np.float64, order="C").reshape(-1, *event)


def to_numpy(tensor: Tensor) -> np.ndarray:
    narrow = tensor.dtype in (torch.bfloat16, torch.float16)
    return (tensor.float() if narrow else tensor).numpy(force=True)


def as_tensor(value: Any, name: str, like: Tensor) -> Tensor:
    """Plain numbers take the dtype and device of ``like``."""
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, list | tuple) and any(isinstance(x, Tensor) for x in value):
            parts = [as_tensor(x, name, like) for x in value]
            return torch.stack(torch.broadcast_tensors(*parts), -1)  # keeps their gradients
        dtype = None if isinstance(value, np.ndarray) else like.dtype
        return torch.tensor(value, dtype=dtype, device=like.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or numbers, but got {value!r}.") from error


def _batch_shape(shapes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    distinct = set(shapes.values()) - {()}
    if len(distinct) <= 1:
        return tuple(distinct.pop()) if distinct else ()
    try:
        return np.broadcast_shapes(*distinct)
    except ValueError:
        listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items() if shape)
        raise ValueError(
            f"The subject dimensions do not broadcast: {listed}. Each arg must broadcast against "
            "(..., N), initial against (..., N, S) and times against (N, T). Pass a vector as "
            "*v.unbind(-1), and let the function capture a constant matrix."
        ) from None


def _check_times(times: Tensor) -> None:
    if times.dim() == 0 or times.shape[-1] == 0:
        raise ValueError(f"times must have shape (T,) or (N, T), but got {tuple(times.shape)}.")
    array = to_numpy(times)
    bad = ~np.isfinite(array)
    bad[..., 1:] |= array[..., 1:] < array[..., :-1]
    if bad.any():
        at = tuple(np.argwhere(bad)[0])
        whose = f" of subject {at[-2]}" if len(at) > 1 else ""
        raise ValueError(
            f"times must be finite and in order, but position {at[-1]}{whose} is {array[at]:g}. "
            "Sort them, and pad a short row by repeating its last time."
        )


@cache
def _empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def _float_like(tensors: Sequence[Any], everything: Sequence[Any]) -> Tensor:
    """An empty tensor with the dtype of the result, on the device of the inputs."""
    dtypes = {x.dtype for x in tensors if isinstance(x, Tensor) and x.is_floating_point()}
    dtype = max(dtypes, key=lambda d: d.itemsize) if dtypes else torch.get_default_dtype()
    elsewhere = (x.device for x in everything if isinstance(x, Tensor) and not x.is_cpu)
    return _empty(dtype, next(elsewhere, _CPU))


def pose(
    initial: Any, times: Any, args: Any, others: dict[str, Tensor | Doses | None]
) -> "Problem":
    """``others`` names whatever else has a value for each subject."""
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, but got {type(args).__name__}. Write args=(x,).")
    initial, *args = (torch.tensor(x) if isinstance(x, np.ndarray) else x for x in (initial, *args))
    parts = [*(initial if isinstance(initial, list | tuple) else [initial]), *args]
    like = _float_like(parts, [*parts, times])
    initial = as_tensor(initial, "initial", like)
    times = times if isinstance(times, Tensor) else as_tensor(times, "times", like.double())
    args = tuple(as_tensor(x, "args", like) if isinstance(x, float) else x for x in args)
    if initial.dim() == 0 or initial.shape[-1] == 0 or initial.is_complex():
        raise ValueError(
            f"initial must be real, of shape (S,) or (..., N, S), but got {initial.dtype} of shape "
            f"{tuple(initial.shape)}. For a single state, use initial[..., None]."
        )
    _check_times(times)

    tensors = {"initial": initial, "times": times}
    shapes = {name: x.shape[:-1] for name, x in tensors.items()}
    for name, x in [*((f"args[{i}]", arg) for i, arg in enumerate(args)), *others.items()]:
        if isinstance(x, Tensor):
            tensors[name], shapes[name] = x, x.shape
        elif isinstance(x, Doses | Stepwise):
            shapes[name] = x.times.shape[:-1]
    device = _CPU
    if not all(x.is_cpu for x in tensors.values()):  # as in torch, a CPU scalar goes with anything
        device = common_device(**{k: x for k, x in tensors.items() if x.dim() or not x.is_cpu})
    batch = _batch_shape(shapes)  # type: ignore[arg-type]
    if others.get("doses") is None:
        times = _from_start(times, batch, others.get("t0"))
    return Problem(initial, times, args, batch, like.dtype, device)


def _from_start(times: Tensor, batch: tuple[int, ...], t0: Any) -> Tensor:
    """Move up the times of a shared grid that come before a subject's own start."""
    study = start_of(times)
    if study is None or not (study.times > times[..., 0]).any():
        return times
    start = study.times if study.times.shape in ((), batch[-1:]) else study.times.min()
    start = start if t0 is None else torch.minimum(start, t0.detach().to(start.device))
    return with_start(torch.maximum(times, start[..., None].to(times)), study)


def time_like(value: Any, name: str) -> Tensor | None:
    """A time or delay, in float64 if it was given as plain numbers."""
    if value is None or isinstance(value, Tensor):
        return value
    return as_tensor(value, name, _empty(torch.float64, _CPU))


def round_like(times: np.ndarray, like: Tensor) -> np.ndarray:
    """Round to the dtype of ``like``, in which 0.1 then equals 0.1."""
    return times.astype(np.float32 if like.dtype == torch.float32 else np.float64, copy=False)


def _study_start(problem: Problem, doubt: bool) -> np.ndarray | None:
    """The start of the study whose times these are, if any."""
    study = start_of(problem.times)
    if study is None:
        return None
    start = round_like(to_numpy(study.times), problem.times)
    if doubt and study.assumed:
        warnings.warn(
            "Nothing says when this study starts, so each subject's initial state is put at its "
            "first sample, which is after time 0 for some. If it holds at time 0, pass t0=0 to "
            "the solver, or start=0 to read_table or Trajectories. If the first sample is right, "
            "pass t0=data.start.",
            stacklevel=2,
        )
    # A shared grid may also serve other subjects than the study's.
    return start if start.shape in ((), problem.batch[-1:]) else start.min(initial=np.inf)


def start_times(
    problem: Problem, t0: Tensor | None, first_dose: np.ndarray | None, waits: bool = False
) -> np.ndarray:
    """Where each subject's solve starts, in a shape that broadcasts against the batch.

    ``waits`` says that nothing happens before an onset, so that the start does not matter.
    """
    earliest = to_numpy(problem.times)[..., 0]
    study = _study_start(problem, t0 is None and first_dose is None and not waits)
    if study is not None:
        earliest = study if t0 is None else np.maximum(earliest, study)
    if first_dose is not None:
        earliest = np.minimum(earliest, first_dose)
    if t0 is None:
        return np.asarray(earliest)
    start = round_like(to_numpy(t0), problem.times)
    late = start > earliest
    if late.any():
        at = tuple(np.argwhere(late)[0])
        start, earliest = np.broadcast_arrays(start, earliest)
        whose = f" of subject {at[-1]}" if at else ""
        raise ValueError(
            f"t0={start[at]:g} is after the first time or dose{whose}, at {earliest[at]:g}. Use an "
            "earlier t0, or onset= for a state that waits before it starts."
        )
    return start


def require_positive(**settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and not value > 0:
            raise ValueError(f"{name} must be positive, but got {value!r}.")


def check_result(name: str, shape: Sequence[int], size: int) -> None:
    if math.prod(shape) != size:
        raise ValueError(
            f"{name} returned shape {tuple(shape)}, but {size} value(s) were expected. It sees one "
            "subject: pass whatever differs between subjects in args, and give initial the shape "
            "(..., N, S), with initial[..., None] for a single state."
        )
