"""What belongs to the whole process: Pyro's handlers, and torch's random state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

ONE_AT_A_TIME = threading.RLock()
"""Held by whatever runs a model, so that calls on several threads take turns."""


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Use this seed, and leave the caller's random state as it was. None uses the caller's."""
    with torch.random.fork_rng(enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield
