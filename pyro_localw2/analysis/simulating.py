"""Replicates of a whole study under the fitted population."""

import torch
from pyro.poutine import Trace
from torch import Tensor

from ..infer.simulation import Run, Simulation
from ..infer.study import Study, join, last_indices
from .reading import failures, moment, observations
from .running import Runner, Values


def study_of(runner: Runner, times: Tensor | None, context: Tensor | None) -> tuple[Study, Run]:
    """The data as the loss reads it, and one run of the model on it."""
    trace = runner.probe()
    sites = observations(trace, runner.plate)
    return Study(sites, times, context, runner.subjects.count), Run(trace, (), runner.plate, sites)


def read_outputs(trace: Trace, plate: str) -> Values:
    """A draw of the measurements before any censoring, their mean, and where a subject stopped."""
    sites = observations(trace, plate)
    found = {
        "values": join([site.simulated[0] for site in sites]),
        "mean": moment(trace, plate, "mean"),
        "failed": failures(trace, plate),
    }
    last = last_indices(sites, simulated=True)
    return found if last is None else found | {"last": last[0]}


def replicate(runner: Runner, study: Study, run: Run, count: int) -> tuple[Simulation, Tensor]:
    """``count`` simulations of the study's subjects, and their noise-free means."""
    found = runner.map(read_outputs, runner.everyone.repeat(count))
    found = {name: value.unflatten(0, (count, -1)) for name, value in found.items()}
    finite = found["values"].isfinite()
    failed = found["failed"] | (study.mask & ~finite).flatten(2).any(2)
    values = torch.where(finite, found["values"], 0.0)
    return Simulation([run], values, failed, found.get("last")), found["mean"]
