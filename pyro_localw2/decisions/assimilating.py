"""Follow a chaotic subject, which may have more states than the ensemble has members."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import LogNormal, Normal, biject_to

from ..analysis.arguments import check_count
from ..analysis.running import Fitted, running
from ..analysis.times import reported_times
from ..data import Trajectories
from ..data.clocks import last_measured
from ..dynamics import solve_sde
from ..dynamics.sde.scheme import SDE
from ..dynamics.solution import collecting
from ..infer.notices import listed
from ..infer.result import Fit
from ..likelihood.applicability import OutOfReach
from ..likelihood.filters.inflating import analysis
from ..likelihood.filters.sensing import Sensor
from ..model.study import Study, join
from .forecasting import Forecast
from .paths import with_times

_LOST, _LATE = 3.0, 40
"""A subject is lost if its last so many values miss by this multiple of their forecast variance."""


def assimilate(
    fit: Fit,
    data: Trajectories,
    times: Any = (),
    *,
    members: int = 64,
    inflation: float | None = None,
    seed: int | None = 0,
) -> Forecast:
    """Each subject's state at each time, given its values up to then, by a small ensemble.

    It is for what `forecast` cannot filter: many states, or chaos with no process noise. Each
    member has its own parameters from the population, which the values correct with its state.

    Args:
        fit: A fit whose model calls `solve_sde` once, with Normal or log-normal noise.
        data: The subjects so far, who need not be the fitted ones.
        times: More times to report, such as future ones.
        members: They must outnumber the directions in which errors grow, but not the states.
        inflation: Multiplies the members' spread before each measurement. By default the values
            choose it each time.
        seed: Of the members.
    """
    check_count("members", members, 4)
    if inflation is not None and not inflation >= 1:
        raise ValueError(f"inflation={inflation} must be at least 1, or None to have it chosen.")
    if not isinstance(data, Trajectories):
        raise TypeError(f"data must be Trajectories, but is {type(data).__name__}.")
    with running(fit, data, seed) as fitted:
        subjects, past = fitted.bound.subjects, fitted.study()
        assert subjects.table is not None
        now, later = last_measured(subjects.table), torch.as_tensor(times).expand(len(data), -1)
        fitted = fitted.under(subjects.with_table(with_times(subjects.table, later)[0]))
        try:
            states, curves, misses = _cycles(fitted, members, inflation)
        except OutOfReach as error:
            raise ValueError(f"These subjects' states cannot be filtered: {error}.") from None
        study = fitted.study()
    late = misses[1].flip(1).cumsum(1).flip(1) - misses[1] < _LATE
    missed, expected = (misses * late).sum(2)
    if (lost := ~(missed <= _LOST * expected) & ~(expected < _LATE / 4)).any():
        warnings.warn(
            f"The ensemble has lost subject(s) {listed(subjects.ids[lost.cpu().numpy()])}: their "
            "last values are far from its forecasts, or some member blew up. Use more members or "
            "more inflation, or look for a noise that is too small.",
            stacklevel=2,
        )
    curves, labels = curves[..., study.channels[1]], (subjects.ids, study.channels[0])
    states, times = states.to(curves), reported_times(study)[..., 0]
    return Forecast(curves.mean(0), curves.std(0), curves, times, *labels, now, states, past)


def _cycles(fitted: Fitted, count: int, inflation: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """``(M, N, T, ...)`` states and predictions; and the squared misses, with their expectation."""
    stack = fitted.on(torch.arange(len(fitted.bound)).repeat(count))
    sensor = Sensor(stack.bound, stack.shared, stack.own)
    (sde, run), shape = sensor.posed, (count, len(fitted.bound), -1)
    sites, seen = run.latent(True), join([x.measured for x in run.sites], False)
    if not all(isinstance(x.base, Normal | LogNormal) for x in run.sites):
        raise OutOfReach("a small ensemble needs Normal or log-normal noise")
    if Study(run.sites).limits is not None or any(x["fn"].support.is_discrete for x in sites):
        raise OutOfReach("a small ensemble takes no censored values and no classes")
    bijections = {x["name"]: biject_to(x["fn"].support) for x in sites}
    free = {x["name"]: bijections[x["name"]].inv(run.value_of(x)[0]) for x in sites}
    sizes = [sde.problem.size, *(x[0].numel() for x in free.values())]
    initial = sde.problem.flat(sde.problem.initial, sde.problem.size)
    members = torch.cat([x.double().reshape(shape) for x in (initial, *free.values())], 2)
    widest, start, steps = members[..., sizes[0] :].std(0), torch.as_tensor(sde.start), []

    def sensed(members: Tensor) -> Sensor:
        parts = zip(free.items(), members.split(sizes, 2)[1:], strict=True)
        own = {name: bijections[name](x.reshape(like.shape).to(like)) for (name, like), x in parts}
        return replace(sensor, own=own)

    sensor = sensed(members)
    sensor.check_own_times(initial[:, None] + torch.randn(*seen.shape[:2], sizes[0]).to(members))
    for column in range(seen.shape[1]):
        end = sde.problem.times[..., column]
        states = _advanced(sensor.posed[0], members[..., : sizes[0]].flatten(0, 1), start, end)
        members, start = torch.cat([states.view(shape), members[..., sizes[0] :]], 2), end
        gap, scale = (x.view(shape) for x in sensor.read(states[:, None], column))
        known = seen[: shape[1], column]
        gaps = torch.where(known, gap / scale.square().mean(0).sqrt(), 0.0)
        members = analysis(members, gaps.nan_to_num(0, 0, 0), inflation)
        # Values may say nothing of a parameter, whose spread would then inflate for ever.
        own = members[..., sizes[0] :]
        own.lerp_(own.mean(0).expand_as(own), (1 - widest / own.std(0)).nan_to_num(0).relu())
        sensor, states = sensed(members) if free else sensor, members[..., : sizes[0]]
        curves = sensor.run(states.flatten(0, 1)[:, None], column).moment("mean").view(shape)
        misses = gaps.mean(0).square().sum(1), (known + gaps.var(0)).sum(1)
        steps.append((states, curves, torch.stack(misses)))
    return tuple(torch.stack(x, 2) for x in zip(*steps, strict=True))  # type: ignore[return-value]


def _advanced(sde: SDE, states: Tensor, start: Tensor, end: Tensor) -> Tensor:
    """NaN for a member that blows up."""
    names = ("rate", "dt", "method", "compiled")
    options = {name: getattr(sde, name) for name in names} | sde.terms._asdict()
    with collecting() as solutions:
        paths = solve_sde(
            initial=states, times=end[..., None], args=sde.problem.args, t0=start, **options
        )
    return paths[:, 0].masked_fill(solutions[-1].failed[:, None], torch.nan)
