"""What a user should know about how a fit ended."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine

from .._process import ONE_AT_A_TIME, seeded
from ..model.params import holding_params, scoped_params
from ..model.run import Recorder
from ..population.learned import Learned
from ..population.moves import shared_scalars
from ..settings import SETTINGS
from .estimates import Estimate
from .losses.local import LocalW2Loss
from .losses.objective import LossState
from .losses.signs import name_misfit
from .moments.errors import estimates_of
from .moments.flat import flat_directions
from .moments.linearising import Linearised, Unreachable, linearise
from .moments.settings import SIMULATED
from .notices import Notices
from .training import State, Task

_VAGUE, _FEWEST_STEPS, _MOST_NEWTON = 0.5, 10, 3


def finish_transport(
    task: Task, state: State, train: Callable[[], None], learn: Callable[[], Learned]
) -> dict[str, Any]:
    """The fields of a transport fit's `Fit`. One of a fixed length leaves its errors for later."""
    loss = state.loss

    def ended() -> _Errors:
        for x in (loss, *loss.arms):
            if x.blind and x.blind.refusal and x.bound:  # the last step is still untried
                x.blind.step_back(shared_scalars(state.populations, x.bound.plain.nodes))
        return _Errors(task, loss, learn())

    errors = ended()
    default = type(task.loss) is LocalW2Loss or bool(loss.arms)
    if state.schedule.settled is None or not default:
        return {"learned": errors.learned, "converged": judge_transport(state), "errors": errors}
    try:
        linearised, estimated = errors.find()
        held = [flat_directions(linearised.information).sites]
        if task.batches.ranks > 1:
            torch.distributed.broadcast_object_list(held)
        if held[0] and not loss.held:
            loss.held, state.schedule.hold = held[0], len(state.losses) + SETTINGS.drift_window
            train()
            errors = ended()
            linearised, estimated = errors.find()
        # Without a gradient transport creeps along a ridge, where Gauss and Newton step.
        unshaped = all(x.shape is None for x in state.populations)
        for _ in range(_MOST_NEWTON if loss.blind and task.batches.ranks == 1 and unshaped else 0):
            step, gain = linearised.newton()
            if loss.held or gain < SIMULATED.worth_a_step:
                break
            buffers = [x for each in state.populations for x in each.buffers()]
            before = [(x, x.detach().clone()) for x in (*state.weights, *buffers)]
            nodes = loss.bound.plain.nodes if loss.bound else {}
            linearised.moves.take(step, state.populations, shared_scalars(state.populations, nodes))
            tried = None
            with suppress(Exception):  # the model may raise out there
                tried = (after := _Errors(task, loss, learn())).find()
            if tried is None or tried[0].newton()[1] > gain:
                for tensor, value in before:
                    tensor.data.copy_(value)
                break
            errors, (linearised, estimated) = after, tried
    except Unreachable:
        return {"learned": errors.learned, "converged": judge_transport(state), "errors": errors}
    if (flat := flat_directions(linearised.information)).notices:
        loss.notices.say("flat", " ".join(flat.notices))
    _name_limits_of_summaries(loss, estimated)
    return {"learned": errors.learned, "converged": judge_transport(state), "estimated": estimated}


@dataclass(frozen=True)
class _Errors:
    """Simulates around a fit when it is called. It holds the data, so a pickle leaves it out."""

    task: Task
    loss: LossState
    learned: Learned

    def __call__(self) -> list[Estimate]:
        if 1 < self.loss.steps <= _FEWEST_STEPS:
            raise Unreachable("the population has hardly left its start")
        return self.find()[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def find(self) -> tuple[Linearised, list[Estimate]]:
        task, learned = self.task, self.learned
        with ONE_AT_A_TIME, seeded(0), scoped_params(), poutine.block(), torch.no_grad():
            if learned.params:
                values = learned.source(task.batches.everyone.table)
                Recorder(learned.plate, *values).record(
                    task.model, task.batches.draw(), task.kwargs
                )
            with holding_params(learned.params):
                arms = self.loss.as_arms(learned.populations, task.batches.everyone.args)
                linearised = linearise(arms, learned.populations)
                return linearised, estimates_of(learned, linearised, arms[0])


def _name_limits_of_summaries(loss: LossState, estimated: list[Estimate]) -> None:
    if not loss.arms:
        return
    if all(arm.summaries and len(arm.summaries.quantiles) < 4 for arm in loss.arms):
        loss.notices.say(
            "shape",
            "Means, SDs or three percentiles cannot show the population's shape, such as a second "
            "mode, so that is still the prior's. Add more percentiles, or individual data.",
        )
    pairs = [x for x in estimated if x.statistic == "correlation"]
    vague = [f"the correlation of {x.site}" for x in pairs if x.se > _VAGUE * (1 - x.estimate**2)]
    spreads = {x.site: x.se / x.estimate for x in estimated if x.statistic.startswith("sd")}
    if vague := vague + [f"the spread of {site}" for site, x in spreads.items() if x > _VAGUE]:
        loss.notices.say(
            "summaries",
            f"These summaries hardly determine {'; '.join(vague)}. They do not say how one "
            "subject's values go together, as individual data would.",
        )


def judge_transport(state: State) -> bool | None:
    """Whether a transport fit can be used, or None if its drift was not watched."""
    loss = state.loss
    if state.schedule.settled is False:
        loss.notices.say(
            "drifting",
            "The fit has not settled: the population was still drifting after "
            f"{len(state.losses)} steps. Centre the priors nearer the data, or pass this guide to "
            "fit again to continue.",
        )
    if loss.failed > 0.01 * loss.drawn:
        message = f"{loss.failed:,} of the {loss.drawn:,} simulated subjects failed or diverged."
        loss.notices.say("failures", message)
    for blind in (x.blind for x in (loss, *loss.arms) if x.blind):
        blind.name_failures(loss.notices)
    if not state.losses:
        return None
    loss.name_adapted_doses(loss.notices)
    misfit = name_misfit(state.losses[-50:], state.chances[-50:], loss.notices)
    return state.schedule.settled and not misfit


def judge_afresh(task: Task, state: State) -> None:
    """Whether the population that the guide now draws reproduces the data. No likelihood says."""
    old = state.loss
    fresh = LossState(task.model, task.guide, old.plate, old.whole, Notices(held=True))
    fresh.bound, fresh.places = old.bound, old.places
    with seeded(0), torch.no_grad():
        args = task.batches.draw_from_all()
        distances = [task.loss.evaluate(fresh, args, task.kwargs) for _ in range(8)]
    fresh.name_adapted_doses(old.notices)
    name_misfit([float(x.value) for x in distances], [x.chance for x in distances], old.notices)
