"""What can be told of a model and its study only at the fitted values."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...data import Trajectories
from ...data.clocks import last_measured
from ...data.doses import dosing_span
from ...data.start import start_of
from ...model.outcomes import Hazard
from ...model.run import Model, Run, Values
from ...model.study import Study
from ...model.subjects import Subjects
from ...population.learned import Learned
from ..notices import Notices
from .fitted import Trial, differs, trying
from .statistics import EXTREMES, Statistics, anchored
from .study import ENTANGLED, Memory

_TRIED, _SUSPECTS, _SIMULATIONS, _VALUES = 8, 64, 256, 40
_LOST = 10.0
"""By how many nats the usual doses must explain a subject better than its own do."""


def review(
    memory: Memory,
    learned: Learned,
    model: Model,
    everyone: Subjects,
    kwargs: dict[str, Any],
    notices: Notices,
) -> Memory:
    """Drop the statistics that change no prediction, and name what the fitted values reveal."""
    rows, apart = _probe_subjects(everyone, memory.read)
    memory = replace(memory, design=memory.design_of(everyone.table))
    # A model that cannot be run on a part of its study is refused by each analysis.
    with suppress(Exception), trying(learned, model, everyone.take(rows), kwargs) as trial:
        if trial.bound.divisible:
            own = trial.draw()
            traits = trial.repeatable(own)
            needed = _needed(memory.statistics, trial, own, traits)
            entangled = _entangled(trial, own, traits, apart)
            memory = replace(memory, statistics=needed, entangled=entangled)
            _name_early_risk(trial, own, everyone.table, notices)
    if memory.entangled:
        notices.say("entangled", ENTANGLED)
    elif (data := everyone.table) is not None and (lacking := _fewer_doses(data)) is not None:
        suspects, peers = lacking
        with suppress(Exception), trying(learned, model, everyone.take(suspects), kwargs) as trial:
            _name_lost_doses(trial, data[peers], notices)
    return memory


def _probe_subjects(everyone: Subjects, read: list[str]) -> tuple[Tensor, int]:
    """Rows to try, and how many of the first are extremes, where a tie to others would show."""
    columns = [x for x in everyone.rowwise if isinstance(x, Tensor) and x.dim() == 1]
    if (data := everyone.table) is not None:
        columns += [x for name, x in data.covariates.items() if name in read]
        columns += [x.values[..., 0] for name, x in data.varying.items() if name in read]
    ends = [int(end(x.double())) for x in columns for end in (torch.argmin, torch.argmax)]
    ends = [*dict.fromkeys(ends if len({*ends}) > 1 else [0, everyone.count - 1])][: 2 * _TRIED]
    others = torch.linspace(0, everyone.count - 1, _TRIED, device="cpu").long().tolist()
    return torch.tensor([*dict.fromkeys(ends + others)], device="cpu"), len(ends)


def _entangled(trial: Trial, own: Values, traits: Values, count: int) -> bool:
    """Whether any of the first ``count`` subjects is predicted otherwise without the rest."""
    for row in range(count):
        # A lone subject may be squeezed, and two alike have an SD of 0.
        for pair in torch.tensor([[row, row], [row, (row + 1) % len(trial.bound)]], device="cpu"):
            with suppress(ValueError, RuntimeError, IndexError, ArithmeticError):
                apart = trial.on(pair).traits({name: x[:, pair] for name, x in own.items()})
                if any(differs(x[pair], apart[name]).any() for name, x in traits.items()):
                    return True
                lost = (x[pair].isfinite() & ~apart[k].isfinite() for k, x in traits.items())
                if not any(x.any() for x in lost):
                    break
    return False


def _needed(statistics: Statistics, trial: Trial, own: Values, traits: Values) -> Statistics:
    """Without the extremes that only bound something, as the last time bounds a solver's grid."""

    def matters(key: str) -> bool:
        name, (values, *others) = key.split()[0], statistics[key]["values"]
        if name not in EXTREMES or not isinstance(values, float):
            return True
        moved = values + (0.25 * abs(values) + 0.25) * (1 if name.endswith("max") else -1)
        changed = statistics | {key: statistics[key] | {"values": [moved, *others]}}
        with suppress(Exception):
            other = trial.under(model=anchored(trial.bound.model, changed)).traits(own)
            ranges = {k: (x - x.nanmean()).abs().nan_to_num().max() for k, x in traits.items()}
            return any(((x - other[k]).abs() > 0.01 * ranges[k]).any() for k, x in traits.items())
        return True

    return {key: x for key, x in statistics.items() if matters(key)}


