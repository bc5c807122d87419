"""Which parameters, combinations and spreads the data do not pin down."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from pyro.distributions import Delta

from ..infer.losses.arguments import design_places
from ..infer.moments.flat import Information, flat_directions
from ..infer.moments.linearising import Arm, Unreachable, linearise
from ..infer.result import Fit
from ..model.subjects import Data
from .information import information
from .running import Fitted, running

if TYPE_CHECKING:
    from pandas import DataFrame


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
    known. Where there is no noise, no gradient or a random path, simulations give the information.
    """
    import pandas as pd

    with running(fit, data, seed) as fitted:
        fisher = _information(fitted)
    groups, spreads, notices, left = flat_directions(fisher)
    unknowns, count = fisher.unknowns, len(fisher.unknowns)
    spread = np.full(count, np.nan)
    spread[: fisher.varying] = left[count:][: fisher.varying]
    index = pd.Index([unknown.label for unknown in unknowns], name="site")
    table = pd.DataFrame({"centre": left[:count].numpy(), "spread": spread}, index=index)
    return Identifiability(groups, spreads, notices, table)


def _information(fitted: Fitted) -> Information:
    """Autograd sees neither what noise-free or random paths can tell, nor into a simulator."""
    run, by_autograd = fitted.bound.plain, None
    if not run.stochastic and not any(isinstance(site.base, Delta) for site in run.sites):
        with suppress(RuntimeError):
            by_autograd = information(fitted)
    if by_autograd is None or not by_autograd.matrix.diagonal()[: len(by_autograd.unknowns)].all():
        places = design_places(fitted.bound, fitted.shared, fitted.own, run)
        study = replace(fitted.study(), arguments=[x.read(fitted.bound) for x in places])
        arm = Arm(fitted.bound, study, fitted.bound.subjects.table)
        with suppress(Unreachable):
            return linearise([arm], fitted.fit.learned.populations).information
    return by_autograd or information(fitted)
