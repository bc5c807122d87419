"""Each subject's future, given its own past."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..analysis.arguments import check_count, choose
from ..analysis.figures.axes import label, panels
from ..analysis.posteriors import checked_posterior
from ..analysis.running import Fitted, running
from ..analysis.scenarios import cohort_of
from ..analysis.times import reported_times
from ..data import Trajectories
from ..data.clocks import last_measured, origins, own_times
from ..infer.notices import listed
from ..infer.result import Fit
from ..likelihood.applicability import OutOfReach
from ..likelihood.filters.ensembles import State, placed
from ..likelihood.filters.ensembles import design as signs
from ..likelihood.filters.filtering import Filter
from ..likelihood.filters.sensing import Sensor
from ..model.run import Values
from ..model.study import Study
from ..model.subjects import Data
from . import paths
from .designs import continued

_POSTERIOR, _FEW = 256, 32
_MUCH_WORK = 100_000
_SHOWN = 8


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """What `forecast` returns. It is of the prediction, without measurement noise.

    Attributes:
        mean, sd: ``(N, T, D)``.
        draws: ``(draws, N, T, D)``, NaN where one could not be solved.
        times: ``(N, T)``, on the clock of the data's table.
        ids, channels: The labels along the first axis and the last.
        now: ``(N,)`` times of the subjects' last measurements.
        states: For an SDE, ``(draws, N, T, S)`` draws of all its states, hidden ones too.
    """

    mean: Tensor
    sd: Tensor
    draws: Tensor
    times: Tensor
    ids: np.ndarray
    channels: tuple[str, ...]
    now: Tensor
    states: Tensor | None
    _past: Study | None = field(default=None, repr=False)
    _earlier: Tensor | float = 0.0
    """``(N, T)``: by how much a time's own clock was started before the present one."""

    def remaining_life(
        self, limit: float, *, channel: str | None = None, falling: bool = False
    ) -> Tensor:
        """``(draws, N)`` times from ``now`` until the prediction first rises, or falls, to a limit.

        They are interpolated between the design's times, which should be close together, and are
        infinite for a draw that outlasts them.
        """
        curves = self.draws[..., choose(self.channels, channel, "channel")[0]].double()
        excess = (limit - curves if falling else curves - limit).nan_to_num(torch.inf)
        times = (self.times - self._earlier - self.now[:, None]).expand_as(excess)
        past = (excess >= 0) & (times >= 0)
        index = past.int().argmax(2, keepdim=True)
        (a, b), (start, end) = (
            [x.gather(2, i)[..., 0] for i in ((index - 1).relu(), index)] for x in (excess, times)
        )
        share = torch.where((a < 0) & b.isfinite(), a / (a - b), 1.0)
        life = torch.where(past.any(2), start.lerp(end, share).relu(), torch.inf)
        if lasting := float(life.isinf().double().mean()):
            message = f"{lasting:.1%} of the draws outlast the design's times, and are infinite."
            warnings.warn(f"{message} Give it later ones to see them fail.", stacklevel=2)
        return life.masked_fill(curves.isnan().all(2).all(0), torch.nan)

    def plot(
        self, subjects: Any = None, *, channel: str | None = None, axes: Any = None
    ) -> np.ndarray:
        """The measurements, the median, and 50% and 90% bands, by default of the first subjects."""
        ids, index = self.ids.tolist(), choose(self.channels, channel, "channel")[0]
        rows = choose(ids, ids[:_SHOWN] if subjects is None else subjects, "subjects")
        axes = panels(axes, len(rows), (3.2, 2.5) if len(rows) > 1 else (6.0, 4.0))
        for ax, row in zip(axes, rows, strict=True):
            levels, times = [0.05, 0.25, 0.5, 0.75, 0.95], (self.times - self._earlier)[row].cpu()
            curves = np.nanquantile(self.draws[:, row, :, index].cpu(), levels, axis=0)
            for band in (curves[::4], curves[1:4:2]):
                ax.fill_between(times, *band, color="C0", alpha=0.2, linewidth=0)
            ax.plot(times, curves[2], color="C0")
            if (past := self._past) is not None:
                column = past.channels[1][index]
                fields = (reported_times(past), past.observed)
                seen = past.measured[row, :, column].cpu()
                if past.data is not None and seen.any():  # only the present run of the clock
                    seen = seen & (origins(past.data)[row] == origins(past.data)[row][seen][-1])
                ax.plot(*(x[row, :, column].cpu()[seen] for x in fields), "ko", ms=3)
            label(ax, title=f"subject {ids[row]}", xlabel="time", ylabel=self.channels[index])
        return axes

    def __repr__(self) -> str:
        draws, subjects, times, _ = self.draws.shape
        return f"Forecast({subjects} subjects, {times} times, {self.channels}, {draws} draws)"