def _name_early_risk(
    trial: Trial, own: Values, data: Trajectories | None, notices: Notices
) -> None:
    """A hazard that counts from time 0 credits late entrants with surviving until they enter."""
    subjects, start = trial.bound.subjects, None if data is None else start_of(data.times)
    if data is None or start is None or start.assumed or not (start.times > 0).any():
        return
    if not any(site.is_event for site in trial.bound.plain.sites):
        return
    latest = data[start.times.argmax().repeat(subjects.count)]
    entry = latest.start.to(data.times).max().expand(2)
    design = latest.replace(times=entry, values=None, lower=None, upper=None)
    run = trial.under(subjects=subjects.with_table(design)).bound.run(trial.shared, own)
    hazards = {x.name: x.base for x in run.sites if isinstance(x.base, Hazard)}
    if early := [name for name, x in hazards.items() if (x.cumulative > 1e-6).any()]:
        notices.say(
            "entry",
            f"Subjects start after time 0, but the cumulative hazard of {early} is not 0 there. "
            "They count as at risk before they entered, so the hazard comes out too low. Subtract "
            "its value at data.start, or give start=0 if they were at risk from then.",
        )


def _fewer_doses(data: Trajectories) -> tuple[Tensor, Tensor] | None:
    """The measured subjects who have fewer doses than their peers, and for each a usual peer.

    Peers are the whole study or, where its regimens differ, those followed for just as long.
    """
    if (doses := data.doses) is None or doses.subjects is None:
        return None
    last, totals = last_measured(data).cpu(), doses.amounts.sum(1).cpu()
    counts = ((doses.amounts > 0) * (1 + doses.additional)).sum(1).cpu()
    counts *= dosing_span(doses)[0].cpu() < last  # else they were never seen after any
    ends, sizes = last.unique(return_counts=True)
    groups = [last == x for x in ends[sizes > 2][:_SUSPECTS]]
    donors, everyone = torch.full_like(counts, -1), torch.ones_like(counts).bool()
    for peers in (*groups, everyone):
        usual = peers & (counts == counts[peers].mode().values) & (counts > 0)
        if 2 * usual.sum() < peers.sum():  # then only one with no dose at all stands out
            usual = (counts > 0) & (peers is everyone)
            peers = counts == 0
        if usual.any():
            donor = usual.nonzero()[totals[usual].median(0).indices, 0]
            donors[peers & (counts < counts[donor]) & (donors < 0)] = donor
    suspects = ((donors >= 0) & data.mask.flatten(1).any(1).cpu()).nonzero()[:_SUSPECTS, 0]
    suspects = suspects.repeat(2) if len(suspects) == 1 else suspects
    return (suspects, donors[suspects]) if len(suspects) else None


def _name_lost_doses(trial: Trial, usual: Trajectories, notices: Notices) -> None:
    """A subject on placebo, or who left early, is not explained any better by the usual doses."""
    subjects = trial.bound.subjects
    assert subjects.table is not None
    dosed = trial.under(subjects=subjects.with_table(subjects.table.replace(doses=usual.doses)))
    study = Study(trial.bound.plain.sites)
    runs = [x.bound.map(Run.outcomes, x.shared, x.source, _SIMULATIONS) for x in (trial, dosed)]
    both = study.censored(torch.stack([x["values"] for x in runs])).cpu().double()
    lost = []
    for row, (seen, values) in enumerate(zip(study.mask.cpu(), study.observed.cpu(), strict=True)):
        if count := int(seen.sum()):
            some = torch.linspace(0, count - 1, min(count, _VALUES), device="cpu").long()
            simulated = both[:, :, row][..., seen][..., some]
            without, given = _log_densities(simulated, values[seen][some])
            if given > without + _LOST:
                lost.append(subjects.ids[row])
    if lost:
        notices.say(
            "undosed",
            "Subject(s) {subjects} have fewer doses than the others, yet their values are those of "
            "a subject who had them all, and they pull the fit. Look for a lost dose row, or for "
            "one with a wrong time.",
            subjects=dict.fromkeys(lost),
        )


def _log_densities(simulated: Tensor, values: Tensor) -> Tensor:
    """Of the values, under Student's t with the moments of each ``(draws, T)`` simulation."""
    simulated = simulated.nan_to_num(0, 0, 0)
    mean = simulated.mean(1)
    centred = simulated - mean[:, None]
    covariance = centred.mT @ centred / simulated.shape[1]
    floor = 1e-3 * covariance.diagonal(0, 1, 2).amax(0) + 1e-37
    root = torch.linalg.cholesky(covariance + floor.diag())
    white = torch.linalg.solve_triangular(root, (values - mean)[..., None], upper=False)
    freedom = 30
    distance = (white.square().sum((1, 2)) / freedom).log1p()
    return -(freedom + len(values)) / 2 * distance - root.diagonal(0, 1, 2).log().sum(1)
