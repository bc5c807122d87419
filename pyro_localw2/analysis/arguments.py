"""Refuse bad arguments before any work is done."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from ..infer.result import Fit


def check_fit(fit: Any) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"Expected a Fit, as fit and load return, but got {type(fit).__name__}.")


def check_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name}={value!r} must be an integer of at least {least}.")


def distinct_names(given: Iterable[str]) -> list[str]:
    """A single name is not taken for its letters."""
    return list(dict.fromkeys([given] if isinstance(given, str) else given))


def choose(known: Sequence[Any], wanted: Any, argument: str) -> list[int]:
    """The positions of the wanted names, which may be a single one; None means all."""
    known = list(known)
    if wanted is None:
        return list(range(len(known)))
    wanted = [wanted] if np.ndim(wanted) == 0 else list(wanted)
    if unknown := [name for name in wanted if name not in known]:
        shown = ", ".join(map(repr, known[:20])) + ", ..." * (len(known) > 20)
        raise ValueError(f"{argument} names {unknown}, but the choices are {shown}.")
    if not wanted:
        raise ValueError(f"{argument} is empty. Name at least one, or leave it out.")
    return [known.index(name) for name in wanted]
