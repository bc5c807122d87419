"""A study as it would be recorded under a design, with its limits, dropout and events."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from ...data import Trajectories
from ...infer.stated import filled
from ...model.bound import BoundModel
from ...model.decentring import is_gaussian
from ...model.outcomes import Hazard
from ...model.plates import is_occasion
from ...model.run import Run, Values
from ...model.study import Study, join
from ...model.subjects import Subjects
from ...population.learned import even_values
from ..running import Fitted

_BISECTIONS = 16


def simulated_study(fitted: Fitted, count: int) -> Subjects:
    """About ``count`` subjects, drawn evenly. Where the design has values, its gaps stay gaps."""
    bound, learned = fitted.bound, fitted.fit.learned
    if len(bound) > count:
        bound = bound.on(torch.randperm(len(bound))[:count])
    copies, sites = 2 * max(1, round(count / len(bound) / 2)), bound.plain.latent(True)
    kept = [x for x in sites if x["name"] not in learned.owned and not is_occasion(x)]
    own = even_values(
        learned.populations, bound, copies, [x["name"] for x in kept if is_gaussian(x["fn"])]
    )
    # Shuffled, since Sobol's points would follow the subjects' designs.
    order = torch.randperm(copies * len(bound))
    if not any(x.encoding.width for x in learned.populations):
        own = {name: x.flatten(0, 1)[order] for name, x in own.items()}
    bound = bound.on(torch.arange(len(bound)).repeat(copies))
    if (data := bound.subjects.table) is not None and data.values is None:
        bound = replace(bound, subjects=filled(bound.model, bound.subjects, bound.kwargs))
    run = bound.run(fitted.shared, own)
    if (data := bound.subjects.table) is None:
        return replace(bound.subjects, args=_with_draws(bound.subjects.args, run))
    outcomes, (names, columns) = run.outcomes(), Study(run.sites).channels
    values, times = (
        outcomes["values"][0].masked_fill(outcomes["failed"][0, :, None, None], torch.nan),
        data.times,
    )
    if "last" in outcomes:
        values = values.masked_fill(
            torch.arange(values.shape[1])[:, None] > outcomes["last"][0], torch.nan
        )
    if any(site.is_event for site in run.sites):
        values, times = _until_an_event(bound, fitted.shared, run, values)
    whole = torch.full(data.mask.shape, torch.nan).to(values)
    places = [data.channels.index(x) for x in names] if {*names} <= {*data.channels} else ...
    whole[:, :, places] = values[..., columns]
    whole = whole.masked_fill(~(data.mask & whole.isfinite()), torch.nan)
    return bound.subjects.with_table(
        data.replace(times=times, values=whole, channels=data.channels)
    )


def _with_draws(args: tuple[Any, ...], run: Run) -> tuple[Any, ...]:
    draws = {id(x["value"]): x["fn"].sample().to(x["value"]) for x in run.measurements}
    if not draws.keys() <= {*map(id, args)}:
        raise ValueError(
            "A design's measurements are simulated, so each must be an argument that the model "
            "observes as it is. Pass Trajectories, and use observe()."
        )
    return tuple(draws.get(id(x), x) for x in args)


def _until_an_event(
    bound: BoundModel, shared: Values, run: Run, values: Tensor
) -> tuple[Tensor, Tensor]:
    """A subject's first event ends it. An exact one is recorded at its own time, and alone."""
    data, own = cast(Trajectories, bound.subjects.table), bound.own_values(run)
    own = {x["name"]: own[x["name"]] for x in run.latent(True)}
    events = join([torch.full_like(x.measured, x.is_event) for x in run.sites], False)
    thresholds = torch.empty_like(values[:, :1]).exponential_()

    def passed(run: Run) -> Tensor:
        each = [x.tidy(getattr(x.base, "cumulative", 0 * x.simulated))[0] for x in run.sites]
        return join(each) > thresholds

    happened, times = passed(run), data.times.expand(values.shape[:2])
    count = happened.any(2).cumsum(1)
    first, after = happened.any(2) & (count == 1), count > 1
    if any(isinstance(x.base, Hazard) and x.base.exact for x in run.sites):
        low = torch.cat([data.start.to(times).expand(len(times))[:, None], times[:, :-1]], 1)
        for _ in range(_BISECTIONS):
            middle = torch.where(first, (low + times) / 2, times)
            subjects = bound.subjects.with_table(data.replace(times=middle))
            earlier = passed(replace(bound, subjects=subjects).run(shared, own))
            low, times = low.where(earlier.any(2), middle), middle.where(earlier.any(2), times)
            happened = earlier.where(earlier.any(2, True), happened)
        values = values.masked_fill(first[..., None], torch.nan)
    return torch.where(events, happened.to(values), values).masked_fill(
        after[..., None], torch.nan
    ), times
