"""Which parameters, combinations and spreads the data do not pin down."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ..infer.result import Fit
from ..model.subjects import Data
from .information import Unknown, information
from .running import running

if TYPE_CHECKING:
    from pandas import DataFrame

_LEFT = 0.5
"""The data pin something down if they leave less than this share of its prior's SD."""
_INVOLVED = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class Identifiability:
    """What `identifiability` returns.

    Attributes:
        groups: The parameters that are not pinned down, each alone or with those it trades with.
        spreads: The sites whose fitted spread is only the prior's.
        notices: The same in words. Empty if all is well.
        table: For each parameter, the share of its prior's SD that the data leave, in its
            ``centre`` and in its ``spread``: 0 is known exactly, and 1 is not learned at all.
    """

    groups: list[tuple[str, ...]]
    spreads: list[str]
    notices: list[str]
    table: "DataFrame"

    def __repr__(self) -> str:
        verdict = self.notices or ["The data pin down every parameter and every spread."]
        return "\n".join([*verdict, self.table.to_string(na_rep="", float_format="{:.2f}".format)])


def identifiability(fit: Fit, data: Data, *, seed: int | None = 0) -> Identifiability:
    """Say what this study cannot tell about the population and the shared values.

    The model is linearised at the fitted medians, and its Fisher information is weighed against
    the priors. So this finds flat directions, and not separate solutions, such as two rates that
    can be swapped. Class shares, covariate slopes of the guide and module weights are taken as
    known.
    """
    import pandas as pd

    with running(fit, data, seed) as fitted:
        found = information(fitted)
    unknowns, count = found.unknowns, len(found.unknowns)
    values, axes = torch.linalg.eigh(found.matrix)
    remaining = axes / (1 + values.clamp(min=0)) @ axes.T
    left = remaining.diagonal().sqrt()
    weak = _weak_groups(remaining[:count, :count])
    own = [[index for index in members if index < found.varying] for members, _ in weak]
    # Sites that trade with each other trade spread too; one that trades with a shared value cannot.
    loose = {index for members in own if len(members) > 1 for index in members}
    loose |= {index for index in range(found.varying) if left[count + index] > _LEFT}
    spreads = [unknowns[index].label for index in sorted(loose)]
    notices = [_words([unknowns[i] for i in members], direction) for members, direction in weak]
    if spreads:
        notices.append(
            f"The fitted spread of {_joined(spreads)} is mostly the prior's: the data cannot tell "
            "it from others as plausible. Make such a site shared, or measure where it matters."
        )
    spread = np.pad(
        left[count:][: found.varying], (0, count - found.varying), constant_values=np.nan
    )
    index = pd.Index([unknown.label for unknown in unknowns], name="site")
    table = pd.DataFrame({"centre": left[:count].numpy(), "spread": spread}, index=index)
    groups = [tuple(unknowns[i].label for i in members) for members, _ in weak]
    return Identifiability(groups, spreads, notices, table)


def _weak_groups(remaining: Tensor) -> list[tuple[list[int], Tensor]]:
    """Unknowns that share flat directions, with the flattest direction among each set of them."""
    from scipy.sparse.csgraph import connected_components

    values, axes = torch.linalg.eigh(remaining)
    flat = values > _LEFT**2
    weak = axes[:, flat] * values[flat] @ axes[:, flat].T
    own = weak.diagonal()
    involved = (own > _INVOLVED**2 * _LEFT**2) & (own > remaining.diagonal() / 2)
    linked = (weak.abs() > 0.3 * (own * own[:, None]).sqrt()) & involved & involved[:, None]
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
