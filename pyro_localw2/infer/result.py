"""A fitted population."""

import html
import os
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from ..model.columns import columns
from ..population.intervals import check_level
from ..population.learned import Covariates, Learned
from ..population.population import SUMMARY_DRAWS
from . import storage
from .estimates import Estimate, Likelihood, covariance_of, table_of
from .known import Known
from .levels.models import Levels
from .memory.fitted import fingerprint
from .memory.sampling import sample, table_to_save
from .memory.study import Memory
from .moments.linearising import Unreachable
from .notices import Notice

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(eq=False, repr=False)
class Fit:
    """What `fit` and `load` return.

    Attributes:
        losses: The loss at each step of transport.
        converged: Whether the answer can be used: the likelihood's maximum was reached and is not
            flat; or, for a transport fit, the population had settled and reproduces the data.
            None for a transport fit of a fixed number of ``steps``, where drift is not checked.
        notices: What the fit warned of.
        subjects: The number of subjects in the study.
        likelihood: A `Likelihood`, or None for a transport fit.
        model: The model, the guide and the loss; None in a fit that was loaded without a model.
        kwargs: The keyword arguments that the model was fitted with. Numbers, flags and text are
            saved, and an analysis asks for any others.
        seed: The one that `fit` was given.
    """

    losses: list[float]
    converged: bool | None
    notices: list[str]
    subjects: int
    learned: Learned
    likelihood: Likelihood | None = None
    estimated: list[Estimate] = field(default_factory=list)
    unrefined: str | None = None
    """Why there was no likelihood stage."""
    model: Any = None
    guide: Any = None
    loss: Any = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    memory: Memory = field(default_factory=Memory)
    marks: storage.Groups = field(default_factory=dict)
    """The fingerprint of the model, in a fit that was loaded."""
    errors: Callable[[], list[Estimate]] | None = None
    """Simulates ``estimated``, for a transport fit that has left it for later."""
    steps: list[dict[str, Any]] = field(default_factory=list)
    """The rows of `history`."""
    known: Known = field(default_factory=Known)
    levels: Levels = field(default_factory=Levels)

    @property
    def history(self) -> "DataFrame":
        """What the likelihood's optimiser did: a row for each step, and one for why it stopped.

        ``gain`` is what Newton's step promised, and ``step`` its length in SDs of the priors. The
        ``outcome`` of the last row is ``"score small"`` at a maximum. A transport fit has no rows.
        """
        import pandas as pd

        names = ["stage", "subjects", "nodes", "log_likelihood", "gain", "step", "outcome"]
        return pd.DataFrame(self.steps, columns=names)

    @property
    def params(self) -> dict[str, Tensor]:
        """The trained value of each ``pyro.param`` and module weight of the model."""
        return self.learned.params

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
        return sample(self.learned, self.memory, self.model, self.kwargs, n, covariates, seed)

    def typical(self, covariates: Covariates) -> dict[str, Tensor]:
        """The draws behind a summary or a plot."""
        if covariates is None:
            return self.learned.typical(None)
        parts = self.learned, self.memory, self.model, self.kwargs
        return sample(*parts, SUMMARY_DRAWS, covariates, 0, even=True)

    def summary(self, *, covariates: Covariates = None) -> "DataFrame":
        """One row for each site, or component of one. ``sd_log`` is the SD of its logarithm.

        Without ``covariates``, a conditional population is averaged over Gaussian or categorical
        stand-ins for the study's.
        """
        import pandas as pd

        rows, sites = {}, self.typical(covariates)
        each = [(name, *pair) for name, x in sites.items() for pair in columns({name: x}).items()]
        for name, label, draws in each:
            low, median, high = np.quantile(draws, [0.05, 0.5, 0.95])
            varies = self.learned.roles[name] != "shared"
            positive = varies and draws.min() > 0
            rows[label] = {
                "role": self.learned.roles[name],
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

        draws = columns(self.learned.varying(self.learned.typical(None)))
        return pd.DataFrame({k: np.log(x) if x.min() > 0 else x for k, x in draws.items()}).corr()

    def estimates(self, level: float = 0.9) -> "DataFrame":
        """The table of `Bootstrap.summary`, with a standard error ``se``, and with no refit.

        They are NaN where the information is singular. A correlation that the chosen shape lacks
        is 0, with the interval that the correlated shape gives it. Those of a transport fit come
        from simulations; with ``steps=`` they are made at the first call, and saved from then on.
        """
        check_level(level)
        reason = self.unrefined or "it is a refit"
        if not self.estimated and self.errors is not None:
            try:
                self.estimated = self.errors()
            except Unreachable as error:
                reason += f", and simulations give none where {error}"
        if not self.estimated:
            raise ValueError(
                f"This fit has no standard errors, because {reason}. bootstrap gives intervals "
                "for any fit."
            )
        subjects = (self.likelihood and self.likelihood.subjects) or self.subjects
        return table_of(self.estimated, subjects + self.known.subjects, level)

    def covariance(self) -> "DataFrame":
        """Of the `estimates`, as a table over their rows. It is NaN where an error is unknown."""
        self.estimates()
        if all(x.loadings is None for x in self.estimated):
            raise ValueError("This fit was saved with standard errors alone. Fit it again.")
        return covariance_of(self.estimated)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, atomically, that holds no pickle and no subject's data. See `load`."""
        learned = self.learned
        table = learned.table if self.marks else table_to_save(learned, self.memory)
        groups = {"params": learned.params, "table": table}
        groups |= {f"population{i}": x.state_dict() for i, x in enumerate(learned.populations)}
        memory = self.memory.to_save(learned.populations)
        kwargs = {
            k: x for k, x in self.kwargs.items() if isinstance(x, bool | int | float | str | None)
        }
        known = self.model is not None and not self.marks and kwargs.keys() == self.kwargs.keys()
        groups |= fingerprint(learned, memory, self.model, kwargs) if known else self.marks
        header = {
            "memory": asdict(memory),
            "kwargs": kwargs,
            "losses": self.losses,
            "converged": self.converged,
            "subjects": self.subjects,
            "notices": [x.text for x in self.notices if isinstance(x, Notice) and x.text],
            "populations": [population.describe() for population in learned.populations],
            "roles": learned.roles,
            "supports": learned.supports,
            "start": learned.start,
            "plate": learned.plate,
            "spelled_out": sorted(storage.literals(self.model) & set(learned.roles)),
            "likelihood": self.likelihood and astuple(self.likelihood),
            "estimates": self.estimated,
            "unrefined": self.unrefined,
            "history": self.steps,
            "broad": learned.broad,
            "known": vars(self.known),
            "levels": vars(self.levels),
            "seed": None if self.seed is None else int(self.seed),
        }
        storage.write(Path(path).expanduser(), header, groups)

    def __repr__(self) -> str:
        table = self.modellers_table().to_string(na_rep="", float_format="{:.4g}".format)
        return "\n".join([*self.headlines(), table, *self.notices])

    def _repr_html_(self) -> str:
        table = self.modellers_table().to_html(na_rep="", float_format="{:.4g}".format)
        heads = "<br>".join(map(html.escape, self.headlines()))
        notes = "".join(f"<li>{html.escape(notice)}</li>" for notice in self.notices)
        return f"<p>{heads}</p>{table}<ul>{notes}</ul>"

    def modellers_table(self) -> "DataFrame":
        """A modeller's table: one spread for each site, and the correlations that are fitted."""
        if not self.estimated:
            return self.summary()
        table = self.estimates(0.95)
        rows = [
            (site, kind)
            for (site, kind), value in table["estimate"].items()
            if not (kind == "correlation" and value == 0)
            and not (kind == "sd" and self.learned.scale_of((site, "median")) == "log")
            and not (kind == "sd_log" and self.learned.scale_of((site, "median")) != "log")
        ]
        table = table.loc[rows].rename(columns={"low": "2.5%", "high": "97.5%"})
        table["rse %"] = (100 * table["se"] / table["estimate"].abs()).round(1)
        return table[["estimate", "se", "rse %", "2.5%", "97.5%"]]

    def headlines(self) -> list[str]:
        states = {True: "converged", False: "not converged", None: "convergence not checked"}
        first = (
            f"Fit to {self.subjects} subjects in {len(self.losses)} steps, {states[self.converged]}"
        )
        first = "A model as it was stated, with no fitting" if self.known.stated else first
        if (likelihood := self.likelihood) is None:
            return [first] + [f"No likelihood stage: {self.unrefined}."] * bool(self.unrefined)
        criteria = f"OFV {likelihood.ofv:.2f}, AIC {likelihood.aic:.1f}, BIC {likelihood.bic:.1f}"
        value = f"Log-likelihood {likelihood.value:.2f} ± {likelihood.error:.2f}"
        linked = (x.encoding for x in self.learned.populations if x.encoding.linked)
        at = ", ".join(f"{k}={x}" for each in linked for k, x in each.reference.items())
        shape = (
            likelihood.shape
            if any(x.width for x in self.learned.populations)
            else "the model's own"
        )
        lines = [f"{first}. Population: {shape}", f"{value}, {criteria}"]
        return lines + [f"Medians are at {at}"] * bool(at)
