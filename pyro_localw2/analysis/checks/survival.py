"""The predictive check of an event: Kaplan-Meier curves of the data and of simulated studies.

Both are treated alike. A subject is at risk from its start until its first event, an event of
another kind that ends its follow-up, or the end of that follow-up. An event that is only known to
lie between two visits is given a time there by the model, which is fair to any plan of visits.
"""

from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ...data import Trajectories
from ...data.stated import as_written
from ...model.observations import Observation
from ...model.outcomes import Hazard
from ...model.run import Run, Values
from ..running import Fitted
from ..times import at_times

_POINTS, _FINER = 41, 4
_PEERS, _GROUPS = 30, 12


class _Records(NamedTuple):
    """``(N,)`` times of one kind of event."""

    followed: np.ndarray
    """Of the last record, and ``-inf`` if there is none."""
    event: np.ndarray
    """Of the first record of an event, and ``inf`` if there is none."""
    before: np.ndarray
    """Of the record before that one, or that one itself if it is at the event's exact time."""

    @staticmethod
    def of(site: Observation) -> "_Records":
        seen, had = site.measured.any(2).cpu().numpy(), site.happened[..., 0].cpu().numpy()
        times = as_written(cast(Trajectories, site.data).times).expand(seen.shape).numpy()
        event = np.where(had, times, np.inf).min(1)
        before = np.where(seen & (times < event[:, None]), times, -np.inf).max(1)
        exact = cast(Hazard, site.base).exact
        return _Records(np.where(seen, times, -np.inf).max(1), event, event if exact else before)

    def ends(self, other: "_Records") -> bool:
        """Whether the other kind was never looked for after this one."""
        return bool((other.followed <= self.event).all())


