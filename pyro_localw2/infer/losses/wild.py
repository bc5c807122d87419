"""Tell a mistake in the data from an extreme subject, keep it out of the loss, and name it."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ...model.study import Study
from ...settings import SETTINGS
from ...transport.residuals import BOUND, LINEAR
from ..notices import Notices


@dataclass
class WildValues:
    threshold: float = torch.inf
    suspects: dict[int, int] = field(default_factory=dict)
    """For each flat index that is clipped now, how many times in a row it has been."""
    farthest: float = torch.inf
    """How far out a whole simulated subject has been."""

    def calibrate(self, simulated: Tensor, mask: Tensor) -> None:
        """Set the threshold at twice the highest spike of these simulated residuals."""
        size, counts = simulated.abs().mul_(mask), mask.sum(1)
        # Medians are slow, and only those few matter that could pass the widest subjects'.
        widest = size.sum(2).amax(2).amax(0).topk(min(16, len(mask))).indices
        least = _usual(simulated[:, widest], mask[widest]).abs().max()
        rows = (2 * (size >= least).sum(2) >= counts).any(2).any(0)
        rows |= size.amax((0, 2, 3)) > _compressed(SETTINGS.least_spike / 2)
        height, usual = _spikes(simulated[:, rows], mask[rows])
        self.threshold = max(SETTINGS.least_spike, 2 * float(height.max()))
        self.farthest = float(_expanded(usual.abs()).max())

    def odd_subjects(self, residual: Tensor, study: Study, notices: Notices | None) -> Tensor:
        """``(N,)``: the few that are far beyond all simulations and all others, as in other units.

        To reach one, the population would grow so wide that the rest could not be told apart.
        """
        odd = torch.zeros(len(study), dtype=torch.bool, device="cpu")
        if residual.abs().max() <= 4 or len(study) < SETTINGS.odd_among:
            return odd
        # A subject's usual residual is a median, so half of its values would be that far out.
        beyond = residual.abs() > _compressed(SETTINGS.odd_beyond * self.farthest)
        if not (2 * beyond.sum(1) >= study.mask.sum(1).clamp(min=1)).any():
            return odd
        level = _expanded(_usual(residual, study.mask).abs()).flatten(1).amax(1).cpu()
        far = level > SETTINGS.odd_beyond * self.farthest
        far &= level > SETTINGS.odd_subject[1] * level.median()
        if not 0 < int(far.sum()) <= max(1, SETTINGS.odd_share * len(study)):
            return odd
        if notices:
            notices.say(
                "odd",
                "Subject(s) {subjects} are far from all the others, and are left out of the loss. "
                "Check their units, doses and covariates.",
                map(study.subject, far.nonzero()[:, 0].tolist()),
            )
        return far

    def tame(self, residual: Tensor, study: Study, notices: Notices | None) -> Tensor:
        """Give a wild value its subject's usual residual, and name it once it has stayed wild."""
        largest = float(residual.abs().max())
        if largest <= 4:
            return residual
        if largest <= min(_compressed(self.threshold), BOUND):
            self.suspects = {}
            return residual
        height, usual = _spikes(residual, study.mask)
        wild = height > self.threshold
        clipped = wild | (residual.abs() > BOUND)
        if int(clipped.sum()) > max(1, SETTINGS.wild_share * int(study.mask.sum())):
            return residual  # so many are the model's misfit, which the fit has to see
        self.suspects = {index: self.suspects.get(index, 0) + 1 for index in _indices(clipped)}
        lasting = [index for index, count in self.suspects.items() if count >= 5]
        if len(study) < study.total:
            # A minibatch's subjects do not stay, so only a glaring value can be told from chance.
            lasting = _indices(height > 5 * self.threshold)
        if lasting and notices:
            worst = max(lasting, key=lambda index: float(residual.flatten()[index].abs()))
            at = [int(x) for x in np.unravel_index(worst, wild.shape)]
            others = f", as are {len(lasting) - 1} other value(s)" if len(lasting) > 1 else ""
            notices.say(
                "wild",
                f"{{details}}, is far from the model and is clipped{others}. Check it for a typing "
                "or unit error.",
                [study.subject(at[0])],
                [f"{study.locate(*at)}, {study.observed[tuple(at)].item():g}"],
            )
        return torch.where(wild, usual, residual)


def _indices(flags: Tensor) -> list[int]:
    return flags.flatten().nonzero()[:, 0].tolist()


def _compressed(size: float) -> float:
    return min(size, LINEAR) + math.log1p(max(size - LINEAR, 0))


def _expanded(size: Tensor) -> Tensor:
    """Undo the compression of residuals."""
    return torch.where(size > LINEAR, LINEAR + (size - LINEAR).clamp(max=60).expm1(), size)


def _usual(residual: Tensor, mask: Tensor) -> Tensor:
    usual = residual.masked_fill(~mask, torch.nan).nanmedian(-2, keepdim=True).values.nan_to_num()
    return usual * (mask.sum(-2, keepdim=True) > 2)


def _spikes(residual: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """How far each value stands out from its own subject, and that subject's usual residual.

    An extreme subject is far out at many times in a row; a mistyped value is far out alone.
    """
    size, usual = _expanded(residual.abs() * mask), _usual(residual, mask)
    padded = torch.nn.functional.pad(size, (0, 0, 1, 1))
    beside = torch.maximum(padded[..., :-2, :], padded[..., 2:, :])
    return size / (1 + beside.maximum(usual.abs())), usual
