"""What the likelihood stage hands to a fit: its record, and the table of estimates."""

import zlib
from itertools import permutations
from typing import Any

import numpy as np
import torch
from numpy import ndarray as Array

from ..._process import seeded
from ...likelihood.joint import Joint
from ...likelihood.parameters import Parameters
from ...model.columns import columns
from ...model.decentring import has_eta
from ...model.study import Study, join
from ...population.intervals import SCALES, SLOPES
from ...population.learned import Statistic
from ..estimates import Estimate, Likelihood
from .errors import Doubt
from .ladder import Rung
from .rows import DRAWS, Rows
from .spelling import above, of_the_model
from .stage import Refinement

_SAMPLES, _SAMPLE = 80, 250
_FIXED = 0.02
"""A statistic is one that the model fixes if its error is under this share of a sample's."""


def record(rungs: list[Rung], chosen: Rung) -> Likelihood:
    joint = chosen.fitted.marginal.at.joint
    study = Study(joint.bound.plain.sites)
    values, counted = join([site.recorded for site in study.sites]), study.measured
    # Rounded sums ignore the order of the rows, and four digits give no value away.
    powers = torch.arange(1, 4)[:, None].to(values.device)
    sums = (values[counted].double().asinh() ** powers).sum(1)
    checksum = zlib.crc32(" ".join(f"{x:.5g}" for x in sums).encode()) % 10**4
    if study.limits is not None:
        counted = counted & (values > study.limits[0]) & (values < study.limits[1])
    counted = counted & join(
        [x.measured & (not getattr(x.base.support, "is_discrete", False)) for x in study.sites],
        False,
    )
    tried: list[dict[str, Any]] = [
        {"shape": x.name, "parameters": x.parameters, "log_likelihood": x.fitted.value}
        | {"bic": x.bic(), "chosen": x is chosen}
        for x in rungs
    ]
    measurements = float(joint.weights @ counted.sum((1, 2)).cpu().numpy())
    numbers = chosen.fitted.value, chosen.fitted.error, measurements
    return Likelihood(
        *numbers, tried, str(checksum), joint.route, len(above(joint)[0]) or joint.independent
    )


def estimate(refinement: Refinement, chosen: Rung, statistics: Rows) -> list[Estimate]:
    """Each statistic that the model leaves free, with its standard error."""
    doubt = Doubt.of(chosen.fitted.marginal, chosen.fitted.top.information, chosen.fitted.estimate)
    if doubt.flat.size:
        refinement.notices.withdraw("tie")
        refinement.notices.say(
            "singular",
            "The information matrix is singular, so some rows have no standard error: moving "
            f"{doubt.in_words()}, in SDs of their priors, hardly changes the likelihood. The data "
            "do not pin that down. Fix one of them, or sample the combination that the model uses.",
        )
    subjects, knowledge = chosen.fitted.marginal.at.joint.independent, refinement.joint.knowledge
    absent = _absent_correlations(refinement, chosen, subjects)
    return table(
        statistics, doubt, subjects + (knowledge.known.subjects if knowledge else 0), absent
    )


def table(
    statistics: Rows, doubt: Doubt, subjects: float, absent: dict[Statistic, tuple[float, float]]
) -> list[Estimate]:
    """By the delta method. An ``absent`` correlation has the given centre and error."""
    values, keys, scales = statistics.values, statistics.keys, statistics.scales
    held = doubt.at.joint.knowledge.held if doubt.at.joint.knowledge else {}
    centre = statistics(doubt.at)
    with np.errstate(all="ignore"):
        jacobian = doubt.slopes(statistics, centre, doubt.axes, 0.3)
        errors = np.sqrt(doubt.covariance(jacobian, subjects).diagonal())
        unknown = doubt.along_flat(statistics, centre) > errors / 2 + 1e-4
        rises = [
            ((statistics(doubt.at.moved(step)) - centre), growth) for step, growth in doubt.edges
        ]
    at_zero: dict[int, tuple[Any, float]] = {}
    for rise, growth in rises:
        for index in np.flatnonzero(rise > 0.4 * growth).tolist():
            if scales[index] == "log":  # it grows as the variance does, or as its root
                power = "variance" if rise[index] > 0.75 * growth else "sd"
                at_zero[index] = f"{power} at zero", values[keys[index]] * np.exp(rise[index])
        errors = np.hypot(errors, rise)
    least, noise = _sampling_errors(statistics, doubt.at.joint)
    fixed = ~unknown & ~(errors > np.maximum(_FIXED * least / subjects**0.5, 3 * noise))
    fixed |= np.array(
        [kind == "correlation" and abs(x) > 1 - 1e-6 for (_, kind), x in values.items()], bool
    )
    fixed |= np.array([key in _standard(doubt.at) for key in keys], bool)
    if doubt.at.family.form is None:
        errors = np.maximum(errors, _shape_errors(statistics, subjects))
    errors = np.where(unknown | (errors < 1e-12), np.nan, np.hypot(errors, noise))
    rows, joint = [], doubt.at.joint
    names = [joint.shared.names[i] for i in np.union1d(of_the_model(joint), doubt.at.used)]
    for index, (key, scale, error) in enumerate(zip(keys, scales, errors, strict=True)):
        value = float(values[key])
        if key in held:
            rows.append(Estimate(*key, held[key], held[key], 0.0, "linear"))
        elif key in absent and fixed[index]:
            rows.append(Estimate(*key, 0.0, *absent[key], scale))
        elif index in at_zero and not unknown[index]:
            rows.append(Estimate(*key, value, value, float(at_zero[index][1]), at_zero[index][0]))
        elif not fixed[index] or (key[1] == "value" and key[0] in names) or fixed.all():
            error, loadings = float(error * SLOPES[scale](value)), np.nan_to_num(jacobian[:, index])
            rows.append(Estimate(*key, value, value, error, scale, loadings.round(12).tolist()))
    return rows


