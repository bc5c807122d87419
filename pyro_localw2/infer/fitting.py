"""Pyro's training loop with a schedule, a stopping rule and a progress bar."""

import os
import warnings
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from statistics import fmean
from typing import Any

import pyro
import torch
from pyro.optim import PyroOptim

from .autoguides import AutoSNN
from .batches import Batches
from .derived import tabulate
from .loss import LocalW2Loss
from .objective import SimulationLoss
from .params import belongs_to_module, own_param_store
from .process import ONE_AT_A_TIME, seeded
from .result import Fit
from .schedule import Schedule
from .simulation import Model, Simulator
from .training import Training

_CHECKPOINT_EVERY = 50
_POOR_FIT = 5.0
_LARGEST_SHARED = 64


def fit(
    model: Model,
    *args: Any,
    guide: Any = None,
    loss: Any = None,
    seed: int | None = None,
    progress: bool = True,
    steps: int | None = None,
    learning_rate: float = 0.02,
    optim: PyroOptim | None = None,
    batch_size: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
    kwargs: Mapping[str, Any] | None = None,
) -> Fit:
    """Learn the population of ``model(*args, **kwargs)``. Ctrl-C returns the fit so far.

    Args:
        guide: By default ``AutoSNN(model)``. A trained one continues, and so do the
            params that were fitted with it.
        loss: By default ``LocalW2Loss()``.
        seed: Makes the fit repeatable, and leaves the global random state alone.
        progress: Whether to show a progress bar.
        steps: Anneal over exactly this many steps. By default the full rate is held until the
            population stops drifting, and is then annealed.
        learning_rate: Adam's full rate, in SDs of the priors.
        optim: A Pyro optimiser to use as it is, with no annealing and no gradient clipping.
        batch_size: The subjects in a step, taken from each of ``args`` that has one row per
            subject. By default all, or 2,048 from `Trajectories` of more than 10,000.
        checkpoint: A file that is written as the fit goes, and from which it resumes exactly.
        distributed: Share the subjects among the ranks of an initialised ``torch.distributed``
            group, each of which makes this same call.
        kwargs: The model's keyword arguments.
    """
    if (steps is not None and steps < 1) or not learning_rate > 0:
        raise ValueError(f"steps={steps} and learning_rate={learning_rate} must be positive.")
    guide = AutoSNN(model) if guide is None else guide
    loss = LocalW2Loss() if loss is None else loss
    ranks = torch.distributed.get_world_size() if distributed else 1
    if ranks > 1:
        agreed = [int(torch.randint(2**62, ())) if seed is None else seed]
        torch.distributed.broadcast_object_list(agreed)
        seed = agreed[0]
    with ONE_AT_A_TIME, seeded(seed), own_param_store(), torch.enable_grad():
        batches = Batches(args, batch_size, ranks)
        schedule = Schedule.of(steps, batches.per_pass)
        training = Training(
            model, guide, loss, batches, dict(kwargs or {}), schedule, optim or learning_rate
        )
        shown = progress and (ranks == 1 or torch.distributed.get_rank() == 0)
        _train(training, None if checkpoint is None else Path(checkpoint), shown)
        return _result(training)


def _train(training: Training, checkpoint: Path | None, progress: bool) -> None:
    from tqdm.auto import tqdm

    if checkpoint is not None and checkpoint.exists():
        training.resume(checkpoint)
    with tqdm(desc="Fitting", initial=len(training.losses), disable=not progress) as bar:
        try:
            while not training.finished:
                training.step()
                step, schedule = len(training.losses), training.schedule
                if checkpoint is not None and step % _CHECKPOINT_EVERY == 0:
                    training.save(checkpoint)
                if progress:
                    bar.total = schedule.steps or step + schedule.anneal
                    bar.set_postfix_str(f"loss {fmean(training.losses[-20:]):.3g}", refresh=False)
                    bar.update()
        except KeyboardInterrupt:
            if training.batches.ranks > 1:
                raise


def _result(training: Training) -> Fit:
    loss, args = training.loss, training.batches.draw()
    ours = isinstance(loss, SimulationLoss)
    simulator = loss._simulator if ours else Simulator(training.model, training.guide)
    verdicts = _verdicts(training)
    for verdict in verdicts.values():
        warnings.warn(verdict, stacklevel=3)
    table, extra = tabulate(simulator, args, training.kwargs)
    with torch.no_grad():
        run = simulator.runs(1, args, training.kwargs)[0]
    guides = tuple(f"{part._pyro_name}." for part in simulator.parts)
    params = {
        name: pyro.get_param_store()[name].detach().clone()
        for name, site in run.trace.nodes.items()
        if site["type"] == "param"
        and not name.startswith(guides)
        and name in pyro.get_param_store()
    }
    roles = {
        name: "population" if site.per_subject else "shared"
        for population in training.populations
        for name, site in population.sites.items()
    }
    small = [
        k for k, x in params.items() if x.numel() <= _LARGEST_SHARED and not belongs_to_module(k)
    ]
    for part in simulator.parts:
        part._learned.rate = 1.0
        # A module keeps its own weights, and the user may go on to change them.
        part._params = {name: x for name, x in params.items() if not belongs_to_module(name)}
    return Fit(
        losses=training.losses,
        converged=training.finished and training.schedule.settled,
        notices=[*(loss._notices.said if ours else []), *verdicts.values()],
        subjects=loss._study.total if ours else len(run.sites[0].observed),
        params=params,
        _populations=deepcopy(training.populations),
        _table=table,
        _roles=roles | extra | dict.fromkeys(small, "shared"),
        _plate=run.plate,
        model=training.model,
        guide=training.guide,
        loss=loss,
        kwargs=training.kwargs,
    )


def _verdicts(training: Training) -> dict[str, str]:
    """What the user should know about how the fit ended."""
    steps, verdicts = len(training.losses), {}
    if not training.finished:
        return {"interrupted": f"The fit was interrupted after {steps} steps, and is not final."}
    if training.schedule.settled is False:
        verdicts["drifting"] = (
            f"The fit has not settled: the population was still drifting after {steps} steps. "
            "Centre the priors nearer the data, or pass this guide to fit again to continue."
        )
    ratio = fmean(training.losses[-50:]) / max(fmean(training.chances[-50:]), 1e-30)
    if ratio > _POOR_FIT:
        verdicts["misfit"] = (
            f"The fitted population does not reproduce the data: the loss is {ratio:.0f} times "
            "what chance would give. Either the model is wrong for these data, or the fit started "
            "in the wrong basin, and priors centred elsewhere will give another answer."
        )
    if training.strays:
        verdicts["strays"] = (
            f"The model uses {training.strays} module weight(s) that Pyro does not know of, and "
            "they were not trained. Call pyro.module(name, module) in the model, or freeze them "
            "with module.requires_grad_(False)."
        )
    failed, drawn = getattr(training.loss, "_failures", (0, 1))
    if failed > 0.01 * drawn:
        verdicts["failed"] = f"{failed:,} of the {drawn:,} simulated subjects failed or diverged."
    return verdicts
