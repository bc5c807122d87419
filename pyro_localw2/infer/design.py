"""What is known to differ between subjects, as a space in which to find neighbours."""

import torch
from torch import Tensor

from ..data import Trajectories


def design_of(data: Trajectories) -> list[Tensor]:
    """Initial states, covariates and total doses, each with a row for each subject."""
    groups = [] if data.initial is None else [data.initial]
    for name, values in data.covariates.items():
        groups.append(torch.nn.functional.one_hot(values) if name in data.levels else values)
    groups += [x.values.mean(-1) for x in data.varying.values() if x.values.dim() == 2]
    if data.doses is not None and data.doses.subjects is not None:
        groups.append((data.doses.amounts * (1 + data.doses.additional)).sum(1))
    return groups


def standardised(groups: list[Tensor]) -> Tensor | None:
    """The columns that vary, side by side, in units of their SDs. None if there are none."""
    columns = []
    for group in groups:
        group = group.detach().cpu().double().reshape(len(group), -1)
        sd = group.std(0, correction=0)
        varies = (sd > 1e-6 * sd.max()) & (sd > 1e-7 * group.abs().amax(0))
        columns.append(((group - group.mean(0)) / sd)[:, varies])
    design = torch.cat(columns, 1) if columns else torch.empty(0, 0)
    return design.float() if design.shape[1] else None
