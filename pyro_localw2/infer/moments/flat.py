"""Which parameters, combinations and spreads an information matrix does not pin down."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_LEFT = 0.5
"""The data pin something down if they leave less than this share of its prior's SD."""
_INVOLVED = 0.05
COVARIANCE_UNIT = 0.6
"""About the SD of a correlation of which nothing is known."""


@dataclass(frozen=True)
class Unknown:
    """A scalar in unconstrained space: the centre of a population, or a shared value."""

    label: str
    log: bool
    unit: float
    """Its prior's SD."""


@dataclass(frozen=True)
class Information:
    """The matrix is in prior units, over ``unknowns``, the variances, and then the covariances."""

    matrix: Tensor
    unknowns: list[Unknown]
    varying: int
    """So many of the first unknowns have a population, and so a variance."""


class Flat(NamedTuple):
    groups: list[tuple[str, ...]]
    spreads: list[str]
    notices: list[str]
    left: Tensor
    """The share of its prior's SD that the data leave, for each row of the matrix."""

    @property
    def sites(self) -> list[str]:
        return sorted({*self.spreads, *(label for group in self.groups for label in group)})


def flat_directions(information: Information) -> Flat:
    unknowns, count = information.unknowns, len(information.unknowns)
    values, axes = torch.linalg.eigh(information.matrix)
    posterior = axes / (1 + values.clamp(min=0)) @ axes.T
    left = posterior.diagonal().sqrt()
    weak = _weak_groups(posterior[:count, :count])
    varying = [[index for index in members if index < information.varying] for members, _ in weak]
    # Sites that trade with each other trade spread too; one that trades with a shared value cannot.
    loose = {index for members in varying if len(members) > 1 for index in members}
    loose |= {index for index in range(information.varying) if left[count + index] > _LEFT}
    spreads = [unknowns[index].label for index in sorted(loose)]
    notices = [_words([unknowns[i] for i in members], direction) for members, direction in weak]
    if spreads:
        notices.append(
            f"The fitted spread of {_joined(spreads)} is mostly the prior's: the data cannot tell "
            "it from others as plausible. Make such a site shared, or measure where it matters."
        )
    named = {index for members, _ in weak for index in members}
    rows = sorted(named | {count + index for index in loose})
    if leaning := [unknowns[i].label for i in _leaning(posterior, rows, count) if i not in named]:
        notices.append(
            f"The estimates of {_joined(leaning)} lean on those, and may be further off than their "
            "standard errors say."
        )
    groups = [tuple(unknowns[i].label for i in members) for members, _ in weak]
    return Flat(groups, spreads, notices, left)


def _leaning(posterior: Tensor, flat: list[int], count: int) -> list[int]:
    """Which of the first ``count`` unknowns owe much of their variance to the ``flat`` rows.

    Much is a half, or a tenth if that is over `_INVOLVED` prior SDs: the simulations' own noise
    lends every precise estimate a little.
    """
    if not flat:
        return []
    across = posterior[flat, :count]
    owed = (across * torch.linalg.solve(posterior[flat][:, flat], across)).sum(0)
    variance = posterior.diagonal()[:count]
    much = (variance / 10).clamp(min=_INVOLVED**2).minimum(variance / 2)
    return (owed > much).nonzero()[:, 0].tolist()


def _weak_groups(posterior: Tensor) -> list[tuple[list[int], Tensor]]:
    """Unknowns that share flat directions, with the flattest direction among each set of them."""
    from scipy.sparse.csgraph import connected_components

    values, axes = torch.linalg.eigh(posterior)
    flat = values > _LEFT**2
    weak = axes[:, flat] * values[flat] @ axes[:, flat].T
    variances = weak.diagonal()
    involved = (variances > _INVOLVED**2 * _LEFT**2) & (variances > posterior.diagonal() / 2)
    correlated = weak.abs() > 0.3 * (variances * variances[:, None]).sqrt()
    linked = correlated & involved & involved[:, None]
    component = torch.from_numpy(connected_components(linked.numpy())[1])
    groups = [(involved & (component == x)).nonzero()[:, 0] for x in component[involved].unique()]
    directions = [torch.linalg.eigh(weak[members][:, members])[1][:, -1] for members in groups]
    return [(members.tolist(), x) for members, x in zip(groups, directions, strict=True)]


def _words(members: list[Unknown], direction: Tensor) -> str:
    names = _joined([member.label for member in members])
    if len(members) == 1:
        return (
            f"The data do not pin down {names}, so its estimate is mostly the prior's. Fix it at a "
            "known value, or measure where it matters."
        )
    steps = direction * torch.tensor([member.unit for member in members])
    ratios = (steps / steps[0]).tolist()
    moves = [f"{'log ' * x.log}{x.label} by {s:+.2g}" for x, s in zip(members, ratios, strict=True)]
    return (
        f"The data do not pin down {names} separately: moving {_joined(moves)} hardly changes the "
        "predictions. Fix one of them, or sample the combination that the model uses."
    )


def _joined(texts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(texts[:-1]), texts[-1]]))
