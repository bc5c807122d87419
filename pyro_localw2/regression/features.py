"""A subject's design and measurements as one vector, on scales that the training data set."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from ..data import Trajectories
from .cohorts import UnlikeTrainingError

_COMPONENTS = 32
"""Of each scale. What they leave of a long trajectory is noise, of which the size is kept."""
_FLOOR = 1e-4
"""The least variance of a component, as a share of a value's, so that rounding is not magnified."""
_SAME = 1e-5
"""Designs that differ by a smaller share than this differ only by rounding."""
_MOST_DESIGNS = 2048


def design_of(data: Trajectories) -> dict[str, Tensor]:
    """All that the model is told of each subject, as ``(N, k)`` under a name for messages."""
    count, shape = len(data), data.mask.shape
    parts = {"times": data.times.expand(count, -1), "start": data.start.expand(count)}
    parts |= {} if data.initial is None else {"initial state": data.initial}
    for name, values in sorted(data.covariates.items()):
        if name in data.levels:  # under its labels, since the codes depend on who is present
            for code in values.unique().tolist():
                parts[f"covariate {name} = {data.levels[name][code]}"] = values == code
        else:
            parts[f"covariate {name}"] = values
    for name, steps in sorted(data.varying.items()):
        both = (x.expand(count, -1) for x in (steps.times, steps.values))
        parts[f"covariate {name}"] = torch.cat([x.double() for x in both], 1)
    if data.doses is not None:
        dose_fields = (getattr(data.doses, x.name).double() for x in fields(data.doses))
        parts["doses"] = torch.cat([x.expand(count, -1) for x in dose_fields], 1)
    for name, limit in (("lower limit", data.lower), ("upper limit", data.upper)):
        parts |= {} if limit is None else {name: limit.expand(shape)}
    flat = {name: x.detach().cpu().double().reshape(count, -1) for name, x in parts.items()}
    return {name: x.nan_to_num(0, 0, 0) for name, x in flat.items()}


@dataclass(frozen=True)
class Designs:
    """The designs of the training subjects."""

    widths: dict[str, int]
    rows: Tensor
    """Distinct ones."""

    @staticmethod
    def of(cohorts: list[Trajectories]) -> "Designs":
        designs = [design_of(x) for x in cohorts]
        widths = {name: x.shape[1] for parts in designs for name, x in parts.items()}
        rows = torch.cat([_joined(widths, parts) for parts in designs]).unique(dim=0)
        extremes = torch.cat([rows.argmin(0), rows.argmax(0)])
        kept = torch.cat([extremes, torch.randperm(len(rows))[:_MOST_DESIGNS]]).unique()
        return Designs(widths, rows[kept])

    def read(self, data: Trajectories, *, near: bool) -> Tensor:
        """The columns that vary, in SDs. With ``near``, each subject must be like a known one."""
        rows, low, high = _joined(self.widths, design_of(data)), *self.rows.aminmax(dim=0)
        slack = _SAME * high.abs().maximum(low.abs())
        varies = high - low > slack
        scale = self.rows[:, varies].std(0) if varies.any() else low[varies]
        scaled, known = ((x - (low + high) / 2)[:, varies] / scale for x in (rows, self.rows))
        differs = (((rows - low).abs() > slack) & ~varies).any(0)
        if near and varies.any():
            apart = torch.cdist(known, known).fill_diagonal_(torch.inf).amin(1)
            # A few levels, as of a dose, say nothing of what lies between them.
            reach = 1e-3 if len(known) < 16 else float(apart.max()) * 2
            distance, nearest = torch.cdist(scaled, known).min(1)
            if distance.max() > reach:
                worst = distance.argmax()
                column = (scaled[worst] - known[nearest[worst]]).abs().argmax()
                differs[varies.nonzero()[column]] = True
        if differs.any():
            names = [name for name, width in self.widths.items() for _ in range(width)]
            raise UnlikeTrainingError(
                f"its design differs in the {names[int(differs.nonzero()[0])]}"
            )
        return scaled.float()


