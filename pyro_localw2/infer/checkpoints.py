"""Write the transport stage's state to a file, and resume from it exactly."""

import hashlib
import io
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from pyro import poutine

from .._files import atomically
from .._process import seeded
from ..settings import SETTINGS
from .losses.blind import Blind
from .losses.matching import Matching
from .schedule import Schedule
from .training import State, Task

_DIGEST = hashlib.sha256().digest_size


class Checkpoint:
    """Made before the first step. It then belongs to this model, data and call, and no other."""

    def __init__(self, path: Path, task: Task, state: State) -> None:
        self.path, self.ranks = path, task.batches.ranks
        self.identity = _identity(task, state)

    def save(self, state: State) -> None:
        measure = state.loss.measure
        saved = {
            "identity": self.identity,
            "weights": [weight.detach() for weight in state.weights],
            "populations": [population.state_dict() for population in state.populations],
            "optim": state.optim.get_state(),
            "measure": measure.state_dict() if isinstance(measure, Matching) else None,
            "gates": [asdict(gate) for gate in state.loss.gates],
            "loop": (state.losses, state.chances, asdict(state.schedule)),
            "loss": (state.loss.failed, state.loss.drawn, state.loss.notices.by_kind),
            "blind": (
                state.loss.steps,
                state.loss.held,
                state.loss.blind and asdict(state.loss.blind),
            ),
            "random": torch.get_rng_state(),
            "device_random": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        }
        everyone: list[Any] = [saved] * self.ranks
        if self.ranks > 1:
            torch.distributed.all_gather_object(everyone, saved)
        if self.ranks == 1 or torch.distributed.get_rank() == 0:
            torch.save(everyone, buffer := io.BytesIO())
            content = buffer.getvalue()
            atomically(
                self.path, lambda file: file.write(hashlib.sha256(content).digest() + content)
            )

    def resume(self, state: State) -> None:
        content = self.path.read_bytes()
        if hashlib.sha256(content[_DIGEST:]).digest() != content[:_DIGEST]:
            raise ValueError(
                f"{self.path} is not a checkpoint of this release, or is damaged. Delete it, or "
                "name another."
            )
        everyone = torch.load(io.BytesIO(content[_DIGEST:]), weights_only=True)
        saved = everyone[torch.distributed.get_rank() % len(everyone) if self.ranks > 1 else 0]
        (words, numbers), (own_words, own_numbers) = saved["identity"], self.identity
        if words != own_words or not torch.allclose(numbers, own_numbers, rtol=1e-4):
            raise ValueError(
                f"{self.path} is the checkpoint of another model, guide, data set, number of ranks "
                "or other settings. Delete it to start afresh, or name another file."
            )
        for weight, value in zip(state.weights, saved["weights"], strict=True):
            weight.data.copy_(value)
        for population, values in zip(state.populations, saved["populations"], strict=True):
            population.load_state_dict(values)
        state.optim.set_state(saved["optim"])
        if isinstance(state.loss.measure, Matching):
            state.loss.measure.load_state_dict(saved["measure"])
        for gate, values in zip(state.loss.gates, saved["gates"], strict=True):
            vars(gate).update(values)
        state.losses, state.chances, schedule = saved["loop"]
        state.schedule = Schedule(**schedule)
        state.loss.failed, state.loss.drawn, state.loss.notices.by_kind = saved["loss"]
        state.loss.steps, state.loss.held, blind = saved["blind"]
        state.loss.blind = blind and Blind(**blind)
        torch.set_rng_state(saved["random"])
        if saved["device_random"] is not None:
            torch.cuda.set_rng_state(saved["device_random"])


def _identity(task: Task, state: State) -> tuple[str, torch.Tensor]:
    """The call in words, and what the model simulates from its priors at a fixed seed.

    A model's code cannot be compared, but another equation or prior gives other numbers.
    """
    loss, schedule = task.loss, state.schedule
    options = {k: x for k, x in vars(loss).items() if isinstance(x, int | float | str | None)}
    words = [type(loss).__name__, options, schedule.anneal, schedule.hold, task.seed, SETTINGS]
    words += [task.batches.size, task.batches.ranks, task.batches.everyone.digest()]
    words += [task.optim if isinstance(task.optim, int | float) else "its own optimiser"]
    words += [(list(each.sites), each.options) for each in state.populations]
    words += [tuple(weight.shape) for weight in state.weights]
    with seeded(0), torch.no_grad(), poutine.block():
        bound = state.loss.bind(task.batches.draw(), task.kwargs)[0]
        # A module's first weights are random, and its output with them.
        modules = any("$" in name or "." in name for name in bound.plain.nodes)
        values = bound.simulate({}, None, 1).values.cpu().double()
    return repr(words), values.abs().log1p().mean((0, 1, 2)) * (not modules)
