"""What `compare` returns."""

import html
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..analysis.posteriors import for_arviz
from ..model.columns import columns
from .figure import draw
from .posterior import Posterior
from .resources import Cost

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_EXPORTED_DRAWS = 4000
_TIE, _NEGLIGIBLE = 2.0, 1e-4
"""A gap within so many standard errors is a tie. So is one below this share of the score, by which
two copies of one answer can differ consistently."""


@dataclass(frozen=True, eq=False)
class Outcome:
    """One method's result.

    Attributes:
        status: ``"ok"``, ``"not applicable"`` or ``"failed"``.
        notices: Why it gave no result, or what it warned of.
        fit: A `Fit` or a `Posterior`.
        draws: 20,000 draws of each site for a new subject.
        scores: The energy score of each held-out subject.
        errors: Against the truth, where that was given.
        cost: Of the chosen fit alone.
        settings: Those that tuning chose.
        tried: Each setting that was tried, with its score on training subjects.
        exception: What a method that failed raised.
    """

    status: str
    notices: list[str]
    fit: Any = None
    draws: dict[str, Tensor] = field(default_factory=dict, repr=False)
    scores: Tensor | None = field(default=None, repr=False)
    errors: dict[str, float] = field(default_factory=dict)
    cost: Cost = field(default_factory=Cost)
    settings: dict[str, Any] = field(default_factory=dict)
    tried: list[tuple[dict[str, Any], float]] = field(default_factory=list)
    exception: Exception | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Several methods on one model and one study. ``comparison[label]`` is an `Outcome`.

    Attributes:
        outcomes: Those, by label.
        sites: The sites that vary by subject.
        truth: Their true draws, where those were given.
        subjects, held_out: How many subjects were fitted, and how many scored.
    """

    outcomes: dict[str, Outcome]
    sites: list[str]
    truth: dict[str, Tensor] | None
    subjects: int
    held_out: int

    def __getitem__(self, label: str) -> Outcome:
        if label not in self.outcomes:
            raise KeyError(f"{label!r} was not compared. The methods are {list(self.outcomes)}.")
        return self.outcomes[label]

    def summary(self) -> "DataFrame":
        """One row for each method; a column that is empty for all is left out.

        ``score`` is the held-out energy score, lower being better. ``behind`` is its gap to the
        lowest, and ``behind_se`` the standard error of that gap over the same subjects. The
        ``verdict`` is ``tie`` within two of those and ``behind`` beyond them; the lowest is
        ``best`` only if no other ties with it. ``fits`` is the tuning budget spent, while the time
        and memory are those of the chosen fit.
        """
        import pandas as pd

        scores = [x.scores for x in self.outcomes.values() if x.scores is not None]
        best = min(scores, key=lambda x: float(x.mean()), default=None)
        rows = {label: _row(outcome, best) for label, outcome in self.outcomes.items()}
        tied = [row for row in rows.values() if row.get("verdict") == "tie"]
        if len(tied) == 1:
            tied[0]["verdict"] = "best" if len(scores) > 1 else None
        order = dict.fromkeys(name for row in sorted(rows.values(), key=len)[::-1] for name in row)
        table = pd.DataFrame(list(rows.values()), index=list(rows), columns=list(order))
        return table.dropna(axis=1, how="all").rename_axis("method")

    def populations(self) -> "DataFrame":
        """The mean and SD of each per-subject site under each method, and under the truth."""
        import pandas as pd

        sources = {label: x.draws for label, x in self.outcomes.items() if x.draws}
        rows = {
            label: {
                (name, moment): getattr(values, moment)()
                for name, values in columns({k: draws[k] for k in self.sites if k in draws}).items()
                for moment in ("mean", "std")
            }
            for label, draws in (({"truth": self.truth} if self.truth else {}) | sources).items()
        }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")

    def plot(self, sites: Sequence[str] | None = None) -> "Figure":
        """A row for each method: its population, held-out score and time. By default 4 sites."""
        names = [sites] if isinstance(sites, str) else sites
        if unknown := [name for name in names or () if name not in self.sites]:
            raise ValueError(f"sites names {unknown}, but the per-subject sites are {self.sites}.")
        draws = [outcome.draws for outcome in self.outcomes.values()]
        return draw(self.summary(), draws, self.truth or {}, names or self.sites, bool(names))

    def to_arviz(self, label: str) -> Any:
        """One method's draws for ArviZ.

        A population is not a posterior, so every method's draws for a new subject are in the
        group ``posterior_predictive``, and only the pooled and hierarchical have a ``posterior``.
        """
        outcome = self[label]
        if outcome.status != "ok":
            raise ValueError(f"{label!r} has no draws ({outcome.status}): {outcome.notices[0]}")
        new = {name: x[None, :_EXPORTED_DRAWS] for name, x in outcome.draws.items()}
        groups = {"posterior_predictive": new}
        if isinstance(fit := outcome.fit, Posterior):
            groups["posterior"] = fit.shared | fit.individuals
            if fit.diverged is not None:
                groups["sample_stats"] = {"diverging": fit.diverged}
        return for_arviz(groups)

    def __repr__(self) -> str:
        table = self.summary().to_string(na_rep="", float_format=_three_digits)
        return "\n".join([self._headline(), table, *self._notices()])

    def _repr_html_(self) -> str:
        table = self.summary().to_html(na_rep="", float_format=_three_digits)
        notices = "".join(f"<li>{html.escape(note)}</li>" for note in self._notices())
        return f"<p>{self._headline()}</p>{table}<ul>{notices}</ul>"

    def _headline(self) -> str:
        return f"Fitted to {self.subjects} subjects and scored on {self.held_out} others"

    def _notices(self) -> list[str]:
        notices, table = [], self.summary()
        if "verdict" in table and len(tied := list(table.index[table["verdict"] == "tie"])) > 1:
            notices.append(
                f"{self.held_out} held-out subjects cannot tell {', '.join(tied)} apart, though "
                "their populations may differ. The order of their scores is chance."
            )
        for label, outcome in self.outcomes.items():
            if len(outcome.tried) > 1 and outcome.status == "ok":
                chosen = ", ".join(f"{name}={x}" for name, x in outcome.settings.items())
                notices.append(f"{label}: of {len(outcome.tried)} fits, the one kept had {chosen}.")
            notices += [f"{label}: {note}" for note in outcome.notices]
        return notices


def _row(outcome: Outcome, best: Tensor | None) -> dict[str, Any]:
    row: dict[str, Any] = {"status": outcome.status}
    if outcome.status != "ok":
        return row
    if outcome.scores is not None and best is not None:
        gaps = outcome.scores - best
        row |= {"score": float(outcome.scores.mean()), "behind": float(gaps.mean())}
        row["behind_se"] = float(gaps.std()) / math.sqrt(len(gaps)) if len(gaps) > 1 else math.nan
        behind, least = row["behind"], _NEGLIGIBLE * abs(row["score"])
        row["verdict"] = "behind" if behind > _TIE * row["behind_se"] and behind > least else "tie"
    row |= outcome.errors | asdict(outcome.cost) | {"fits": len(outcome.tried)}
    return row | {"r_hat": getattr(outcome.fit, "r_hat", None) or math.nan}


def _three_digits(value: float) -> str:
    return f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"
