"""Simulate cohorts, and train an estimator's networks on them in turn."""

import warnings
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from .._process import ONE_AT_A_TIME, default_device, progress_bar, seeded
from ..analysis.arguments import check_count
from ..data import Trajectories
from ..model.params import scoped_params
from ..model.run import Model
from .cohorts import padded
from .estimator import Estimator
from .features import Designs, Scales
from .networks import check_pooling, gaussian_loss, train
from .reading import Reader
from .simulating import Simulated, Simulator, sites_of
from .stages import Guessed, Stages

_SUBJECTS, _COHORTS = 1_000_000, (2000, 20_000)
"""Simulated by default, within these numbers of cohorts. They take about 200 MB."""
_PILOT = 200
"""The cohorts that set the scales of the values."""
_HELD_OUT = 0.1
"""The share of cohorts that calibrate the intervals, and the refusal."""
_SUBJECT_BATCH, _COHORT_BATCH = 512, 64
_AT_ONCE = 256
_FAILED = 0.02
"""More subjects than this share that cannot be solved would bend the populations."""


def train_estimator(
    model: Model,
    design: Trajectories,
    *,
    subjects: tuple[int, int] | None = None,
    spread: tuple[float, float] = (0.05, 1.0),
    missing: float = 0.0,
    pooling: str = "mean",
    simulations: int | None = None,
    steps: int = 16_000,
    plate: str | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Estimator:
    """Learn from simulations to give the population of any cohort of this design, with no fit.

    A simulated population is Gaussian in unconstrained space, so log-normal for a positive site.
    Its medians and the shared sites vary as their priors do. The model needs no likelihood.

    ``estimator(cohorts, level=0.9, unlike="raise")`` then gives the table of `Fit.estimates`, with
    a first index ``cohort``. With ``unlike="warn"``, a cohort that would be refused gets NaN.

    Args:
        model, design: A model of one argument, and the subjects of one cohort. If those have
            values, only their gaps are used.
        subjects: The fewest and most in a cohort. By default half and 1.5 times the design's.
        spread: The least and greatest SD of a population, as shares of its prior's.
        missing: The largest share of a cohort's values that may be missing at random.
        pooling: ``"mean"`` or ``"attention"``.
        simulations: How many cohorts. By default those of a million subjects.
        steps: Of the network of one subject. The two others take a quarter as many.
        plate: The name of the subject plate. By default the observed site's outermost one.
        seed: Makes the result repeatable, and leaves the global random state alone.
        progress: Whether to show a progress bar.
    """
    if not isinstance(design, Trajectories):
        raise TypeError(f"design must be Trajectories, but is {type(design).__name__}.")
    fewest, most = subjects or (len(design) // 2, 3 * len(design) // 2)
    if not 4 <= fewest <= most:
        raise ValueError(
            f"A cohort would have {fewest} to {most} subjects, and a spread needs 4. Give the "
            "design as many as a cohort has, or pass subjects=(fewest, most)."
        )
    if not (0 < spread[0] < spread[1] and 0 <= missing < 1):
        raise ValueError(
            f"spread={spread} must be positive and rise, and missing={missing} be a share."
        )
    if simulations is None:
        simulations = min(max(2 * _SUBJECTS // (fewest + most), _COHORTS[0]), _COHORTS[1])
    check_pooling(pooling)
    check_count("simulations", simulations, _PILOT)
    check_count("steps", steps, 4)
    bar = progress_bar(shown=progress, total=simulations + steps + 2 * (steps // 4))
    with ONE_AT_A_TIME, seeded(seed), scoped_params(), poutine.block(), torch.no_grad(), bar:
        surveyed = sites_of(model, design, plate)
        simulator = Simulator(model, design, surveyed, spread)

        def cohorts() -> Iterator[Simulated]:
            for count in torch.randint(fewest, most + 1, (simulations,)).tolist():
                bar.update()
                yield simulator(count, missing)

        with default_device("cpu"):
            channels = list(simulator.study.channels[0]) if design.channels else []
            reader, rows, counts, own, truths = _gather(cohorts(), design, channels, [fewest, most])
            held = round(_HELD_OUT * len(rows))
            layout = {"sites": [asdict(site) for site in surveyed.sites], "plate": surveyed.plate}
            more = {"inputs": rows.shape[2], "held_out": held, "spread": list(spread)}
            estimator = Estimator(reader, layout | more | {"pooling": pooling})
            for _ in _train(estimator.stages, rows, counts, own, truths, held, steps):
                bar.update()
    return estimator


def _gather(
    cohorts: Iterator[Simulated], design: Trajectories, channels: list[str], sizes: list[float]
) -> tuple[Reader, Tensor, Tensor, Tensor, Tensor]:
    """The reader; the features, counts and parameters of the subjects; and the truths."""
    pilot, designs = [next(cohorts) for _ in range(_PILOT)], Designs.of([design])
    values = torch.cat([x.values for x in pilot])
    if len(values) < _PILOT * 4:
        raise ValueError("Almost no simulated subject could be solved. Narrow the priors.")
    scales, columns = Scales.of(values), designs.read(design, near=False)
    kept, failed = [], 0
    for cohort in (x for part in (pilot, cohorts) for x in part):
        failed += cohort.failed
        if len(cohort.values) >= 4:
            kept.append(
                (scales.read(cohort.values, columns[cohort.rows]), cohort.own, cohort.truth)
            )
    features, parameters, truths = zip(*kept, strict=True)
    rows, counts = padded(features)
    if (share := failed / (failed + int(counts.sum()))) > _FAILED:
        warnings.warn(
            f"{share:.0%} of the simulated subjects could not be solved, and were left out, so "
            "estimates near them are biased. Narrow the priors.",
            stacklevel=3,
        )
    reader = Reader(designs, scales, channels, sizes, near=True)
    return reader, rows, counts, padded(parameters)[0], torch.stack(truths)


def _train(
    net: Stages,
    rows: Tensor,
    counts: Tensor,
    parameters: Tensor,
    truths: Tensor,
    held: int,
    steps: int,
) -> Iterator[None]:
    """The first ``held`` cohorts are trained on by no network."""
    fewest, test = int(counts[:held].min()), slice(held)

    def batch(size: int) -> Tensor:
        return torch.randint(held, len(rows), (size,))

    def of_subjects(index: Any) -> Tensor:
        return gaussian_loss(
            net.encoder(rows[index].flatten(0, -2)), parameters[index].flatten(0, -2)
        )

    def some_subjects() -> Tensor:
        cohort = batch(_SUBJECT_BATCH)
        return of_subjects((cohort, (torch.rand(len(cohort)) * counts[cohort]).long()))

    yield from train(net.encoder, some_subjects, lambda: of_subjects((test, slice(fewest))), steps)
    parts = map(net.guess, rows.split(_AT_ONCE), counts.split(_AT_ONCE))
    guessed = Guessed(*map(torch.cat, zip(*parts, strict=True)))
    net.pool.prepare(guessed.guesses, counts)
    net.targets.learn(residuals := (truths - guessed.anchor) / guessed.unit)
    net.looks.learn(guessed.look)

    def pooled(index: Any) -> Tensor:
        output = net.pool(guessed.guesses[index], counts[index])
        return gaussian_loss(output, net.targets(residuals[index]))

    yield from train(
        net.pool, lambda: pooled(batch(_COHORT_BATCH)), lambda: pooled(test), steps // 4, 0.1
    )
    pieces = zip(*(x.split(_AT_ONCE) for x in (*guessed, counts)), strict=True)
    both = [net.estimate(Guessed(*piece[:-1]), piece[-1]) for piece in pieces]
    estimate, se = map(torch.cat, zip(*both, strict=True))

    def decoded(index: Any) -> Tensor:
        output = net.expected(estimate[index], counts[index])
        return gaussian_loss(output, net.looks(guessed.look[index]))

    yield from train(
        net.decoder, lambda: decoded(batch(_AT_ONCE)), lambda: decoded(test), steps // 4
    )
    net.errors = ((estimate - truths) / se)[test]
    net.oddest = net.oddness(guessed, estimate, counts)[test].quantile(0.995)