def survival_curves(
    fitted: Fitted, site: Observation, strata: np.ndarray, n: int
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """For each stratum its times, and ``(1 + n, times)`` shares with no event, the data's first."""
    data, records = cast(Trajectories, site.data), _Records.of(site)
    kinds = {
        x.name: _Records.of(x) for x in fitted.bound.plain.sites if x.is_event and x.data is data
    }
    ending = [k for k, x in kinds.items() if np.isfinite(x.event).any() and x.ends(records)]
    kinds = {name: kinds[name] for name in (site.name, *ending)}
    present, entry = records.followed > -np.inf, _entry(fitted, site)
    span = entry[present].min(), records.followed.max()
    grid, fine = (np.linspace(*span, (_POINTS - 1) * k + 1) for k in (1, _FINER))
    visits = np.unique(as_written(data.times).expand(len(data), -1)[site.measured.any(2).cpu()])
    if not cast(Hazard, site.base).exact and len(visits) <= _POINTS:
        grid = np.union1d(visits, grid[:1])
    times = _event_times(fitted, data, kinds, np.maximum(np.union1d(fine, grid), entry[:, None]), n)

    ended = np.any([np.isfinite(kinds[name].event) for name in ending] or [~present], 0)
    for label in np.unique(strata[present]):
        rows = (strata == label) & present
        followed = records.followed[rows]
        until = np.tile(followed, (1 + n, 1))
        # Follow-up may go with the covariates, so it is drawn among subjects of like risk.
        order = np.argsort(times[f"{site.name} risk"][rows], kind="stable")
        for peers in np.array_split(order, np.clip(len(order) // _PEERS, 1, _GROUPS)):
            until[1:, peers] = _follow_up(
                entry[rows][peers], followed[peers], ended[rows][peers], n
            )
        for name in (x for x in ending if x != site.name):
            until = np.minimum(until, times[name][:, rows])
        events = times[site.name][:, rows]
        pairs = zip(np.minimum(events, until), events <= until, strict=True)
        yield label, grid, np.array([_kaplan_meier(entry[rows], *x, grid) for x in pairs])


def _entry(fitted: Fitted, site: Observation) -> np.ndarray:
    """Each subject's start, or time 0 where the model has it at risk before that."""
    data = cast(Trajectories, site.data)
    start = data.start.to(data.times)
    design = at_times(data, start[..., None].expand(*start.shape, 2))
    run = fitted.under(fitted.bound.subjects.with_table(design)).bound.plain
    early = (_cumulative(run, site.name)[0, :, 0] > 1e-9).cpu().numpy()
    written = as_written(start).expand(len(data)).numpy()
    return np.where(early, np.minimum(written, 0), written)


def _cumulative(run: Run, name: str) -> Tensor:
    """``(copies, N, T)``."""
    site = next(x for x in run.sites if x.name == name)
    return site.tidy(cast(Hazard, site.base).cumulative)[..., 0].expand(run.copies, -1, -1)


def _event_times(
    fitted: Fitted, data: Trajectories, kinds: dict[str, _Records], grid: np.ndarray, n: int
) -> dict[str, np.ndarray]:
    """``(1 + n, N)`` times of each kind's first event, the data's first; NaN if a solve failed.

    Each kind also has a ``risk``: the mean logarithm of each subject's last cumulative hazard.
    """
    times = torch.tensor(grid[0] if (grid == grid[0]).all() else grid).to(data.times)
    design = at_times(data, times)

    def read(run: Run) -> Values:
        draws, clock = {}, torch.from_numpy(grid).expand(run.copies, -1, -1)
        for name, records in kinds.items():
            hazard = _cumulative(run, name).cpu().double().nan_to_num().cummax(2).values
            level = torch.empty_like(hazard[..., 0]).exponential_()
            time = _through(level, hazard, clock).masked_fill(level > hazard[..., -1], torch.inf)
            ends = (torch.from_numpy(x).expand_as(level) for x in (records.before, records.event))
            left, right = ((-_through(x, clock, hazard)).exp() for x in ends)
            draws[name] = time.masked_fill(run.failed().cpu(), torch.nan)
            reached = -left.lerp(right, torch.rand_like(level)).log()
            draws[f"{name} within"] = _through(reached, hazard, clock)
            draws[f"{name} risk"] = hazard[..., -1].clamp(min=1e-30).log()
            draws[f"{name} chance"] = (left - right).masked_fill(run.failed().cpu(), 0)
        return draws

    drawn, times_of = fitted.under(fitted.bound.subjects.with_table(design)).map(read, n), {}
    for name, (_, event, before) in kinds.items():
        times_of[f"{name} risk"] = drawn[f"{name} risk"].mean(0).numpy()
        chosen = (drawn[f"{name} chance"].T.relu() + 1e-300).multinomial(1).T
        within = drawn[f"{name} within"].gather(0, chosen)[0].numpy()
        within = np.where(before < event, within.clip(np.nextafter(before, np.inf), event), event)
        observed = np.where(np.isfinite(event), within, np.inf)
        times_of[name] = np.vstack([observed, drawn[name].numpy()])
    return times_of


def _through(at: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Interpolate ``(..., T)`` rising curves, each at one place, and hold their ends."""
    right = torch.searchsorted(x.contiguous(), at[..., None].contiguous()).clamp(1, x.shape[-1] - 1)
    (x0, x1), (y0, y1) = ([z.gather(-1, i)[..., 0] for i in (right - 1, right)] for z in (x, y))
    return y0.lerp(y1, ((at - x0) / (x1 - x0)).nan_to_num().clamp(0, 1))


def _follow_up(entry: np.ndarray, followed: np.ndarray, ended: np.ndarray, n: int) -> np.ndarray:
    """``(n, N)``: how long each would be followed; if an event hid that, as the rest were."""
    times = np.unique(followed)
    stays = np.append(1.0, _kaplan_meier(entry, followed, ~ended, times))
    first = np.searchsorted(times, followed)
    reach = stays[first] * torch.rand(n, len(followed)).cpu().numpy()
    drawn = np.searchsorted(-stays[1:], -reach).clip(first, len(times) - 1)
    return np.where(ended, times[drawn], followed)


def _kaplan_meier(
    entry: np.ndarray, end: np.ndarray, event: np.ndarray, grid: np.ndarray
) -> np.ndarray:
    solved = ~np.isnan(end)
    times, events = np.unique(end[event & solved], return_counts=True)
    at_risk = np.searchsorted(np.sort(entry[solved]), times) - np.searchsorted(np.sort(end), times)
    free = np.append(1.0, np.cumprod(1 - events / np.maximum(at_risk, events)))
    return free[np.searchsorted(times, grid, "right")]
