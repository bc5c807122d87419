"""Refuse bad arguments before any work is done."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from ..infer.result import Fit


def check_fit(fit: Any) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"Expected a Fit, as fit and load return, but got {type(fit).__name__}.")


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name}={value!r} must be an integer of at least {least}.")


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level={level!r} must lie between 0 and 1, as 0.9 does for 90%.")


def listed(names: Iterable[Any], most: int = 10) -> str:
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + ", ..." * (len(texts) > most)
