"""A fitted population."""

import html
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..data import Trajectories
from . import storage
from .columns import columns
from .notices import Confidential
from .population import SUMMARY_DRAWS, Population
from .process import seeded

if TYPE_CHECKING:
    from pandas import DataFrame

Covariates = Mapping[str, Any] | Trajectories | None


@dataclass(eq=False, repr=False)
class Fit:
    """What `fit` and `load` return.

    Attributes:
        losses: The loss at each step.
        converged: Whether the population had stopped drifting, and the fit ran to its end. None
            after a fixed number of ``steps``, where drift is not checked.
        notices: What the fit warned of.
        subjects: The number of subjects in the study.
        params: The trained value of each ``pyro.param`` and module weight of the model.
        model: The model, the guide and the loss; None in a fit that was loaded without a model.
        kwargs: The keyword arguments that the model was fitted with. They are not saved.
    """

    losses: list[float]
    converged: bool | None
    notices: list[str]
    subjects: int
    params: dict[str, Tensor]
    _populations: list[Population]
    _table: dict[str, Tensor]
    _roles: dict[str, str]
    _plate: str
    model: Any = None
    guide: Any = None
    loss: Any = None
    kwargs: dict[str, Any] = field(default_factory=dict)

    def sample(
        self,
        n: int,
        *,
        covariates: Covariates = None,
        seed: int | None = None,
    ) -> dict[str, Tensor]:
        """``n`` draws of each site, ``(n, ...)``. A shared site or a param repeats its value.

        A conditional population needs ``covariates``: for each name one value or ``n`` of them,
        or `Trajectories` whose subjects are taken in turn.
        """
        if not isinstance(n, int | np.integer) or n < 1:
            raise ValueError(f"n={n!r} must be a positive integer.")
        if isinstance(covariates, Mapping):
            known = [name for each in self._populations for name in each.encoding.columns]
            if unknown := [name for name in covariates if name not in known]:
                raise ValueError(
                    f"The population does not depend on {unknown}; its covariates are {known}. To "
                    "learn such a dependence, fit with AutoSNN(model, covariates=[...])."
                )
        return self._draw(n, [p.encoding.of_values(covariates, n) for p in self._populations], seed)

    def summary(self, *, covariates: Covariates = None) -> "DataFrame":
        """One row for each site, or component of one. ``sd_log`` is the SD of its logarithm.

        Without ``covariates``, a conditional population is averaged over Gaussian or categorical
        stand-ins for the study's.
        """
        import pandas as pd

        rows, sites = {}, self._typical(covariates)
        each = [(name, *pair) for name, x in sites.items() for pair in columns({name: x}).items()]
        for name, label, draws in each:
            low, median, high = np.quantile(draws, [0.05, 0.5, 0.95])
            varies = self._roles[name] != "shared"
            positive = varies and draws.min() > 0
            rows[label] = {
                "role": self._roles[name],
                "median": median,
                "mean": draws.mean(),
                "sd": draws.std() if varies else np.nan,
                "sd_log": np.log(draws).std() if positive else np.nan,
                "5%": low if varies else np.nan,
                "95%": high if varies else np.nan,
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("site")

    def correlation(self) -> "DataFrame":
        """Correlations between the per-subject sites, of the logarithm where one is positive."""
        import pandas as pd

        draws = columns(self._varying(self._typical(None)))
        return pd.DataFrame({k: np.log(x) if x.min() > 0 else x for k, x in draws.items()}).corr()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically, that holds no pickle and no subject's data. See `load`."""
        groups = {"params": self.params, "table": self._table}
        groups |= {f"population{i}": x.state_dict() for i, x in enumerate(self._populations)}
        header = {
            "losses": self.losses,
            "converged": self.converged,
            "subjects": self.subjects,
            "notices": [notice for notice in self.notices if not isinstance(notice, Confidential)],
            "populations": [population.describe() for population in self._populations],
            "roles": self._roles,
            "plate": self._plate,
            "spelled_out": sorted(storage.literals(self.model) & set(self._roles)),
        }
        storage.write(Path(path), header, groups)

    def __repr__(self) -> str:
        return "\n".join([self._headline(), self.summary().to_string(na_rep=""), *self.notices])

    def _repr_html_(self) -> str:
        table = self.summary().to_html(na_rep="", float_format="{:.4g}".format)
        notes = "".join(f"<li>{html.escape(notice)}</li>" for notice in self.notices)
        return f"<p>{self._headline()}</p>{table}<ul>{notes}</ul>"

    def _headline(self) -> str:
        states = {True: "converged", False: "not converged", None: "convergence not checked"}
        state = states[self.converged]
        return f"Fit to {self.subjects} subjects in {len(self.losses)} steps, {state}"

    def _draw(self, n: int, inputs: list[Tensor | None], seed: int | None) -> dict[str, Tensor]:
        draws: dict[str, Tensor] = {}
        with seeded(seed):
            for population, given in zip(self._populations, inputs, strict=True):
                draws |= population.sample(n, given)
            rows = torch.randint(2**31, (n,))
        draws |= {name: values[rows % len(values)] for name, values in self._table.items()}
        shown = {name: value for name, value in self.params.items() if name in self._roles}
        draws |= {name: value.expand(n, *value.shape).clone() for name, value in shown.items()}
        return {name: draws[name] for name in self._roles}

    def _typical(self, covariates: Covariates) -> dict[str, Tensor]:
        """The draws behind every summary and plot. Stand-ins replace covariates not given."""
        if covariates is None:
            return self._draw(SUMMARY_DRAWS, [None] * len(self._populations), 0)
        return self.sample(SUMMARY_DRAWS, covariates=covariates, seed=0)

    def _varying(self, draws: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: x for name, x in draws.items() if self._roles[name] != "shared"}
