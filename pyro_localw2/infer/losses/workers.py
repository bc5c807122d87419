"""Share one simulation of a costly model among joblib's workers, which may be Dask's."""

import sys
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyro
import torch
from torch import Tensor

from ..._process import seeded
from ...model.bound import BoundModel
from ...model.params import param_state
from ...model.run import Source, Values

_IN_TURN = threading.Lock()
"""For workers that are threads of one process, and so share Pyro's handlers."""


def workers(bound: BoundModel) -> int:
    """As many as ``joblib.parallel_config`` asks for, if the subjects can be divided."""
    if "joblib" not in sys.modules or not bound.divisible:
        return 1
    return max(1, min(sys.modules["joblib"].effective_n_jobs(None), len(bound) // 2))


@torch.no_grad()
def outcomes_on_workers(bound: BoundModel, shared: Mapping[str, Tensor], own: Source) -> Values:
    """`Run.outcomes` of one run."""
    from joblib import Parallel, delayed

    everyone, state = torch.arange(len(bound)), param_state()
    names = [name for name in bound.plain.nodes if name in state["params"]]
    params = {
        "params": {name: state["params"][name].detach() for name in names},
        "constraints": {name: state["constraints"][name] for name in names},
    }
    light = replace(bound, plain=replace(bound.plain, nodes={}, solutions=[]))
    values, shared = own(everyone, 1).values, {name: x.detach() for name, x in shared.items()}
    parts = Parallel()(
        delayed(_outcomes)(
            light.on(rows),
            shared,
            {name: x[rows] for name, x in values.items()},
            params,
            int(torch.randint(2**62, ())),
            torch.get_default_dtype(),
        )
        for rows in everyone.tensor_split(workers(bound))
    )
    return {name: torch.cat([part[name] for part in parts], 1) for name in parts[0]}


def _outcomes(
    bound: BoundModel, shared: Values, own: Values, params: Any, seed: int, dtype: torch.dtype
) -> Values:
    with _IN_TURN, seeded(seed), torch.no_grad(), pyro.validation_enabled(False):
        torch.set_default_dtype(dtype)
        with pyro.poutine.block(), pyro.get_param_store().scope(params):
            return bound.run(shared, own).outcomes()
