"""The transport stage: a task that never changes, a state that does, and one step."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.optim import PyroOptim
from torch import Tensor
from torch.optim.adam import adam

from .._devices import device_memory
from ..model.params import continue_params, parameters_behind, weights_in
from ..model.run import Model
from ..population.population import Population
from ..settings import SETTINGS
from .batches import Batches
from .losses.objective import Distance, LossState, SimulationLoss, clip, release
from .notices import Notices
from .schedule import Schedule

LEARNING_RATE = 0.02


@dataclass(frozen=True)
class Task:
    model: Model
    guide: Any
    loss: Any
    batches: Batches
    kwargs: dict[str, Any]
    optim: PyroOptim | float
    """An optimiser to use as it is, or Adam's full rate."""
    seed: int | None = None


@dataclass(eq=False)
class State:
    """All that one step hands to the next, but torch's random state. It changes in place."""

    loss: LossState
    populations: list[Population]
    weights: list[Tensor]
    optim: Any
    schedule: Schedule
    losses: list[float] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return self.schedule.steps is not None and len(self.losses) >= self.schedule.steps


class Adam:
    """Torch's fused step, without its optimiser class, which takes seconds to import a compiler."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights
        self.moments = [
            [torch.zeros_like(x), torch.zeros_like(x), x.new_zeros((), dtype=torch.float32)]
            for x in weights
        ]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        pairs = zip(self.weights, self.moments, strict=True)
        if rows := [(x, x.grad, *moments) for x, moments in pairs if x.grad is not None]:
            weights, grads, means, squares, steps = map(list, zip(*rows, strict=True))
            first, second = SETTINGS.betas
            adam(
                weights, grads, means, squares, [], steps, fused=True, amsgrad=False, beta1=first,
                beta2=second, lr=rate, weight_decay=0.0, eps=1e-8, maximize=False,
            )  # fmt: skip

    def get_state(self) -> list[list[Tensor]]:
        return self.moments

    def set_state(self, moments: list[list[Tensor]]) -> None:
        self.moments = moments


class Observed(NamedTuple):
    loss: float
    rate: float


def start(task: Task, schedule: Schedule) -> State:
    """Meet the model, and find every weight that its loss reaches."""
    batches, args = task.batches, task.batches.draw()
    whole = batches.everyone.count if batches.size or batches.ranks > 1 else None
    plate = getattr(task.loss, "plate", None)
    loss = LossState(task.model, task.guide, plate, whole, Notices(held=True))
    known = {name: x for part in loss.parts for name, x in part.model_params.items()}
    continue_params(lambda: task.model(*args, **task.kwargs), known)
    with poutine.trace(param_only=True) as seen:
        for part in loss.parts:
            part.prepare(*args, **task.kwargs)
        if batches.ranks > 1:
            batches.shard(torch.distributed.get_rank())
            args = batches.draw()
        first = _evaluate(task, loss, args).value
    populations = [part.population for part in loss.parts]
    reached = weights_in(seen.trace.nodes) + [x for each in populations for x in each.parameters()]
    weights = [weight for weight in dict.fromkeys(reached) if weight.requires_grad]
    if strays := len(parameters_behind(first) - set(weights)):
        loss.notices.say(
            "strays",
            f"The model uses {strays} module weight(s) that Pyro does not know of, and they were "
            "not trained. Call pyro.module(name, module) in the model, or freeze them with "
            "module.requires_grad_(False).",
        )
    optim: Any = task.optim
    if not isinstance(optim, PyroOptim):
        optim = Adam(weights)
        for gate, population in zip(loss.gates, populations, strict=True):
            gate.whitens = isinstance(task.loss, SimulationLoss) and task.loss.whitens(population)
    if batches.ranks > 1:
        for tensor in weights + [x for each in populations for x in each.buffers()]:
            torch.distributed.broadcast(tensor.data, 0)
        torch.manual_seed(int(torch.randint(2**62, ())) + torch.distributed.get_rank())
    return State(loss, populations, weights, optim, schedule)


def step(task: Task, state: State) -> tuple[State, Observed]:
    """Pyro's SVI step, with one fused Adam for all weights."""
    rate, batches = state.schedule.rate(len(state.losses)), task.batches
    for weight in state.weights:
        weight.grad = None
    # Drift is judged from the losses, which only random minibatches keep comparable.
    args = batches.draw_nearby() if rate < 1 else batches.draw()
    with device_memory("computing the loss and its gradient"):
        distance = _evaluate(task, state.loss, args)
        if distance.value.requires_grad:
            distance.value.backward()
    release(state.loss)
    value = distance.value.item() if batches.ranks == 1 else _average(state, distance.value)
    if isinstance(task.optim, PyroOptim):
        state.optim(state.weights)
    else:
        clip(state.weights)
        state.optim.step(rate * task.optim)
    for population in state.populations:
        population.advance(rate)
        for buffer in population.buffers() if batches.ranks > 1 else ():
            torch.distributed.broadcast(buffer.data, 0)  # particles also move at random
    state.losses.append(value)
    state.chances.append(distance.chance)
    state.schedule.watch(state.losses, state.populations)
    return state, Observed(value, rate)


def _evaluate(task: Task, state: LossState, args: tuple[Any, ...]) -> Distance:
    if isinstance(task.loss, SimulationLoss):
        return task.loss.evaluate(state, args, task.kwargs)
    value = task.loss.differentiable_loss(task.model, task.guide, *args, **task.kwargs)
    return Distance(torch.as_tensor(value))


def _average(state: State, value: Tensor) -> float:
    """Give every rank the mean gradient, and return the mean loss."""
    buffers = (x for population in state.populations for x in population.buffers())
    leaves = state.weights + [x for x in buffers if x.requires_grad]
    grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
    flat = torch.cat([*(grad.flatten() for grad in grads), value.detach().reshape(1)])
    torch.distributed.all_reduce(flat)
    *parts, total = (flat / torch.distributed.get_world_size()).split([*map(torch.numel, grads), 1])
    for leaf, part in zip(leaves, parts, strict=True):
        leaf.grad = part.view_as(leaf).to(leaf.dtype)
    return float(total)
