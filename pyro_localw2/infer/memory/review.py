"""What can be told of a model and its study only at the fitted values."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...data import Trajectories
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
    """The memory without the statistics that it needs not, and with what is to be said."""
    rows = torch.linspace(0, everyone.count - 1, min(_TRIED, everyone.count), device="cpu").long()
    # A model that cannot be run on a part of its study is refused by each analysis.
    with suppress(Exception), trying(learned, model, everyone.take(rows), kwargs) as trial:
        if trial.bound.divisible:
            own = trial.draw()
            traits = trial.repeatable(own)
            needed = _needed(memory.statistics, trial, own, traits)
            memory = replace(memory, statistics=needed, entangled=_entangled(trial, own, traits))
    if memory.entangled:
        notices.say("entangled", ENTANGLED)
    elif (data := everyone.table) is not None and (lacking := _fewer_doses(data)) is not None:
        with (
            suppress(Exception),
            trying(learned, model, everyone.take(lacking[0]), kwargs) as trial,
        ):
            _name_lost_doses(trial, data[lacking[1]], notices)
    return memory


def _entangled(trial: Trial, own: Values, traits: Values) -> bool:
    for row in (0, len(trial.bound) - 1):
        twice = torch.tensor([row, row])  # a lone subject may be squeezed
        alone = trial.on(twice).traits({name: x[:, twice] for name, x in own.items()})
        if any(differs(x[twice], alone[name]).any() for name, x in traits.items()):
            return True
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


def _fewer_doses(data: Trajectories) -> tuple[Tensor, Tensor] | None:
    """The measured subjects who have fewer doses than most do, and for each a usual subject."""
    if data.doses is None or data.doses.subjects is None:
        return None
    counts = ((data.doses.amounts > 0) * (1 + data.doses.additional)).sum(1).cpu()
    usual = int(counts.mode().values)
    regular = usual > 0 and 2 * int((counts == usual).sum()) >= len(counts)
    fewer = (counts < (usual if regular else 1)) & data.mask.flatten(1).any(1).cpu()
    donors = (counts == usual if regular else counts > 0).nonzero()[:, 0]
    if not fewer.any() or not len(donors):
        return None
    donor = donors[data.doses.amounts.sum(1).cpu()[donors].median(0).indices]
    suspects = fewer.nonzero()[:_SUSPECTS, 0]
    suspects = suspects.repeat(2) if len(suspects) == 1 else suspects
    return suspects, donor.expand(len(suspects))


def _name_lost_doses(trial: Trial, usual: Trajectories, notices: Notices) -> None:
    """A subject on placebo, or who left early, is not explained any better by the usual doses."""
    subjects = trial.bound.subjects
    assert subjects.table is not None
    dosed = trial.under(subjects=subjects.with_table(subjects.table.replace(doses=usual.doses)))
    study = Study(trial.bound.plain.sites)
    each = [
        x.bound.map(Run.outcomes, x.shared, x.source, _SIMULATIONS)["values"]
        for x in (trial, dosed)
    ]
    both = torch.stack([x.clamp(*study.limits) if study.limits else x for x in each]).cpu().double()
    lost = []
    for row, (seen, values) in enumerate(zip(study.mask.cpu(), study.observed.cpu(), strict=True)):
        if count := int(seen.sum()):
            some = torch.linspace(0, count - 1, min(count, _VALUES), device="cpu").long()
            without, given = _log_densities(
                both[:, :, row][..., seen][..., some], values[seen][some]
            )
            lost += [subjects.ids[row]] * bool(given > without + _LOST)
    if lost:
        notices.say(
            "undosed",
            "Subject(s) {subjects} have fewer doses than the others, yet their values are those of "
            "a subject who had them all, and they pull the fit. Look for a lost dose row.",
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
