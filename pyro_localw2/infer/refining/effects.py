"""A stepwise search for covariates' effects on the population."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from ...likelihood.marginal import Marginal
from ...likelihood.parameters import Parameters
from ...settings import SETTINGS
from .maximum import climb_to_top
from .newton import positive

Link = tuple[str, str]
"""A site's label, and a covariate."""


class Test(NamedTuple):
    """What a link adds to the others: the ``fitted`` point with or without it, and the evidence."""

    fitted: Marginal
    drop: float
    p_value: float


@dataclass(eq=False)
class Search:
    """``places`` are each link's elements of the weights."""

    found: Marginal
    places: dict[Link, Array]

    def __post_init__(self) -> None:
        self.chosen: list[Link] = []
        self.base = self.at.free
        self._settle(climb_to_top(self.found, SETTINGS.tolerance).surface)

    @property
    def at(self) -> Parameters:
        return self.found.at

    def run(self, level: float) -> dict[Link, Test]:
        """Forward at a lenient level and then backward, until no link enters or leaves."""
        tried, lenient = set[frozenset[Link]](), max(level, SETTINGS.entry_level)
        while True:
            while True:
                if best := self._entering(lenient):
                    self.chosen.append(best[0])
                    self._settle(best[1].fitted)
                elif tried or not self._enter_together(lenient):
                    break
            while self.chosen:
                link, worst = max(self._tests(self.chosen).items(), key=lambda x: x[1].p_value)
                if worst.p_value < level:
                    break
                self.chosen.remove(link)
                self._settle(worst.fitted)
            tests = self._tests(list(self.places))
            missed = [x for x in tests if x not in self.chosen and tests[x].p_value < level]
            if not missed or frozenset(self.chosen) in tried:
                return tests
            tried.add(frozenset(self.chosen))
            self.chosen.append(link := min(missed, key=lambda x: -tests[x].drop))
            self._settle(tests[link].fitted)

    def errors(self) -> dict[Link, Array]:
        """The standard errors of each link's weights, were it added to those chosen."""
        errors = {}
        for link, own in self.places.items():
            used, size = self._indices([link, *(x for x in self.chosen if x != link)]), len(own)
            variances = np.linalg.inv(positive(self.information[np.ix_(used, used)])).diagonal()
            errors[link] = np.sqrt(variances[:size])
        return errors

    def _entering(self, level: float) -> tuple[Link, Test] | None:
        """The best of the few that a score test favours."""
        others = [link for link in self.places if link not in self.chosen]
        if not others:
            return None
        promise = []
        for link in others:
            used = self._indices([link, *self.chosen])
            score, curvature = self.gradient[used], positive(self.information[np.ix_(used, used)])
            promise.append(score @ np.linalg.solve(curvature, score))
        order = np.argsort(promise)[::-1][: SETTINGS.shortlist]
        tests = self._tests([others[index] for index in order])
        best = min(tests.items(), key=lambda x: (x[1].p_value, -x[1].drop))
        return best if best[1].p_value < level else None

    def _enter_together(self, level: float) -> bool:
        """Add a covariate to all its sites, if they need it together.

        Its effects on several sites pass for their correlations, and none then shows by itself.
        """
        from scipy.special import chdtrc

        groups, chances = dict[str, list[Link]](), dict[str, float]()
        for link in (x for x in self.places if x not in self.chosen):
            groups.setdefault(link[1], []).append(link)
        for name, links in ((name, x) for name, x in groups.items() if len(x) > 1):
            used, size = self._indices(links + self.chosen), sum(len(self.places[x]) for x in links)
            covariance = np.linalg.inv(positive(self.information[np.ix_(used, used)]))
            score = self.gradient[used]
            chances[name] = float(chdtrc(size, score @ covariance @ score))
        if not chances or min(chances.values()) > level / len(chances):
            return False
        kept = self.chosen + groups[min(chances, key=chances.__getitem__)]
        top = climb_to_top(self._with(kept), 4 * SETTINGS.tolerance)
        self.chosen = kept
        self._settle(top.surface)
        return True

    def _tests(self, links: list[Link]) -> dict[Link, Test]:
        from scipy.special import fdtrc

        tests, subjects = {}, float(self.found.counts.sum())
        for link in links:
            inside = link in self.chosen
            kept = [x for x in self.chosen if x != link] + [link] * (not inside)
            start, used = self._with(kept), self._indices(kept)
            top = climb_to_top(start, 4 * SETTINGS.tolerance, self.information[np.ix_(used, used)])
            fitted, rise = top.surface, top.surface.log_likelihood - self.found.log_likelihood
            drop = max(0.0, 2 * (rise + min(top.gain, 0.1)) * (-1 if inside else 1))
            # As in a regression on so many subjects, where chi-squared would be too eager.
            taken = sum(len(self.places[x]) for x in {link, *self.chosen} if x[0] == link[0])
            df, left = len(self.places[link]), max(subjects - taken - 1, 1)
            ratio = math.expm1(min(drop / subjects, 700)) * left / df
            tests[link] = Test(fitted, drop, float(fdtrc(df, left, ratio)))
        return tests

    def _freeing(self, links: list[Link]) -> Marginal:
        """The present point, where the weights of these links come first in the vector."""
        free = np.concatenate([*(self.places[x] for x in links), self.base])
        return self.found.reweighed(replace(self.at, free=free))

    def _indices(self, links: list[Link]) -> Array:
        """Of the vector of `_freeing` these links, in that of all."""
        sizes = np.cumsum([len(x) for x in self.places.values()])
        *own, rest = np.split(np.arange(len(self.gradient)), sizes)
        return np.concatenate([*(own[[*self.places].index(x)] for x in links), rest])

    def _with(self, links: list[Link]) -> Marginal:
        """With the effects of all other links at 0."""
        here = self.found
        if dropped := [x for x in self.chosen if x not in links]:
            here, gone = self._freeing(dropped), np.concatenate([self.places[x] for x in dropped])
            here = here.moved(
                -here.at.vector * np.isin(np.arange(len(here.at.vector)), range(len(gone)))
            )
        free = np.concatenate([*(self.places[x] for x in links), self.base])
        return here.reweighed(replace(here.at, free=free))

    def _settle(self, top: Marginal) -> None:
        self.found = top
        every = self._freeing(list(self.places))
        self.gradient, self.information = every.objective[1], every.information()
