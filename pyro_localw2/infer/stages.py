"""The course of a fit: transport, then the likelihood where there is one, then the verdict."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import pyro
import torch

from .._kernels import showing_compiles, threads_to_kernels
from .._process import ONE_AT_A_TIME, default_device, progress_bar, seeded
from ..likelihood.applicability import OutOfReach
from ..likelihood.joint import Joint
from ..model.bound import BoundModel, bind
from ..model.params import belongs_to_module, own_param_store
from ..population.learned import Learned, source_of
from ..population.moves import shared_scalars
from ..population.population import Population
from ..settings import SETTINGS
from . import training
from .checkpoints import Checkpoint
from .derived import learn
from .guide import population_guides
from .known import Known
from .levels.models import levels_of
from .losses.blind import detached
from .losses.objective import SimulationLoss
from .losses.signs import name_piles
from .refining.hyperparameters import Hyperparameters
from .refining.knowledge import Knowledge
from .refining.reporting import estimate, record
from .refining.rows import Rows, populations_at
from .refining.stage import Refinement, joint_of, quietly
from .result import Fit
from .schedule import Schedule
from .training import State, Task
from .verdicts import finish_transport, judge_afresh

_CHECKPOINT_EVERY = 50


@dataclass(frozen=True)
class Plan:
    steps: int | None = None
    refine: bool | None = None
    checkpoint: Path | None = None
    progress: bool = False
    warm: bool = False
    """A refit, which keeps the basin and the shape that it starts with, and needs no errors."""
    placed: bool = False
    """The guide's shape is in the right basin already, so there is nothing for transport to do."""
    known: Known = field(default_factory=Known)


def run_stages(task: Task, plan: Plan, seed: int | None) -> Fit:
    shown = showing_compiles(plan.progress)
    with ONE_AT_A_TIME, seeded(seed), own_param_store(), torch.enable_grad(), shown:
        afresh = not (plan.warm or plan.placed or plan.refine is False)
        for part in population_guides(task.guide) if afresh else ():
            if part.ready:  # transport trains the generator, and the shape is chosen anew
                part.population.set_shape(None)
        for part in population_guides(task.guide) if plan.known.priors else ():
            part.follow_hyperparameters(*task.batches.draw(), **task.kwargs)
        state = training.start(task, Schedule.of(plan.steps, task.batches.per_pass))
        with progress_bar(shown=plan.progress) as bar, threads_to_kernels(state.loss.in_kernels):
            return _Course(task, plan, state, bar).run()