def _joined(widths: dict[str, int], parts: dict[str, Tensor]) -> Tensor:
    absent = parts["start"].new_zeros(len(parts["start"]), 1)
    parts = {name: absent for name in widths if " = " in name} | parts
    for name in (*widths, *parts):
        if name not in parts or parts[name].shape[1] != widths.get(name):
            raise UnlikeTrainingError(f"its design differs in the {name}")
    return torch.cat([parts[name] for name in widths], 1)


@dataclass(frozen=True)
class Scales:
    """Reads values on a linear and on a logarithmic scale, each whitened.

    A network would be slow to see the small differences between nearby times, which hold the noise.
    """

    knees: Tensor
    """``(2, 1, 1, D)``: below these sizes ``asinh`` is linear."""
    offset: Tensor
    centre: Tensor
    axes: Tensor
    sds: Tensor
    gaps: Tensor
    """``(T * D,)``: which values are missing for only some subjects."""
    planned: Tensor
    """Which are measured for any."""

    @staticmethod
    def of(values: Tensor) -> "Scales":
        """From ``(n, T, D)``, with NaN in the gaps."""
        flat, seen = values.double().flatten(0, 1), ~values.isnan().flatten(1)
        offset = flat.nanmedian(0).values.nan_to_num(0.0)
        sizes = [(flat - offset).abs(), flat.abs()]
        sizes = [x.masked_fill(x == 0, torch.nan)[:1_000_000] for x in sizes]
        knees = torch.stack([x.nanquantile(q, 0) for x, q in zip(sizes, (0.9, 0.02), strict=True)])
        knees = knees.nan_to_num(1.0)[:, None, None]
        offset = torch.stack([offset, 0 * offset])[:, None, None]
        both = _filled(((values - offset) / knees).asinh()).flatten(2) * seen.any(0)
        centre = both.mean(1, keepdim=True)
        variances, axes = torch.linalg.eigh((both - centre).mT @ (both - centre) / len(values))
        floor = _FLOOR * variances.mean(1, keepdim=True) + 1e-12
        sds = (variances + floor).sqrt().flip(1)[:, None, :_COMPONENTS]
        axes = axes.flip(2)[..., :_COMPONENTS]
        return Scales(knees, offset, centre, axes, sds, seen.any(0) & ~seen.all(0), seen.any(0))

    def read(self, values: Tensor, design: Tensor) -> Tensor:
        """``(n, features)`` of the subjects that have a measurement."""
        if (shape := values.shape[1:]).numel() != len(self.planned):
            raise UnlikeTrainingError(f"it has {shape[1]} channels, not {self.knees.shape[3]}")
        values = values.detach().cpu()
        seen = ~values.isnan().flatten(1)
        if not (present := seen.any(1)).all():
            values, design, seen = values[present], design[present], seen[present]
        if not self.gaps.any() and (self.planned & ~seen).any():
            raise UnlikeTrainingError("it has missing values, and they had none")
        both = _filled(((values - self.offset) / self.knees).asinh()).flatten(2) * self.planned
        scores = (both - self.centre) @ self.axes
        parts = [scores / self.sds]
        if len(self.planned) > _COMPONENTS:
            rest = (both - self.centre).square().sum(2) - scores.square().sum(2)
            parts.append((rest[..., None] / self.sds[..., -1:] ** 2 + 0.01).log() / 2)
        flat = torch.cat(parts, 2).permute(1, 2, 0).flatten(1)
        return torch.cat([flat.float(), design, 1 - seen[:, self.gaps].float()], 1)


def _filled(values: Tensor) -> Tensor:
    """Gaps along the axis of times, filled by a line between their neighbours."""
    seen, count = ~values.isnan(), values.shape[-2]
    if seen.all():
        return values
    index = torch.arange(count)[:, None].expand(values.shape)
    before = index.masked_fill(~seen, -1).cummax(-2).values
    after = index.masked_fill(~seen, count).flip(-2).cummin(-2).values.flip(-2)
    before, after = before.where(before >= 0, after), after.where(after < count, before)
    ends = [values.gather(-2, x.clamp(0, count - 1)) for x in (before, after)]
    share = ((index - before) / (after - before).clamp(min=1)).to(values)
    return ends[0].lerp(ends[1], share).nan_to_num(0.0)
