"""The training loop's state: one step at a time, on one process or several, and resumable."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from pyro import poutine
from pyro.optim import PyroOptim
from torch import Tensor

from .._files import atomically
from ..data import Trajectories
from .balancing import Balance
from .batches import Batches
from .loss import LocalW2Loss
from .networks import Network
from .noise import noise_corrections
from .objective import SimulationLoss
from .params import continue_params, parameters_behind, weights_in
from .schedule import Schedule
from .simulation import Model, population_guides
from .subjects import Subjects


class Training:
    """Pyro's SVI step, with one fused Adam for all weights and a `Schedule`."""

    def __init__(
        self,
        model: Model,
        guide: Any,
        loss: Any,
        batches: Batches,
        kwargs: dict[str, Any],
        schedule: Schedule,
        optim: PyroOptim | float,
    ) -> None:
        self.model, self.guide, self.loss = model, guide, loss
        self.batches, self.kwargs, self.schedule = batches, kwargs, schedule
        self.losses: list[float] = []
        self.chances: list[float] = []
        self.pinned: dict[str, Tensor] = {}
        whole, args = batches.everyone.count, batches.draw()
        known = {name: x for part in population_guides(guide) for name, x in part._params.items()}
        continue_params(lambda: model(*args, **kwargs), known)
        with poutine.trace(param_only=True) as seen:
            if isinstance(loss, SimulationLoss):
                loss._bind(model, guide, whole if batches.size or batches.ranks > 1 else None)
            for part in population_guides(guide):
                part._prepare(*args, **kwargs)
            if batches.ranks > 1:
                batches.shard(torch.distributed.get_rank())
                args = batches.draw()
            first = loss.differentiable_loss(model, guide, *args, **kwargs)
        self.populations = [part._learned for part in population_guides(guide)]
        found = weights_in(seen.trace)
        found += [weight for population in self.populations for weight in population.parameters()]
        self.weights = [weight for weight in dict.fromkeys(found) if weight.requires_grad]
        self.strays = len(parameters_behind(first) - set(self.weights))
        self.optim: Any = optim
        self.balances: dict[Network, Balance] = {}
        if not isinstance(optim, PyroOptim):
            self.peak = optim
            weights = self.weights or [torch.zeros(1)]
            self.optim = torch.optim.Adam(weights, optim, betas=(0.9, 0.99), fused=True)
            if type(loss) is LocalW2Loss:
                generators = (population.generator for population in self.populations)
                networks = [x for x in generators if isinstance(x, Network) and x.width > 1]
                self.balances = {network: Balance() for network in networks}
        if batches.ranks > 1:
            for weight in self.weights:
                torch.distributed.broadcast(weight.data, 0)
            torch.manual_seed(int(torch.randint(2**62, ())) + torch.distributed.get_rank())

    @property
    def finished(self) -> bool:
        return self.schedule.steps is not None and len(self.losses) >= self.schedule.steps

    def step(self) -> None:
        rate = self.schedule.rate(len(self.losses))
        for population in self.populations:
            population.rate = rate
        for weight in self.weights:
            weight.grad = None
        with ExitStack() as hooks:
            for network, balance in self.balances.items():
                hooks.enter_context(network.register_forward_hook(balance))
            # Drift is judged from the losses, which only random minibatches keep comparable.
            args = self.batches.draw_nearby() if rate < 1 else self.batches.draw()
            value = self.loss.loss_and_grads(self.model, self.guide, *args, **self.kwargs)
        if self.batches.ranks > 1:
            value = self._average(value)
        if isinstance(self.optim, PyroOptim):
            self.optim(self.weights)
        else:
            for grad in (weight.grad for weight in self.weights if weight.grad is not None):
                if (norm := float(torch.linalg.vector_norm(grad))) > 1:
                    grad /= norm
            self.optim.param_groups[0]["lr"] = rate * self.peak
            self.optim.step()
        self.losses.append(value)
        if len(self.losses) == self.schedule.midway and type(self.loss) is LocalW2Loss:
            self._pin_noise()
        for population in self.populations if self.pinned else ():
            population.set_shared(self.pinned)
        self.chances.append(getattr(self.loss, "_chance", torch.inf))
        self.schedule.watch(self.losses, self.populations)

    def save(self, path: Path) -> None:
        """Write all that a resumed fit needs to take exactly the same steps."""
        matching = getattr(self.loss, "_matching", None)
        own = isinstance(self.optim, PyroOptim)
        state = {
            "identity": self._identity(),
            "weights": [weight.detach() for weight in self.weights],
            "populations": [population.state_dict() for population in self.populations],
            "optim": self.optim.get_state() if own else self.optim.state_dict(),
            "matching": None if matching is None else matching.state_dict(),
            "balances": [vars(balance) for balance in self.balances.values()],
            "loop": (self.losses, self.chances, self.pinned, vars(self.schedule)),
            "random": torch.get_rng_state(),
            "device_random": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        }
        states: list[Any] = [state] * self.batches.ranks
        if len(states) > 1:
            torch.distributed.all_gather_object(states, state)
        if len(states) == 1 or torch.distributed.get_rank() == 0:
            atomically(path, lambda file: torch.save(states, file))

    def resume(self, path: Path) -> None:
        ranks = self.batches.ranks
        try:
            states = torch.load(path, weights_only=True)
            state = states[torch.distributed.get_rank() if ranks > 1 else 0]
            matches = len(states) == ranks and state["identity"] == self._identity()
        except Exception as error:  # torch.load has no one error for a foreign file
            raise ValueError(f"{path} is not a checkpoint. Delete it, or name another.") from error
        if not matches:
            raise ValueError(
                f"{path} is the checkpoint of another model, guide, data set or number of ranks. "
                "Delete it to start afresh, or name another file."
            )
        for weight, saved in zip(self.weights, state["weights"], strict=True):
            weight.data.copy_(saved)
        for population, saved in zip(self.populations, state["populations"], strict=True):
            population.load_state_dict(saved)
        own = isinstance(self.optim, PyroOptim)
        (self.optim.set_state if own else self.optim.load_state_dict)(state["optim"])
        if state["matching"] is not None:
            self.loss._matching.load_state_dict(state["matching"])
        for balance, saved in zip(self.balances.values(), state["balances"], strict=False):
            vars(balance).update(saved)
        self.losses, self.chances, self.pinned, schedule = state["loop"]
        self.schedule = Schedule(**schedule)
        torch.set_rng_state(state["random"])
        if state["device_random"] is not None:
            torch.cuda.set_rng_state(state["device_random"])

    def _pin_noise(self) -> None:
        """Hold a noise site where a likelihood would put it, if transport puts it far lower."""
        loss, batches = self.loss, self.batches
        study = loss._study
        trusted = None if len(study) < study.total else loss._matching.wild.trusted(study.mask)
        found = [
            noise_corrections(loss._simulator, Subjects.among(batches.draw()), self.kwargs, trusted)
        ]
        if batches.ranks > 1:
            torch.distributed.broadcast_object_list(found)
        shared = {k: x for each in self.populations for k, x in each.shared_values().items()}
        self.pinned = {name: shared[name].detach() * factor for name, factor in found[0].items()}

    def _identity(self) -> str:
        tensors = (
            x.values if isinstance(x, Trajectories) else x for x in self.batches.everyone.args
        )
        sums = [f"{x.double().nansum():.9g}" for x in tensors if isinstance(x, Tensor)]
        sites = [list(population.sites) for population in self.populations]
        return repr((sites, [tuple(weight.shape) for weight in self.weights], sums))

    def _average(self, value: float) -> float:
        grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in self.weights]
        flat = torch.cat([*(grad.flatten() for grad in grads), grads[0].new_tensor([value])])
        torch.distributed.all_reduce(flat)
        *parts, total = (flat / self.batches.ranks).split([*(g.numel() for g in grads), 1])
        for weight, part in zip(self.weights, parts, strict=True):
            weight.grad = part.view_as(weight).to(weight.dtype)
        return float(total)
