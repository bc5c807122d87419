"""Solve a traced ODE where its CUDA tensors are."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._devices import has_kernels, launch
from ...compiler import layout as L
from ...compiler.program import height
from .. import control
from ..gradients import PullBack
from ..problem import Problem, to_numpy
from . import explicit, stiff
from .events import Plan
from .model import Model
from .settings import Settings

_MOST_THREADS, _BLOCK = 1 << 17, 64


def covers(model: Model, plan: Plan) -> bool:
    halts = plan.table.size or model.stop or model.switches or plan.extras.delays
    return not halts and has_kernels()


@lru_cache(maxsize=64)
def _kernel(model: Model, implicit: bool) -> tuple[Any, int]:
    from .cuda_kernel import build

    system = model.system
    hard = stiff.attempt(system) if implicit else None
    programs = (hard or explicit.attempt(system), control.refresh(system))
    return build(system.layout, *programs, model.wanted.initial, bool(hard)), height(programs)


def _launch(kernel: Any, tensors: list[Tensor]) -> None:
    memory = tensors[0]
    threads = min(_BLOCK, memory.shape[1])
    blocks = -(-memory.shape[1] // threads)
    launch(kernel, blocks, threads, tensors)


def solve(
    model: Model, shared: list[float], problem: Problem, plan: Plan, settings: Settings
) -> tuple[Tensor, np.ndarray, PullBack]:
    like = torch.empty(0, dtype=torch.float64, device=problem.device)
    count, size = problem.count, problem.size
    inputs = like.new_zeros(count, len(plan.inputs))
    for i, tensor in enumerate(plan.inputs):
        inputs[:, i] = problem.flat(tensor.detach())
    out = like.new_empty(model.system.layout.width // size, count, problem.times.shape[-1], size)
    status = torch.full((count,), L.STIFF, device=problem.device)
    data = [
        problem.flat(problem.initial.detach().double(), size).contiguous(),
        inputs,
        like.new_tensor(problem.cyclic(to_numpy(problem.times), 1)),
        like.new_tensor(problem.cyclic(plan.start)),
    ]
    for implicit in (False, True) if settings.stiff is None else (settings.stiff,):
        if implicit:
            status[status == L.STEP_LIMIT] = L.STIFF
            if not (status == L.STIFF).any():
                break
        kernel, rows = _kernel(model, implicit)
        memory = like.new_zeros(rows, min(count, _MOST_THREADS))
        memory[L.RTOL], memory[L.ATOL] = settings.rtol, settings.atol
        watch = settings.stiff is None and not implicit
        limits = [settings.max_step, model.max_fraction, settings.max_steps, problem.largest, watch]
        constants = [like.new_tensor([*shared, 0.0]), like.new_tensor(limits)]
        _launch(kernel, [memory, *constants, *data, out, status])

    def pull_back(gradient: Tensor) -> Tensor:
        columns = torch.einsum("cbts,bts->cb", out[1:], gradient.double())
        return torch.where(status == L.SOLVED, columns, 0)

    return out[0], status.cpu().numpy(), pull_back