def forecast(
    fit: Fit, data: Data | None, design: Any, *, draws: int = 1000, seed: int | None = 0
) -> Forecast:
    """Each subject's predictions at the design's times, given its own measurements.

    The subject's parameters are uncertain, and for an SDE its present state and its future noise
    are too. At a time within its data, an SDE's state is that given the values up to then.

    Args:
        fit: A fit that has its model.
        data: The subjects so far, who need not be the fitted ones. None for new subjects.
        design: Times; or `Trajectories` of the same subjects, or of one for all. What it leaves out
            is the data's. Doses and changing covariates from the last measurement on follow the
            data's, and any others replace them. A clock that restarts is the last occasion's.
        draws: How many to return for each subject.
        seed: Of those draws.
    """
    check_count("draws", draws, _FEW)
    with running(fit, design if data is None else data, seed, design=True) as fitted:
        bound, past, states, exact = fitted.bound, None, None, None
        ahead, own, table = fitted, None, bound.subjects.table
        if data is not None:
            past, ahead = fitted.study(), fitted.under(continued(bound.subjects, design))
            plan = _filter_of(fitted)
            costly = plan is not None and plan.work > _MUCH_WORK
            own = _posterior(fitted, _FEW if costly else min(draws, _POSTERIOR))
        study, count = ahead.study(), len(bound)
        if own is not None and plan is not None:
            curves, states, exact = _filtered(fitted, ahead, plan, own, draws)
        else:
            own = own and {k: x[torch.arange(draws) % len(x)] for k, x in own.items()}
            curves = cohort_of(ahead, draws * count, own).predictions.unflatten(0, (draws, count))
    _judge(curves, bound.subjects.ids, stochastic=states is not None)
    mean, spread = _mean_and_sd(curves)
    if exact is not None:
        mean, spread = (x + 0 * mean for x in exact)  # NaN where there is no forecast
    times, earlier = reported_times(study)[..., 0].to(mean.device), torch.zeros(())
    now = times[:, 0]
    if table is not None and study.data is not None:
        last = last_measured(table)[:, None].to(table.times)
        now = own_times(table, last)[:, 0].to(now)
        earlier = origins(table, last) - origins(study.data)
    labels = bound.subjects.ids, study.channels[0]
    return Forecast(mean, spread, curves, times, *labels, now, states, past, earlier.to(now))


def _filter_of(fitted: Fitted) -> Filter | None:
    if not fitted.bound.plain.stochastic:
        return None
    if fitted.bound.subjects.table is None:
        raise TypeError("A forecast of an SDE needs its data as Trajectories.")
    try:
        return fitted.joint().runner.filter
    except OutOfReach as error:
        raise ValueError(f"These subjects' states cannot be filtered: {error}.") from None


def _posterior(fitted: Fitted, count: int) -> Values:
    return checked_posterior(fitted, count).values if fitted.bound.plain.latent(True) else {}


def present(fitted: Fitted, plan: Filter, own: Values, times: Tensor) -> State:
    """``(count, N, T, ...)`` states at past times, for these values; NaN after a collapse."""
    bound, count = fitted.bound, len(next(iter(own.values()), [0]))
    wider, places = paths.with_times(cast(Trajectories, bound.subjects.table), times)
    bound, parts = replace(bound, subjects=bound.subjects.with_table(wider)), []
    for sensor in plan.sensors(bound, fitted.shared, own, count):
        filtered, copies = plan.run(sensor), len(sensor.bound) // len(bound)
        lost = paths.collapsed(filtered, Study(sensor.posed[1].sites).measured)
        where = torch.arange(len(lost))[:, None], places.repeat(copies, 1)
        mean, root = (x[where] for x in filtered.state)
        parts.append((mean.masked_fill(lost[:, None, None], torch.nan), root))
    return State(*(torch.cat(x).unflatten(0, (count, -1)) for x in zip(*parts, strict=True)))


