"""A subject's future design, joined to its past."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from ..data import Doses, Stepwise, Trajectories
from ..data.clocks import last_measured, last_record, origins, restarts
from ..data.doses import dosing_span
from ..data.stated import as_written
from ..model.subjects import Subjects, matching_rows

BLANK: dict[str, Any] = dict.fromkeys(("values", "lower", "upper"))


def followed_by(past: Doses, future: Doses, rows: int, since: Tensor | None = None) -> Doses:
    """The future's doses, after those of the past that are given before them.

    Where the future begins before ``since``, it takes the place of the past.
    """
    begins = dosing_span(future)[0][:, None]
    begins = begins if since is None else begins.where(begins >= since[:, None], -torch.inf)
    room = ((begins - past.times) / past.interval - 1e-9).nan_to_num(0, 1e9, 0).ceil() - 1
    kept = {x.name: torch.atleast_2d(getattr(past, x.name)) for x in fields(Doses)}
    kept["additional"] = torch.minimum(kept["additional"], room.relu().long())
    kept = {name: x * (past.times < begins) for name, x in kept.items()}
    parts = {name: (x, getattr(future, name)) for name, x in kept.items()}
    return Doses(**{k: torch.cat([x.expand(rows, -1) for x in y], 1) for k, y in parts.items()})


def _changing_to(past: Stepwise, future: Stepwise, since: Tensor) -> Stepwise:
    """As `followed_by`, of a covariate."""
    (old, before), (new, after) = (_steps(x, len(since)) for x in (past, future))
    since = since[:, None].to(new)
    follows, begins = new[:, :1] >= since, new[:, :1]
    if future.hold == "next":  # its first value holds since the record before
        begins = torch.minimum(begins, since.nextafter(since + 1 + since.abs()))
    times = torch.cat([old.to(new).minimum(begins), begins, new[:, 1:]], 1)
    return Stepwise(times, torch.cat([before.to(after).where(follows, after[:, :1]), after], 1))


def _steps(covariate: Stepwise, rows: int) -> tuple[Tensor, Tensor]:
    """``(N, K)`` times from which the values hold, and the values."""
    times = covariate.times.expand(rows, -1)
    if covariate.hold == "next":
        times = torch.cat([times[:, :1], times.nextafter(times + 1 + times.abs())[:, :-1]], 1)
    return times, covariate.values.expand(rows, -1)


def _moved(design: Trajectories, origin: Tensor) -> Trajectories:
    """From a clock that read 0 at these ``(N, 1)`` times, to the solver's."""

    def moved(times: Tensor) -> Tensor:
        return (as_written(times) + origin).to(times)

    doses = design.doses and {x.name: getattr(design.doses, x.name) for x in fields(Doses)}
    return design.replace(
        times=moved(design.times),
        doses=Doses(**doses | {"times": moved(doses["times"])}) if doses else None,
        varying={
            k: Stepwise(moved(x.times), x.values, hold=x.hold) for k, x in design.varying.items()
        },
        **BLANK,
    )


def continued(subjects: Subjects, design: Any) -> Subjects:
    """The subjects at the design's times, with all that it does not state taken from their data."""
    data = subjects.table
    if isinstance(design, tuple) and any(isinstance(x, Trajectories | Tensor) for x in design):
        subjects = Subjects.of(design)
        design = subjects.table
        if data is None or design is None:
            return subjects
    elif data is None:
        raise TypeError("data is a tuple of tensors, so design must be such a tuple too.")
    elif not isinstance(design, Trajectories):
        design = Trajectories(design, subjects=len(data))
    if len(design) not in (1, len(data)):
        raise ValueError(
            f"The design has {len(design)} subjects and the data {len(data)}. Give it the same "
            "ones, or one that serves for all."
        )
    design, now = design[matching_rows(design.ids, data.ids)], last_measured(data)
    if restarts(data) and not restarts(design):
        design = _moved(design, origins(data, last_record(data)[:, None].to(data.times)))
    doses = design.doses or data.doses
    if design.doses and data.doses and design.doses is not data.doses:
        # The margin is for a dose at the very time of a sample, which float32 may have rounded up.
        since = now - now.abs() * torch.finfo(data.times.dtype).eps
        doses = followed_by(data.doses, design.doses, len(data), since)
    if (early := design.times[..., 0].to(data.times) < data.start.to(data.times)).any():
        raise ValueError(
            f"The design of {int(early.sum())} subject(s) begins before their data do. Give times "
            "on the data's own clock."
        )
    varying: dict[str, Stepwise] = data.varying | design.varying
    for name, x in design.varying.items():
        if name in data.varying and (x.times[..., 0] >= now.to(x.times)).any():
            varying[name] = _changing_to(data.varying[name], x, now)
    given = {
        "covariates": data.covariates | design.covariates,
        "levels": data.levels | design.levels,
    }
    future = data.replace(times=design.times, doses=doses, varying=varying, **given, **BLANK)
    return subjects.with_table(future)
