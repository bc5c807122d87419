"""What belongs to the whole process: Pyro's handlers and params, and torch's random state."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import pyro
import torch
from torch import Tensor
from torch.distributions import transform_to

ONE_AT_A_TIME = threading.RLock()
"""Held by whatever runs a model, so that calls on several threads take turns."""


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Use this seed, and leave the caller's random state as it was. None uses the caller's."""
    with torch.random.fork_rng(enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield


@contextmanager
def own_param_store() -> Iterator[None]:
    """Start from the model's initial params, not an earlier fit's, and publish the trained ones."""
    store = pyro.get_param_store()
    with store.scope() as trained:
        yield
    for name in trained["params"]:
        if name in store:
            del store[name]
    store.set_state(trained)


def write_params(params: Mapping[str, Tensor]) -> None:
    """Write into the store's own tensors, which are also the weights of the model's modules."""
    state = pyro.get_param_store().get_state()
    for name, value in params.items():
        state["params"][name].data.copy_(transform_to(state["constraints"][name]).inv(value))