def _filtered(
    fitted: Fitted, ahead: Fitted, plan: Filter, own: Values, draws: int
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
    """Draws of the predictions and of the states; and the exact moments, of a linear model."""
    study, subjects = ahead.study(), len(ahead.bound)
    now = last_measured(cast(Trajectories, fitted.bound.subjects.table))
    times = study.times[..., 0].expand(subjects, -1)
    earlier = (times < now[:, None])[..., None]
    inside = int(earlier.any(0).sum())  # the times are in order
    past_times = torch.cat([times[:, :inside].minimum(now[:, None]), now[:, None]], 1)
    known = present(fitted, plan, own, past_times)
    count, column = len(known.mean), torch.arange(times.shape[1]).clamp(max=inside)

    def predicted(sensor: Sensor, states: Tensor) -> Tensor:
        mean = sensor.run(states).moment("mean")[0][..., study.channels[1]]
        return mean.masked_fill(states.isnan().flatten(1).any(1)[:, None, None], torch.nan)

    def continuing(index: Tensor) -> tuple[Sensor, Any, State]:
        values = {name: x[index] for name, x in own.items()}
        sensor = Sensor.of(ahead.bound, ahead.shared, values, len(index))
        sde = paths.resumed(sensor.posed[0], now.repeat(len(index)))
        return sensor, sde, State(*(x[index].flatten(0, 1) for x in known))

    curves, states, size = [], [], known.mean.shape[-1]
    per_copy = subjects * size * (times.shape[1] * size + 200)
    for index in (torch.arange(draws) % count).split(max(1, 2**23 // per_copy)):
        sensor, sde, state = continuing(index)
        drawn = state.mean + (state.root @ torch.randn_like(state.mean)[..., None])[..., 0]
        future = paths.simulated(plan, sde, drawn[:, -1])
        states.append(torch.where(earlier.repeat(len(index), 1, 1), drawn[:, column], future))
        curves.append(predicted(sensor, states[-1]))
    dtype = study.sites[0].simulated.dtype
    curve_draws, state_draws = (
        torch.cat(x).unflatten(0, (draws, -1)).to(dtype) for x in (curves, states)
    )
    if not (plan.linear and paths.is_gaussian_process(sde, states[-1])):
        return curve_draws, state_draws, None
    sensor, sde, state = continuing(torch.arange(count))
    later = paths.moments(plan, sde, State(*(x[:, -1] for x in state)))
    before = earlier.repeat(count, 1, 1)
    mean = torch.where(before, state.mean[:, column], later.mean)
    root = torch.where(before[..., None], state.root[:, column], later.root)
    members = placed(State(mean.flatten(0, 1), root.flatten(0, 1)), signs(size).to(mean))
    predictions = torch.cat([predicted(sensor, x.view_as(mean)) for x in members])
    centre, sd = _mean_and_sd(predictions.unflatten(0, (-1, subjects)))
    return curve_draws, state_draws, (centre.to(dtype), sd.to(dtype))


def _mean_and_sd(draws: Tensor) -> tuple[Tensor, Tensor]:
    mean = draws.nanmean(0)
    return mean, (draws - mean).square().nanmean(0).sqrt()


def _judge(curves: Tensor, ids: np.ndarray, stochastic: bool) -> None:
    """Blank a subject that most draws fail for, since the rest would mislead."""
    failed = curves.isnan().flatten(2).all(2).double().mean(0)
    cause = "the solver failed"
    if stochastic:
        cause = f"the filter collapsed, as the model cannot follow the last values, or {cause}"
    if (lost := failed > 0.5).any():
        message = (
            f"There is no forecast for subject(s) {listed(ids[lost.cpu().numpy()])}: {cause}. Look "
            "for a mistyped value, a noise that is too small, or a design that diverges."
        )
        if lost.all():
            raise ValueError(message)
        warnings.warn(message, stacklevel=3)
        curves[:, lost] = torch.nan
    if share := float(failed[~lost].mean()):
        warnings.warn(f"For {share:.2%} of the draws {cause}. They are left out.", stacklevel=3)