def _is_near(state: State) -> bool:
    """Whether the population is close enough to the data for the likelihood to take over."""
    fewest = SETTINGS.rough_steps[0]
    if len(state.losses) < fewest:
        return False
    loss, chance = (fmean(x[-fewest // 2 :]) for x in (state.losses, state.chances))
    return loss < SETTINGS.near_enough * chance < torch.inf


def _for_likelihood(
    bound: BoundModel, populations: list[Population], blind: list[str]
) -> BoundModel:
    """The likelihood takes differences in one or two shared values, and uses autograd for more."""
    shared = [x.site for x in shared_scalars(populations, bound.plain.nodes)]
    if len(shared) > 2 and (lacking := sorted({*shared} & {*blind})):
        raise OutOfReach(f"no gradient passes through the model to {lacking}")
    return detached(bound, blind)


@dataclass(eq=False)
class _Course:
    task: Task
    plan: Plan
    state: State
    bar: Any
    checkpoint: Checkpoint | None = None

    def run(self) -> Fit:
        joint, reason = None, "refine=False, or a loss= of your own, asks for transport alone"
        try:
            joint = None if self.plan.refine is False else self._joint()
        except OutOfReach as error:
            reason = self._accept(error)
        if self.plan.checkpoint is not None:
            self.checkpoint = Checkpoint(self.plan.checkpoint, self.task, self.state)
            if self.plan.checkpoint.exists():
                self.checkpoint.resume(self.state)
        try:
            if joint is not None:
                try:
                    with threads_to_kernels(bool(joint.kernels)):
                        return self._refined(joint)
                except OutOfReach as error:
                    reason = self._accept(error)
            self._train()
            ending = finish_transport(self.task, self.state, self._train, self._learn)
        except KeyboardInterrupt:
            if self.task.batches.ranks > 1 or self.plan.warm:
                raise
            steps = len(self.state.losses)
            message = f"The fit was interrupted after {steps} steps, and is not final."
            self.state.loss.notices.say("interrupted", message)
            return self._fit(self._learn(), False, unrefined="the fit was interrupted")
        if upper := levels_of(self.task.model).upper:
            message = f"With no likelihood stage, the groups' sites {[*upper]} are fixed effects."
            self.state.loss.notices.say("levels", f"{message} Their spread is not estimated.")
        return self._fit(**ending, unrefined=reason)

    def _accept(self, error: OutOfReach) -> str:
        if self.plan.known.needs_likelihood:
            raise ValueError(
                f"fixed= and priors= act in the likelihood stage, which does not apply: {error}. "
                "For transport, hold a shared site with pyro.condition and a subject's with "
                "keep_prior=, and pull towards the priors with LocalW2Loss(prior_weight=...)."
            ) from None
        if self.plan.refine:
            said = self.state.loss.notices.by_kind.get("impossible", "")
            raise ValueError(
                f"refine=True, but the likelihood stage does not apply: {error}. Leave refine out "
                f"to get the transport fit. {said}".strip()
            ) from None
        return str(error)

    def _train(self, rough: bool = False) -> None:
        state, bar = self.state, self.bar
        most = SETTINGS.rough_steps[1] if rough else torch.inf
        bar.set_description("Transport")
        while not state.finished and len(state.losses) < most and not (rough and _is_near(state)):
            training.step(self.task, state)
            done = len(state.losses)
            if self.checkpoint is not None and done % _CHECKPOINT_EVERY == 0:
                self.checkpoint.save(state)
            if self.plan.progress:
                bar.total = min(state.schedule.steps or done + state.schedule.anneal, most)
                bar.set_postfix_str(f"loss {fmean(state.losses[-20:]):.3g}", refresh=False)
                bar.update(done - bar.n)

    def _joint(self) -> Joint:
        task, state, everyone = self.task, self.state, self.task.batches.everyone
        if not state.loss.direct or not isinstance(task.loss, SimulationLoss):
            raise OutOfReach("the guide or the loss is one of Pyro's own")
        if everyone.count > SETTINGS.most_subjects and not self.plan.refine:
            raise OutOfReach(f"above {SETTINGS.most_subjects:,} subjects it needs refine=True")
        assert state.loss.bound is not None
        with seeded(0), torch.no_grad():
            bound = state.loss.bound
            if task.batches.size or task.batches.ranks > 1:
                values = source_of(state.populations, everyone.table)
                bound = bind(task.model, everyone, task.kwargs, bound.plate, *values)
            if state.loss.blind is not None:
                bound = _for_likelihood(bound, state.populations, state.loss.blind.sites)
            insist = bool(self.plan.refine or self.plan.warm)
            return joint_of(bound, state.populations, task.batches.ranks, insist)

    def _refined(self, joint: Joint) -> Fit:
        state, warm, notices = self.state, self.plan.warm, self.state.loss.notices
        assert state.loss.study is not None
        if self.plan.known.needs_likelihood or self.plan.known.weight:
            learned = self._learn()
            with quietly():
                joint = replace(joint, knowledge=Knowledge.of(self.plan.known, learned, joint))
        comparable = bool(state.loss.study.mask.any())  # events alone are not
        shaped = (warm or self.plan.placed) and all(x.shape for x in state.populations)
        if comparable and not shaped:
            self._train(rough=self.plan.steps is None)
        self.bar.set_description("Likelihood")
        joint = joint.planned()
        work = joint.cost * len(joint) * bool(joint.runner.filter)
        if work > SETTINGS.most_work and not (self.plan.refine or warm):
            raise OutOfReach("filtering these paths would take minutes, so it needs refine=True")
        # The likelihood looks for itself, or counts what transport cannot.
        notices.withdraw("wild", "odd", "events", "factor", "scale", "idle", "confounded")
        with quietly():
            refinement = Refinement(joint, notices, generators=comparable)
            refinement.climb(warm=warm, placed=self.plan.placed, trained=state.finished)
        if not (state.finished or warm) and refinement.wants_transport:
            said = dict(notices.by_kind)
            self._train()
            self.bar.set_description("Likelihood")
            notices.by_kind = said
            with quietly():
                refinement.add_generators()
        # What went wrong on transport's way here says nothing of the answer.
        notices.withdraw("gradient", "failed")
        with quietly():
            chosen = refinement.finish(exactly=not warm)
            at, seen = chosen.fitted.estimate, refinement.spelling.seen
            if at.family.form:  # dropout that the measurements explain is ignorable
                notices.withdraw("dropout")
            populations = populations_at(at)
            hyper = Hyperparameters.of(joint, populations, at.shared, seen)
            joint.shared.write(hyper.given(populations, at.shared))
            with default_device(joint.runner.device):
                learned = self._learn(populations_at(at), at.joint.broad.share)
            estimated = [] if warm else estimate(refinement, chosen, Rows.of(learned, joint, hyper))
            likelihood = record(refinement.ladder.rungs, chosen)
            at.install(state.populations)
        if not chosen.fitted.converged:
            notices.say(
                "unconverged",
                "The likelihood's maximum was not reached, so neither the estimates nor their "
                "errors are final. Look for parameters that trade with each other, with "
                "identifiability, and for a likelihood that jumps.",
            )
        if comparable and not warm:
            judge_afresh(self.task, self.state)
        usable = chosen.fitted.converged and "singular" not in notices.by_kind
        results = {"likelihood": likelihood, "estimated": estimated}
        return self._fit(learned, usable, **results, steps=refinement.history.rows)

    def _learn(self, populations: list[Population] | None = None, broad: float = 0.0) -> Learned:
        task, loss = self.task, self.state.loss
        with seeded(0):
            bound, shared, own = loss.bind(task.batches.draw_from_all(), task.kwargs)
            if populations is not None:
                shared, own = source_of(populations, bound.subjects.table)
            return learn(
                task.model, populations or self.state.populations, bound, shared, own, broad
            )

    def _fit(self, learned: Learned, converged: bool | None, **more: Any) -> Fit:
        task, loss = self.task, self.state.loss
        if not self.plan.warm:
            name_piles(learned.populations, loss.notices)
        for part in loss.parts:
            # A module keeps its own weights, and the user may go on to change them.
            pairs = learned.params.items()
            part.model_params = {k: x for k, x in pairs if not belongs_to_module(k, pyro.param(k))}
        assert loss.bound is not None
        subjects = loss.whole or loss.bound.plain.nodes[learned.plate]["fn"].size
        return Fit(
            self.state.losses,
            converged,
            loss.notices.release(stacklevel=8),
            subjects,
            learned,
            **more,
            model=task.model,
            guide=task.guide,
            loss=task.loss,
            kwargs=task.kwargs,
            seed=task.seed,
            known=self.plan.known,
            levels=levels_of(task.model),
        )
