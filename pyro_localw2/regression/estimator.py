"""The population of each new cohort at once, from networks that were trained on simulations."""

import math
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from .._process import aside, default_device
from ..data import Trajectories
from ..infer import AutoSNN
from ..model.columns import labels
from ..model.coordinates import Coordinates
from ..model.params import scoped_params
from ..model.run import Model
from ..model.sites import Site
from ..model.supports import is_logarithmic
from ..population.intervals import check_level
from .cohorts import MARGIN, Cohorts, labelled, padded, refuse
from .networks import conformal
from .stages import Stages
from .trained import Trained

if TYPE_CHECKING:
    from pandas import DataFrame

_FARTHEST = 3.5
"""In SDs of its prior, beyond which under 1 in 2,000 of the simulations had a median."""
_BEYOND = 1.25
"""An SD is outside the range of the simulations once it is so by this factor."""
_ONE_SD = 0.6827
_AT_ONCE = 64


class Estimator(Trained):
    """What `train_estimator` returns. Call it on cohorts."""

    kind = "estimator"

    def networks(self) -> nn.Module:
        sizes = [len(coordinates) for coordinates in self._coordinates()]
        layout = self.layout
        return Stages(layout["inputs"], sizes[0], sizes[1], layout["pooling"], layout["held_out"])

    @property
    def stages(self) -> Stages:
        return cast(Stages, self.modules)

    def __call__(
        self, cohorts: Cohorts, *, level: float = 0.9, unlike: str = "raise"
    ) -> "DataFrame":
        import pandas as pd

        check_level(level)
        given = labelled(cohorts)
        with default_device("cpu"):
            estimate, se, reasons = self._estimate(given)
            refuse(reasons, unlike)
            wide, one = (se * conformal(self.stages.errors, x) for x in (level, _ONE_SD))
            columns = {"estimate": estimate, "low": estimate - wide, "high": estimate + wide}
            columns = {name: self._natural(x) for name, x in columns.items()}
            ends = torch.stack([columns["low"], columns["high"]])
            columns["low"], columns["high"] = ends.amin(0), ends.amax(0)
            span = self._natural(estimate + one) - self._natural(estimate - one)
            columns["se"] = span.abs() / 2
        index = [(label, *row) for label in given for row in self._rows()]
        return pd.DataFrame(
            {name: x.flatten().numpy() for name, x in columns.items()},
            pd.MultiIndex.from_tuples(index, names=["cohort", "site", "statistic"]),
        )

    def guide(self, model: Model, data: Trajectories) -> AutoSNN:
        """A guide for ``fit(model, data, guide=...)`` that starts at this cohort's estimate.

        It has the medians, the SDs and the shared values, and leaves the correlations to the fit.
        """
        with default_device("cpu"):
            estimate, _, reasons = self._estimate(labelled([data]))
        refuse(reasons, "raise")
        guide, (own, shared) = AutoSNN(model, plate=self.layout["plate"]), self._coordinates()
        with scoped_params(), aside():
            guide.prepare(data)
        population, names = guide.population, [site["name"] for site in self.layout["sites"]]
        if list(population.sites) != names or population.generator is None:
            raise ValueError(
                f"The estimator was trained on a model with the sites {names}, but this one has "
                f"{list(population.sites)}. Pass that model."
            )
        centre, common, log_sd, _ = self._split(estimate[0])
        new, new_shared = population.coordinates
        sd = (log_sd.exp() * own.scale).to(new.loc) / new.scale
        population.generator.adjust(sd, new.standard(own.free(centre).to(new.loc)), sd[:0])
        if population.shared is not None:
            population.shared.data.copy_(new_shared.standard(shared.free(common).to(new.loc)))
        return guide

    def __repr__(self) -> str:
        names, (fewest, most) = [x["name"] for x in self.layout["sites"]], self.reader.sizes
        return f"Estimator({', '.join(names)}, for cohorts of {fewest} to {most} subjects)"

    @torch.no_grad()
    def _estimate(self, given: dict[Any, Trajectories]) -> tuple[Tensor, Tensor, dict[Any, str]]:
        """In SDs of the priors, with NaN for a cohort that has a reason to be refused."""
        (sets, reasons), net = self.reader.read_all(given), self.stages
        estimate = torch.full((len(given), net.errors.shape[1]), math.nan).double()
        se = estimate.clone()
        place, read = {label: row for row, label in enumerate(given)}, list(sets)
        for some in (read[start : start + _AT_ONCE] for start in range(0, len(read), _AT_ONCE)):
            rows, counts = padded([sets[label] for label in some])
            guessed = net.guess(rows, counts)
            mean, error = net.estimate(guessed, counts)
            odd = net.oddness(guessed, mean, counts) / net.oddest
            for row, (label, outside) in enumerate(zip(some, self._outside(mean), strict=True)):
                if not odd[row] < MARGIN:
                    reasons[label] = "no simulated population gave values like its own"
                elif outside:
                    reasons[label] = f"the {outside} is beyond the range that was simulated"
                else:
                    estimate[place[label]], se[place[label]] = mean[row], error[row]
        return estimate, se, reasons

    def _outside(self, estimate: Tensor) -> list[str]:
        centre, common, log_sd, _ = self._split(estimate)
        (low, high), rows = self.layout["spread"], self._rows()
        beyond = (log_sd.exp() < low / _BEYOND) | (log_sd.exp() > high * _BEYOND)
        flags = torch.cat([centre.abs() > _FARTHEST, common.abs() > _FARTHEST, beyond], 1)
        names = [f"{statistic} of {site}" for site, statistic in rows]
        return [names[row.index(True)] if any(row) else "" for row in flags.tolist()]

    def _coordinates(self) -> list[Coordinates]:
        """Of the subjects' sites, and of the shared ones."""
        sites = [Site(**x) for x in self.layout["sites"]]
        like = torch.empty(0, device="cpu").double()
        return [
            Coordinates([x for x in sites if x.per_subject == flag], like) for flag in (True, False)
        ]

    def _split(self, estimate: Tensor) -> list[Tensor]:
        own, shared = map(len, self._coordinates())
        return list(estimate.split([own, shared, own, math.comb(own, 2)], -1))

    def _natural(self, estimate: Tensor) -> Tensor:
        (own, shared), (centre, common, log_sd, pairs) = self._coordinates(), self._split(estimate)
        values = own.constrain(own.free(centre)) | shared.constrain(shared.free(common))
        medians = [x.reshape(len(x), -1) for x in values.values()]
        return torch.cat([*medians, log_sd.exp() * own.scale, pairs.tanh()], 1)

    def _rows(self) -> list[tuple[str, str]]:
        own, shared = (
            [(label, site) for site in coordinates.sites for label in labels(site.name, site.shape)]
            for coordinates in self._coordinates()
        )
        rows = [(label, "median") for label, _ in own] + [(label, "value") for label, _ in shared]
        for label, site in own:
            free = "sd" if site.support["kind"] == "real" else "sd_unconstrained"
            rows.append((label, "sd_log" if is_logarithmic(site.support) else free))
        pairs = torch.triu_indices(len(own), len(own), 1).T.tolist()
        return rows + [(f"{own[i][0]}, {own[j][0]}", "correlation") for i, j in pairs]
