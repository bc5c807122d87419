"""What belongs to the whole process: Pyro's handlers, torch's random state, and its output."""

import math
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

ONE_AT_A_TIME = threading.RLock()
"""Held by whatever runs a model, so that calls on several threads take turns."""


@contextmanager
def aside(enabled: bool = True) -> Iterator[None]:
    """Leave the caller's random state as it was. By default torch would wake every GPU for it."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices, enabled=enabled):
        yield


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Use this seed, and leave the caller's random state as it was. None uses the caller's.

    A simulator may also draw from the global generators of NumPy and of Python.
    """
    if seed is None:
        yield
        return
    numpys, pythons = np.random.get_state(), random.getstate()
    with aside():
        torch.default_generator.manual_seed(int(seed))
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        # Users make their data with the same small seeds, and must not meet its noise again.
        np.random.seed([int(seed) % 2**32, int(seed) >> 32 & 0xFFFFFFFF, 1])
        random.seed(int(seed) + 2**64)
        try:
            yield
        finally:
            np.random.set_state(numpys)
            random.setstate(pythons)


def progress_bar(items: Any = None, *, shown: bool, **options: Any) -> Any:
    """A log keeps every line, so outside a terminal or a notebook it moves once a minute."""
    from tqdm.auto import tqdm

    if "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()):
        return tqdm(items, disable=not shown, **options)
    options |= {"mininterval": 60, "maxinterval": math.inf, "miniters": 1}
    bar = tqdm(items, disable=not shown, **options)
    for name in ("set_description", "set_postfix_str"):
        setattr(bar, name, partial(getattr(bar, name), refresh=False))
    return bar


def default_device(device: torch.device | str) -> AbstractContextManager[Any]:
    """Torch's own context slows every call, so it is entered only if it changes something."""
    device = torch.device(device)
    return nullcontext() if device == torch.get_default_device() else device
