"""Signs that a trained population is not to be trusted, under `fit` and plain ``SVI`` alike."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ..._process import seeded
from ...data import Trajectories
from ...model.columns import columns
from ...model.supports import is_logarithmic
from ...population.population import Population
from ...settings import SETTINGS
from ..notices import Notices

_SIGNIFICANT = 4.5
_PILED = 0.15


def name_misfit(losses: list[float], chances: list[float], notices: Notices) -> bool:
    ratio = fmean(losses) / max(fmean(chances), 1e-30)
    if ratio > SETTINGS.poor_fit:
        notices.say(
            "misfit",
            f"The fitted population does not reproduce the data: the loss is {ratio:.0f} times "
            "what chance would give. Either the model is wrong for these data or lacks a "
            "covariate, or the fit started in the wrong basin, and priors centred elsewhere will "
            "give another answer.",
        )
    return ratio > SETTINGS.poor_fit


def name_adapted_doses(
    data: Trajectories | None, residuals: Tensor | None, notices: Notices
) -> None:
    """Under the model a subject's dose says nothing of its residuals. This is Spearman's test."""
    if residuals is None or not data or data.doses is None:
        return
    totals = (data.doses.amounts * (1 + data.doses.additional)).sum(-1).expand(len(data))
    both = torch.stack([totals.cpu().double(), residuals.mean((1, 2)).cpu().double()])
    ordered = both.sort(1).values
    ranks = sum(torch.searchsorted(ordered, both, right=side).double() for side in (False, True))
    correlation = float(torch.as_tensor(ranks).corrcoef()[0, 1].nan_to_num())
    if abs(correlation) * (len(data) - 1) ** 0.5 > _SIGNIFICANT:
        notices.say(
            "adapted",
            f"Subjects with larger doses lie {'above' if correlation > 0 else 'below'} their "
            f"predictions, with a rank correlation of {correlation:.2f}. Doses may have been "
            "adapted to the response, or follow a covariate that the model lacks, or the kinetics "
            "are not linear. Spreads and simulations of this design may then be wrong.",
        )


def name_piles(populations: Sequence[Population], notices: Notices) -> None:
    """A population that the data push past its support piles up at the bound."""
    piled = []
    for population in populations:
        if not (bounded := [x for x in population.varying if x.support["bounds"]]):
            continue
        with seeded(0):
            draws = population.sample(2000)
        coordinates = population.coordinates[0]
        tails = torch.tensor([[-1.64], [1.64]]).expand(2, len(coordinates))
        prior = coordinates.constrain(coordinates.free(tails))
        for site in bounded:
            ends, logarithmic = columns({site.name: prior[site.name]}), is_logarithmic(site.support)
            for index, (label, x) in enumerate(columns({site.name: draws[site.name]}).items()):
                # On the log scale, only the population's own width says what is close to 0.
                close = 1e-3 * np.quantile(x, 0.75) if logarithmic else 0.01 * np.ptp(ends[label])
                for side in site.support["bounds"]:
                    bound = np.resize(side, index + 1)[index]
                    if (share := np.mean(abs(x - bound) < close)) > _PILED:
                        piled.append(f"{share:.0%} of {label} at {bound:g}")
    if piled:
        notices.say(
            "bound",
            f"The population piles up at a bound of its prior's support: {', '.join(piled)}. The "
            "bound probably cuts it, which biases everything else. Widen that prior.",
        )
