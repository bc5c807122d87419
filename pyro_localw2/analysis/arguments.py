"""Refuse bad arguments before any work is done."""

from numbers import Integral
from typing import Any

from ..infer.result import Fit


def check_fit(fit: Any) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"Expected a Fit, as fit and load return, but got {type(fit).__name__}.")


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name}={value!r} must be an integer of at least {least}.")
