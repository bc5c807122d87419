"""`fit`, and `as_fit` for what was trained in another way."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyro
import torch
from pyro.optim import PyroOptim

from .._process import ONE_AT_A_TIME, seeded
from ..data.arrays import forget_derived
from ..model.run import Model
from ..model.study import Study
from ..model.subjects import Subjects
from .autoguides import AutoSNN
from .batches import Batches
from .guide import PopulationGuide, population_guides
from .known import Known, Row, fixed_rows
from .losses.arms import ArmsLoss, arms_among
from .losses.local import LocalW2Loss
from .memory.fitted import trying
from .memory.review import review
from .memory.statistics import anchored
from .memory.study import Memory
from .notices import Notices
from .result import Fit
from .stages import Plan, run_stages
from .training import LEARNING_RATE, Task


def fit(
    model: Model,
    *args: Any,
    guide: Any = None,
    loss: Any = None,
    seed: int | None = None,
    progress: bool = True,
    steps: int | None = None,
    learning_rate: float = LEARNING_RATE,
    optim: PyroOptim | None = None,
    batch_size: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    refine: bool | None = None,
    fixed: Mapping[Row, Any] | None = None,
    priors: bool | Fit = False,
) -> Fit:
    """Learn the population of ``model(*args, **kwargs)``. Ctrl-C returns the fit so far.

    Transport finds the population. Where the model has a likelihood, that is then maximised over
    the population's shape and every shared value, and gives standard errors. The first of ``args``
    may be `Summaries`, or a list of those and of `Trajectories`: the model is run on each.

    Args:
        guide: By default ``AutoSNN(model)``. A trained one continues, and so do the
            params that were fitted with it.
        loss: By default ``LocalW2Loss()``.
        seed: Makes the fit repeatable, and leaves the global random state alone.
        progress: Whether to show a progress bar.
        steps: Anneal transport over exactly this many steps. By default the full rate is held
            until the population stops drifting, and is then annealed; or it stops early, if the
            likelihood finds that a Gaussian will do.
        learning_rate: Adam's full rate, in SDs of the priors.
        optim: A Pyro optimiser to use as it is, with no annealing and no gradient clipping.
        batch_size: The subjects in a step, taken from each of ``args`` that has one row per
            subject. By default all, or 2,048 from `Trajectories` of more than 10,000.
        checkpoint: A file that is written as the fit goes, and from which it resumes exactly.
        distributed: Share the subjects among the ranks of an initialised ``torch.distributed``
            group, each of which makes this same call.
        kwargs: The model's keyword arguments.
        refine: Whether the likelihood finishes the fit. By default it does where it can, unless
            ``loss`` is given. True raises where it cannot.
        fixed: Rows of `Fit.estimates` to hold, as in ``{("v", "median"): 25, "noise": 0.1}``. They
            do not count as parameters.
        priors: With True the shared sites' priors count, and the estimate is the posterior's mode.
            An earlier `Fit` makes its estimates and their covariance the prior of the same rows.
    """
    if (steps is not None and steps < 1) or not learning_rate > 0:
        raise ValueError(f"steps={steps} and learning_rate={learning_rate} must be positive.")
    if refine not in (None, True, False):
        raise ValueError(f"refine={refine!r} must be True, False or None.")
    path = None if checkpoint is None else Path(checkpoint).expanduser()
    if path is not None and not path.parent.is_dir():
        raise FileNotFoundError(f"The checkpoint's folder {path.parent} does not exist. Make it.")
    if torch.is_inference_mode_enabled():
        raise RuntimeError("fit needs gradients, so call it outside torch.inference_mode().")
    ranks, agreed = torch.distributed.get_world_size() if distributed else 1, [seed]
    if ranks > 1:
        agreed = [int(torch.randint(2**62, ())) if seed is None else seed]
        torch.distributed.broadcast_object_list(agreed)
    if args and hasattr(type(model), "for_study"):  # the library's, which starts from the data
        model = model.for_study(args[0])  # type: ignore[attr-defined]
    known = _known(fixed, priors, getattr(loss, "prior_weight", 0.0))
    if known.needs_likelihood and (refine is False or arms_among(args)):
        raise ValueError("fixed= and priors= need the likelihood, so no refine=False or Summaries.")
    refine = False if refine is None and loss is not None and not known.needs_likelihood else refine
    shown = progress and (ranks == 1 or torch.distributed.get_rank() == 0)
    guide = AutoSNN(model) if guide is None else guide
    loss = LocalW2Loss() if loss is None else loss
    if isinstance(guide, PopulationGuide) and not arms_among(args):
        model, args = guide.follow_levels(model, args, dict(kwargs or {}))
    if arms_among(args) and (refine or path or batch_size or ranks > 1):
        raise ValueError("Summaries take no refine=True, checkpoint, batch_size or distributed.")
    forget_derived()
    batches = Batches(args, batch_size, ranks)
    task = Task(model, guide, loss, batches, dict(kwargs or {}), optim or learning_rate, seed)
    return _run(task, Plan(steps, refine, path, shown, known=known), agreed[0])


def _known(fixed: Mapping[Row, Any] | None, priors: bool | Fit, weight: float) -> Known:
    if isinstance(priors, bool):
        return Known(fixed_rows(fixed), priors, weight)
    if not isinstance(priors, Fit):
        raise TypeError(f"priors must be True, False or an earlier Fit, not {priors!r}.")
    if not (priors.estimates()["se"] > 0).any():
        raise ValueError("The earlier fit has no standard errors. Hold its values with fixed=.")
    subjects = priors.subjects + priors.known.subjects
    return Known(fixed_rows(fixed), False, weight, priors.estimated, subjects)


def as_fit(trained: Any, *args: Any, kwargs: Mapping[str, Any] | None = None) -> Fit:
    """A `Fit` of what was trained in another way, as it is. Every analysis does this by itself.

    Args:
        trained: A population guide that plain ``SVI`` has trained, with the model's params in
            Pyro's store; or a result of `fit_bayesian`. ``fit(model, *args, guide=result.guide)``
            then finishes either by the likelihood.
        args, kwargs: The model's arguments.
    """
    with seeded(0):
        guide = trained.as_guide(*args) if hasattr(trained, "as_guide") else trained
    parts = population_guides(guide)
    if not parts or guide.model is None:
        raise TypeError(
            "Expected a Fit, as fit and load return, a trained population guide or a result of "
            f"fit_bayesian, but got {type(trained).__name__}."
        )
    if not all(part.ready for part in parts):
        raise ValueError(
            f"This {type(guide).__name__} has not been trained. Pass it to fit or SVI."
        )
    if guide is trained:
        parts[0].model_params = {k: x.detach().clone() for k, x in pyro.get_param_store().items()}
    memory, subjects = parts[0].memory, Subjects.among(args)
    if memory is not None and subjects.table is not None:
        populations = [part.population for part in parts]
        args = subjects.with_table(
            memory.conformed(subjects.table, populations, simulated=False)
        ).args
    task = Task(guide.model, guide, LocalW2Loss(), Batches(args, None, 1), dict(kwargs or {}), 1.0)
    with pyro.get_param_store().scope():
        return _run(task, Plan(steps=0, refine=False), 0, memory)


def _run(task: Task, plan: Plan, seed: int | None, memory: Memory | None = None) -> Fit:
    """Where the data are arms, the model first meets the subjects of one."""
    args = task.batches.everyone.args
    if not (arms := arms_among(args)):
        return _staged(task, plan, seed, memory)
    if not isinstance(task.loss, LocalW2Loss):
        raise TypeError(f"Summaries need LocalW2Loss, not {type(task.loss).__name__}.")
    loss = ArmsLoss(arms, task.loss)
    batches = Batches((loss.data[0], *args[1:]), len(loss.data[0]), 1)
    first = Memory.of(task.model, batches.everyone, batches.everyone.args, task.kwargs)
    # One arm's ranges of the covariates are not those of all.
    memory = Memory(statistics=first.statistics, keywords=first.keywords)
    fitted = _staged(
        replace(task, loss=loss, batches=batches), replace(plan, refine=False), seed, memory
    )
    reason = "published summaries have no likelihood"
    return replace(fitted, loss=task.loss, subjects=sum(map(len, arms)), unrefined=reason)


def _staged(task: Task, plan: Plan, seed: int | None, memory: Memory | None) -> Fit:
    def make(model: Model, memory: Memory) -> Fit:
        for part in population_guides(task.guide):
            part.memory = memory
        return run_stages(replace(task, model=model), plan, seed)

    with ONE_AT_A_TIME, seeded(0):
        some = task.batches.draw_from_all()
    return remembering(make, task.model, task.batches.everyone, some, task.kwargs, memory)


def remembering(
    make: Callable[[Model, Memory], Fit],
    model: Model,
    everyone: Subjects,
    some: tuple[Any, ...],
    kwargs: dict[str, Any],
    memory: Memory | None = None,
) -> Fit:
    """Fit with the model's statistics held at the study's, and keep what later data will need."""
    with ONE_AT_A_TIME, seeded(0):
        memory = memory or Memory.of(model, everyone, some, kwargs)
    fitted, notices = make(anchored(model, memory.statistics), memory), Notices(held=True)
    fitted.memory = review(memory, fitted.learned, fitted.model, everyone, kwargs, notices)
    if fitted.likelihood is not None:
        with trying(fitted.learned, fitted.model, everyone.args, kwargs) as trial:
            fitted.memory = replace(
                fitted.memory, measurements=Study(trial.bound.plain.sites).digest()
            )
    fitted.model = anchored(fitted.model, fitted.memory.statistics)
    fitted.notices += notices.release(stacklevel=5)
    fitted.converged = False if fitted.memory.entangled else fitted.converged
    return fitted