def _standard(at: Parameters) -> set[Statistic]:
    """The SDs that are pinned, and how an eta goes with its own site."""
    labels = [label for each in at.joint.populations for label in each.labels]
    pairs = {
        (f"{x}, {x.replace(')', '', 1)[4:]}", "correlation") for x in labels if x[:4] == "eta("
    }
    return pairs | {
        (x, "sd")
        for x, pin in zip(labels, at.family.pins.spread, strict=True)
        if pin and _is_real(at, x)
    }


def _is_real(at: Parameters, label: str) -> bool:
    sites = {site.name: site for each in at.joint.populations for site in each.varying}
    return sites[label if label in sites else label.rpartition("[")[0]].support["kind"] == "real"


@np.errstate(all="ignore")
def _sampling_errors(statistics: Rows, joint: Joint) -> tuple[Array, Array]:
    """Each statistic's error were it read off one subject, and the table's own random error."""
    learned, draws, keys = statistics.learned, statistics.draws, statistics.keys
    each, nodes = columns(learned.varying(draws)), joint.bound.plain.nodes
    least = np.array([kind in ("sd", "sd_log", "share", "correlation") for _, kind in keys], float)
    for index, (label, kind) in enumerate(keys):
        if kind == "median":
            least[index] = SCALES[learned.scale_of(keys[index])][0](each[label]).std()
    # The model draws these by itself, and so not evenly.
    drawn = [
        k for k in learned.table if learned.roles[k] == "population" and k not in learned.owned
    ]
    drawn = [*columns({k: draws[k] for k in drawn if not has_eta(nodes[k]["fn"])})]
    rough = np.array([any(x in drawn for x in label.split(", ")) for label, _ in keys], bool)
    return least, np.nan_to_num(least) * rough / DRAWS**0.5


def _shape_errors(statistics: Rows, subjects: float) -> Array:
    """A generator's shape is taken as known, but is at least as uncertain as a sample's is."""
    size, learned = int(min(subjects, _SAMPLE)), statistics.learned
    with seeded(0):
        many = learned.typical(statistics.study, _SAMPLES * size)
        order = torch.randperm(len(next(iter(many.values()))))[: _SAMPLES * size].view(_SAMPLES, -1)
    samples = [
        statistics.of_draws({k: x[rows] for k, x in many.items()}, learned) for rows in order
    ]
    return np.std(samples, 0) * (size / subjects) ** 0.5


def _absent_correlations(
    refinement: Refinement, chosen: Rung, subjects: float
) -> dict[Statistic, tuple[float, float]]:
    """One that BIC left out is not known to be 0. The shape with it gives a centre and error."""
    rivals = [
        x.fitted for x in refinement.ladder.rungs if x.name.startswith("Gaussian, correlated")
    ]
    form = chosen.fitted.marginal.at.family.form
    if form is None or (form.correlated and not form.apart) or not rivals:
        return {}
    marginal, at = rivals[0].marginal, rivals[0].estimate
    pairs = [
        ((f"{one}, {other}", "correlation"), places, i, j)
        for population, places in zip(at.joint.populations, at.family.places, strict=False)
        for (i, one), (j, other) in permutations(enumerate(population.labels), 2)
    ]

    def statistics(at: Parameters) -> Array:
        scores = []
        for _, places, i, j in pairs:
            root = np.tril(at.placed[places["mix"]], -1) + np.diag(
                np.exp(at.placed[places["log_sd"]])
            )
            scores.append(root[i] @ root[j] / np.linalg.norm(root[i]) / np.linalg.norm(root[j]))
        return SCALES["correlation"][0](np.array(scores))

    information = rivals[0].top.information if len(at.used) else marginal.information()
    doubt, centre = Doubt.of(marginal, information, at), statistics(at)
    errors = np.sqrt(
        doubt.covariance(doubt.slopes(statistics, centre, doubt.axes, 0.1), subjects).diagonal()
    )
    for step, _ in doubt.edges:
        errors = np.hypot(errors, statistics(at.moved(step)) - centre)
    errors[doubt.along_flat(statistics, centre) > errors / 2] = np.nan
    each = zip(pairs, np.tanh(centre).tolist(), errors.tolist(), strict=True)
    return {key: (r, error * (1 - r**2)) for (key, *_), r, error in each}
