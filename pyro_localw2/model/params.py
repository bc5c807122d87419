"""A model's ``pyro.param`` sites and module weights, which Pyro keeps in one global store."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.distributions import transform_to

from .plates import Nodes


def weights_in(nodes: Nodes) -> list[Tensor]:
    """The tensors that an optimiser updates, behind the params of a run."""
    params = (site["value"] for site in nodes.values() if site["type"] == "param")
    return [x.unconstrained() if hasattr(x, "unconstrained") else x for x in params]


def belongs_to_module(name: str, value: Tensor) -> bool:
    """Whether a param is a module's weight, which ``pyro.module`` names with ``$$$``."""
    weight = value.unconstrained() if hasattr(value, "unconstrained") else value
    return "$$$" in name or ("." in name and isinstance(weight, torch.nn.Parameter))


def param_state() -> dict[str, dict[str, Any]]:
    """As the store's ``get_state``, which would cut the links that an ``SVI`` step is to follow."""
    store = pyro.get_param_store()
    return {"params": dict(store.named_parameters()), "constraints": store._constraints}  # noqa: SLF001


@contextmanager
def scoped_params() -> Iterator[Any]:
    """An empty store until the block ends, which a ``PyroModule``'s local params enter too."""
    with pyro.settings.context(module_local_params=False), pyro.get_param_store().scope() as state:
        yield state


@contextmanager
def own_param_store() -> Iterator[None]:
    """Start from the model's initial params, not an earlier fit's, and publish the trained ones."""
    store = pyro.get_param_store()
    with scoped_params() as trained:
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


@contextmanager
def holding_params(params: Mapping[str, Tensor]) -> Iterator[None]:
    """Give the store's params these values, and their own back afterwards."""
    weights = pyro.get_param_store().get_state()["params"]
    before = {name: weights[name].detach().clone() for name in params}
    try:
        write_params(params)
        yield
    finally:
        for name, value in before.items():
            weights[name].data.copy_(value)


def continue_params(run_model: Callable[[], Any], known: Mapping[str, Tensor]) -> None:
    """Have the model create its params, and give them the values that are known."""
    if known:
        with pyro.poutine.block(), pyro.validation_enabled(False), torch.no_grad():
            run_model()
        store = pyro.get_param_store()
        write_params({k: x for k, x in known.items() if k in store and store[k].shape == x.shape})


def parameters_behind(value: Any) -> set[Tensor]:
    """Every ``nn.Parameter`` that a gradient of ``value`` would reach."""
    return {leaf for leaf in leaves_behind(value) if isinstance(leaf, torch.nn.Parameter)}


def leaves_behind(value: Any) -> set[Tensor]:
    seen, waiting = set(), [getattr(value, "grad_fn", None)]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
