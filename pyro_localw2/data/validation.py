"""Conversion and validation of the arguments of `Trajectories`, one function for each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .arrays import ArrayLike, as_floats, as_values, first


def count_subjects(lengths: Mapping[str, int | None]) -> int:
    """The number of subjects on which every argument that has one agrees."""
    known = {name: length for name, length in lengths.items() if length is not None}
    if not known:
        raise ValueError(
            "Nothing says how many subjects there are. Give values, or subjects=N for a design "
            "that all of them share."
        )
    (reference, count), *others = known.items()
    for name, length in others:
        if length != count:
            raise ValueError(
                f"{name} has {length} subjects, but {reference} has {count}. The first axis of "
                "every argument runs over the same subjects."
            )
    if not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"{reference} gives {count!r} subjects, but at least one is needed.")
    return int(count)


def check_axes(tensor: Tensor, name: str, axes: Sequence[str], fix: str) -> None:
    if tensor.dim() != len(axes) or 0 in tensor.shape[1:]:
        raise ValueError(
            f"{name} must have shape ({', '.join(axes)}), but got {tuple(tensor.shape)}. {fix}"
        )


def as_ids(ids: ArrayLike) -> np.ndarray:
    array = ids.cpu().numpy() if isinstance(ids, Tensor) else np.array(ids)
    if array.ndim != 1:
        raise ValueError(f"ids must hold one label for each subject, but got shape {array.shape}.")
    return array


def default_channels(count: int) -> tuple[str, ...]:
    return ("y",) if count == 1 else tuple(f"y{channel}" for channel in range(count))


def as_channels(channels: str | Sequence[str] | None, values: Tensor | None) -> tuple[str, ...]:
    if channels is None:
        return default_channels(0 if values is None else values.shape[-1])
    names = (channels,) if isinstance(channels, str) else tuple(map(str, channels))
    if len(set(names)) < len(names):
        raise ValueError(f"channels={names} repeats a name. Give each channel its own.")
    if values is not None and len(names) != values.shape[-1]:
        raise ValueError(
            f"channels={names} has {len(names)} names, but values has {values.shape[-1]} channels "
            "on its last axis. Give one name for each."
        )
    return names


def as_covariate(
    name: str, given: ArrayLike, levels: Sequence[Any] | None
) -> tuple[Tensor, tuple[Any, ...] | None]:
    """``(N,)`` floats, or int64 codes with their labels."""
    label = f"covariates[{name!r}]"
    if np.ndim(given) != 1:
        raise ValueError(
            f"{label} must have shape (subjects,), but got {tuple(np.shape(given))}. One that "
            "changes over time goes in varying=, as a Stepwise."
        )
    if levels is None and str(getattr(given, "dtype", None)) == "category":
        levels = getattr(given, "cat", given).categories.tolist()  # type: ignore[union-attr]
    if isinstance(given, Tensor) and levels is not None:
        if given.is_floating_point() or ((given < 0) | (given >= len(levels))).any():
            raise ValueError(
                f"{label} has the levels {tuple(levels)}, so a tensor must hold integer codes "
                f"from 0 to {len(levels) - 1}. Or give the labels themselves, in a list."
            )
        return given.long(), tuple(levels)
    if not isinstance(given, Tensor):
        array = np.asarray(given, dtype=None if hasattr(given, "dtype") else object)
        if levels is not None or (
            array.dtype.kind in "OU" and any(isinstance(entry, str) for entry in array)
        ):
            return _encode(label, array.tolist(), levels)
    return as_values(given, label, 0), None


def _encode(
    name: str, labels: list[Any], levels: Sequence[Any] | None
) -> tuple[Tensor, tuple[Any, ...]]:
    if levels is None:
        levels = sorted({label for label in labels if isinstance(label, str)})
    lookup = {level: code for code, level in enumerate(levels)}
    codes = torch.tensor([lookup.get(label, -1) for label in labels], dtype=torch.int64)
    if at := first(codes < 0):
        raise ValueError(
            f"{name} holds {labels[at[0]]!r} at position {at[0]}, which is none of its levels "
            f"{tuple(levels)}. Give every subject one of them."
        )
    return codes, tuple(levels)


def check_finite(tensor: Tensor, name: str, ids: np.ndarray) -> None:
    if at := first(~tensor.isfinite()):
        raise ValueError(
            f"{name} is {tensor[at].item()} for subject {ids[at[0]]}. Fill it in, leave that "
            "subject out, or sample the unknown quantity in the model."
        )


def check_values(values: Tensor, times: Tensor, ids: np.ndarray, channels: Sequence[str]) -> None:
    if values.shape[1] != times.shape[-1]:
        raise ValueError(
            f"values has shape {tuple(values.shape)}, but there are {times.shape[-1]} times. Its "
            "axes are (subjects, times, channels): move them into that order."
        )
    if at := first(values.isinf()):
        raise ValueError(
            f"values is {values[at].item()} for subject {ids[at[0]]}, channel {channels[at[2]]!r}, "
            f"at time {times.expand(values.shape[:2])[at[:2]].item():g}. Use NaN where nothing "
            "was measured, and lower= or upper= for a value past a limit."
        )


def as_limit(
    limit: ArrayLike | None, name: str, shape: tuple[int, int, int], like: Tensor
) -> Tensor | None:
    """A censoring limit as an ``(N, T, D)`` view, in the dtype of the values it is compared to."""
    if limit is None:
        return None
    tensor = as_floats(limit, name, like.dtype).to(like)
    none = -torch.inf if name == "lower" else torch.inf
    if (tensor.isnan() | (tensor == -none)).any():
        raise ValueError(f"{name} holds NaN or {-none}. Use {none} where there is no limit.")
    try:
        return tensor.expand(shape)
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to (subjects, "
            f"times, channels) = {shape}. Give one number, or one for each channel."
        ) from None


def as_far_limit(
    limit: ArrayLike | None,
    values: Tensor | None,
    lower: Tensor | None,
    upper: Tensor | None,
    ids: np.ndarray,
) -> Tensor | None:
    """The far ends of censored values as ``(N, T, D)``, NaN for all others, or None for none."""
    if limit is None or values is None:
        return None
    try:
        far = as_floats(limit, "limit", values.dtype).to(values).expand(values.shape)
    except RuntimeError:
        raise ValueError(
            f"limit must broadcast to (subjects, times, channels) = {tuple(values.shape)}."
        ) from None
    below, above = (values == (torch.nan if x is None else x) for x in (lower, upper))
    if at := first((below & (far >= values)) | (above & (far <= values))):
        raise ValueError(
            f"limit={far[at].item():g} leaves no room for the value of subject {ids[at[0]]} that "
            f"is censored at {values[at].item():g}. It must lie below lower, or above upper."
        )
    far = torch.where((below | above) & far.isfinite(), far, torch.nan)
    return None if far.isnan().all() else far


def censor(
    values: Tensor | None, lower: Tensor | None, upper: Tensor | None, ids: np.ndarray
) -> Tensor | None:
    if lower is not None and upper is not None and (at := first(lower >= upper)):
        raise ValueError(
            f"lower={lower[at].item():g} is not below upper={upper[at].item():g} for subject "
            f"{ids[at[0]]}, so every value would be censored. Swap or correct them."
        )
    if values is None or (lower is None and upper is None):
        return values
    return values.clamp(lower, upper)
