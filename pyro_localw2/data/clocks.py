"""The two clocks of a study, and the one place that converts between them.

A solver needs times that never step back, so ``data.times`` has the occasions laid end to end.
Whatever a user reads or states is on the table's own clock, which may restart.
"""

from dataclasses import fields

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .doses import Doses, dosing_span, unroll
from .stated import as_written, difference
from .stepwise import Stepwise
from .trajectories import Trajectories, stated_of


def restarts(data: Trajectories | None) -> bool:
    stated = None if data is None else stated_of(data)
    return stated is not None and stated.restarts


def origins(data: Trajectories, times: Tensor | None = None) -> Tensor:
    """``(N, T)``: where on the solver's clock the table's own clock last read 0."""
    times = (data.times if times is None else times).cpu().expand(len(data), -1)
    if not restarts(data) or (doses := data.doses) is None:
        return torch.zeros(times.shape, dtype=torch.float64, device="cpu")
    resets = doses.times.masked_fill(~doses.reset, torch.inf).cpu().to(times.dtype)
    resets, order = resets.expand(len(data), -1).sort(stable=True)
    origin = doses.origin.cpu().expand(len(data), -1).gather(1, order)
    passed = torch.searchsorted(resets.contiguous(), times.contiguous(), right=True)
    return pad(origin, (1, 0)).gather(1, passed)


def own_times(data: Trajectories, times: Tensor | None = None) -> Tensor:
    """``(N, T)`` float64 on the CPU: the data's times, or others, as its table would give them."""
    times = (data.times if times is None else times).detach().cpu()
    shifted = difference(as_written(times).expand(len(data), -1), origins(data, times))
    if (stated := stated_of(data)) is None:
        return shifted
    exact = stated.look_up(times.double().expand(len(data), -1))
    return torch.where(exact.isnan(), shifted, exact)


def own_occasions(data: Trajectories) -> np.ndarray | None:
    """``(N, T)``: the table's label of each time's occasion, or else its number from 1."""
    if data.occasion is not None:
        codes = data.varying[data.occasion].at(data.times).expand(len(data), -1).cpu().numpy()
        labels = () if (stated := stated_of(data)) is None else stated.occasions
        return np.array(labels)[codes.astype(int)] if labels else codes
    if data.occasions is None:
        return None
    return 1 + data.occasions.at(data.times).expand(len(data), -1).long().cpu().numpy()


def last_measured(data: Trajectories) -> Tensor:
    """``(N,)`` times, which for a subject with no value is its start."""
    times, seen = data.times.expand(len(data), -1).double(), data.mask.any(2)
    return torch.where(seen, times, data.start[..., None].to(times)).amax(1)


def last_record(data: Trajectories) -> Tensor:
    """``(N,)``: the time of each subject's last sample, dose, covariate or other row."""
    stated = stated_of(data)
    ends = [data.times[..., -1]]
    if stated and stated.last is not None and (stated.laid == data.times.cpu()).all():
        ends = [stated.last]  # unless a time was corrected since
    ends += [x.times[..., -1] for x in data.varying.values()]
    ends += [] if data.doses is None else [dosing_span(data.doses)[1]]
    return torch.stack([x.detach().cpu().double().expand(len(data)) for x in ends]).amax(0)


def breaks_of(data: Trajectories, until: float) -> Tensor:
    """``(N, E)`` times at which the design makes a curve jump or bend, padded with infinity."""
    breaks = [x.times for x in data.varying.values()]
    if data.doses is not None:
        events = unroll(data.doses, until)
        lasts = torch.where(events.rate > 0, events.amounts / events.rate, torch.inf)
        breaks += [events.times, events.times + lasts]
    columns = [x.detach().cpu().to(data.times.dtype).double().expand(len(data), -1) for x in breaks]
    return torch.cat([torch.empty(len(data), 0, dtype=torch.float64, device="cpu"), *columns], 1)


def without_later_periods(data: Trajectories, until: Tensor) -> Trajectories:
    """The design as if the clock that runs at these ``(N,)`` times never restarted."""
    if not restarts(data) or data.doses is None:
        return data
    when = until[:, None].to(data.times)
    kept = origins(data, data.doses.times.to(when)) <= origins(data, when)
    doses = {x.name: getattr(data.doses, x.name) * kept.to(when.device) for x in fields(Doses)}
    varying = {
        name: Stepwise(x.times, torch.where(x.times > when, x.at(when), x.values), hold=x.hold)
        for name, x in data.varying.items()
    }
    return data.replace(doses=Doses(**doses), varying=varying)


def doses_before(data: Trajectories) -> tuple[Tensor, Tensor]:
    """``(N, T)``: at each time, how many times of dosing there have been, and the time since.

    A trough that is taken at the time of a dose belongs to the dose before. A sample before the
    first dose of its period belongs to that dose, and has a negative time.
    """
    assert data.doses is not None
    times = data.times.detach().cpu().expand(len(data), -1).contiguous()

    events = unroll(data.doses.to("cpu"), float(times.max()))
    at = events.times.to(times.dtype)
    due = torch.where(events.observed_first, at.nextafter(at + 1 + at.abs()), at)

    def passed(flags: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        when, order = due.masked_fill(~flags, torch.inf).expand(len(data), -1).sort(stable=True)
        given = at.masked_fill(~flags, torch.inf).expand(len(data), -1).gather(1, order)
        count = torch.searchsorted(when.contiguous(), query, right=True)
        return count, pad(given, (0, 1), value=torch.inf)

    count, given = passed((events.amounts > 0) | events.steady_state, times)
    resets, reset_at = passed(events.reset, times)
    last, following = given.gather(1, (count - 1).relu()), given.gather(1, count)
    since = reset_at.gather(1, (resets - 1).relu()).masked_fill(resets == 0, -torch.inf)
    # A clock may also restart some rows before its reset.
    waits = (count == 0) | (last < since) | (origins(data, last) != origins(data))
    index = torch.where(waits & following.isfinite(), count, (count - 1).relu())
    number = pad(given.diff() > 0, (1, 0), value=True).cumsum(1).gather(1, index)
    dose = given.gather(1, index)
    stated, dosed = own_times(data), dose.isfinite()
    dose = torch.where(dosed, dose, times)
    elapsed = difference(stated + origins(data), own_times(data, dose) + origins(data, dose))
    return number * dosed, torch.where(dosed, elapsed, stated)
