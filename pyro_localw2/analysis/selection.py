"""Which covariates explain a subject's parameters."""

import warnings
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pyro
import torch

from ..data import Trajectories
from ..infer.batches import Batches
from ..infer.levels.models import refuse_upper_level
from ..infer.loading import rebuild_guide
from ..infer.memory.study import Memory
from ..infer.notices import Notices
from ..infer.refining.effects import Link, Search, Test
from ..infer.refining.knowledge import Knowledge
from ..infer.refining.stage import Refinement, quietly
from ..infer.refining.starts import like_draws
from ..infer.result import Fit
from ..infer.stages import Plan, run_stages
from ..infer.training import LEARNING_RATE, Task
from ..likelihood.joint import Joint
from ..model.subjects import Data
from ..population.covariates import Encoding, effect_of, measured_subjects
from ..population.intervals import check_level
from ..population.population import Population
from ..population.shapes import Form, Shape
from .arguments import distinct_names
from .refitting import loss_of, whole
from .running import Fitted, running

if TYPE_CHECKING:
    from pandas import DataFrame

_COLLINEAR, _ALIKE = 0.9995, 0.9


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """What `select_covariates` returns.

    Attributes:
        table: A row for each ``site`` and ``covariate``, and for each ``category`` but the first.
            ``effect`` is the change of the site for one unit of the covariate, or against the
            first category, on the log scale if the site is positive; ``se`` is its standard error.
            An effect that is not ``selected`` is what it would be if it were added. ``ofv_drop``
            and ``p_value`` compare the fits with and without it. ``span`` is the distance between
            the covariate's 5th and 95th percentiles.
        fit: The fit with the selected effects, which every analysis takes. In its estimates, a
            ``median`` is the typical value at the ``reference`` covariates.
    """

    table: "DataFrame"
    fit: Fit

    @property
    def reference(self) -> dict[str, Any]:
        """For each selected covariate, its first category or its rounded median."""
        encoding = self.fit.learned.populations[0].encoding
        return encoding.reference if encoding.linked else {}

    def __repr__(self) -> str:
        chosen = self.table[self.table["selected"]].drop(columns=["selected", "span"])
        head = f"{len(chosen)} of {len(self.table)} effects selected"
        rows = chosen.to_string(index=False, float_format="{:.3g}".format)
        return head if chosen.empty else f"{head}\n{rows}"


def select_covariates(
    fit: Fit,
    data: Data,
    candidates: Iterable[str] | Mapping[str, Iterable[str]],
    *,
    log: Iterable[str] = (),
    level: float = 0.1,
) -> Selection:
    """Add covariates to the population one at a time, and then drop those that are not needed.

    An effect shifts a per-subject site, on the log scale if it is positive, so the model stays as
    it is. The search assumes a Gaussian population, and the final fit chooses its shape again.

    Args:
        fit: A fit that has its model and a likelihood.
        data: The subjects that were fitted, or a tuple of the model's arguments.
        candidates: Names in ``data.covariates``, to try on every site; or for each site its own.
        log: Candidates that act by their logarithm, so that the effect is a power, as for weight.
        level: The chance of keeping any effect where there is none. It is shared among all that
            are tried, and none is kept at a p-value above 0.01.
    """
    check_level(level)
    with running(fit, data, 0) as fitted:
        fit, table = fitted.fit, fitted.bound.subjects.table
        base = _population_of(fit)
        links = _links(base, table, candidates)
        wide = _widened(fitted, base, links, distinct_names(log))
        with quietly():
            search = _search(fitted, wide, links)
            tests = search.run(min(0.01, level / len(links)))
            effects = _table(search, tests, wide)
            search.at.joint.shared.write(search.at.shared)
            search.at.install([wide])
        params = {name: pyro.param(name).detach().clone() for name in fit.params}
        _name_rivals(wide, table, search.chosen, {name for _, name in links})
        if not search.chosen and fitted.is_the_study():
            return Selection(effects, fit)
        final = _fit_with(fitted, _narrowed(base, wide, search.chosen), params)
    estimates = final.estimates()
    for index, row in effects[effects["selected"]].iterrows():
        if (key := (row["site"], effect_of(row["covariate"], row["category"]))) in estimates.index:
            effects.loc[index, ["effect", "se"]] = estimates.loc[key, ["estimate", "se"]].to_numpy()
    return Selection(effects, final)


def _population_of(fit: Fit) -> Population:
    refuse_upper_level(fit.model, "select_covariates")
    if fit.likelihood is None:
        raise ValueError(
            f"Covariates are selected by the likelihood, which this fit lacks: {fit.unrefined}. "
            "AutoSNN(model, covariates=[...]) learns their effects without one."
        )
    population, *others = fit.learned.populations
    if others or not population.width or population.options["kind"] != "network":
        raise ValueError(
            "Covariates act on the continuous per-subject sites of one AutoSNN or "
            "AutoGaussianPopulation. Fit with such a guide, and keep them out of keep_prior."
        )
    return population


def _links(population: Population, data: Trajectories | None, candidates: Any) -> list[Link]:
    sites, known = population.labels, [] if data is None else list(data.covariates)
    wanted = candidates
    if not isinstance(wanted, Mapping):
        wanted = dict.fromkeys(sites, distinct_names(candidates))
    if unknown := [site for site in wanted if site not in sites]:
        raise ValueError(f"candidates names {unknown}, but the sites that vary are {sites}.")
    links = [(site, name) for site, names in wanted.items() for name in distinct_names(names)]
    if missing := distinct_names(name for _, name in links if name not in known):
        raise ValueError(
            f"The candidates {missing} are missing from the data's covariates, {known}. Name them "
            "in read_table(covariates=...). One that changes over time belongs in the model."
        )
    acts_on = {name: x.get("sites", sites) for name, x in population.encoding.columns.items()}
    links = [(site, name) for site, name in links if site not in acts_on.get(name, ())]
    if not links:
        raise ValueError("There is no candidate that the fit does not use already. Name one.")
    return links


def _widened(fitted: Fitted, base: Population, links: list[Link], log: list[str]) -> Population:
    """A Gaussian like the fitted population, with every candidate as an input."""
    data = cast(Trajectories, fitted.bound.subjects.table)
    names = distinct_names(name for _, name in links)
    if odd := [name for name in log if name not in names or name in data.levels]:
        raise ValueError(f"log names {odd}, which are not among the numeric candidates.")
    roles = {name: {"sites": [], "log": name in log} for name in names}
    encoding = Encoding(Encoding.of(data, names, roles).columns | base.encoding.columns)
    _check_inputs(encoding, data[torch.arange(len(data))[measured_subjects(data)]])
    inputs = base.encoding.of_values(data, len(data))
    inputs = torch.zeros(len(data), 0) if inputs is None else inputs
    # Correlations that were left out could pass for an effect on the wrong site.
    roomy = base.width * (base.width + 3) <= len(data)
    form = Form(base.options.get("correlated", roomy), by_class=bool(base.discrete))
    with quietly():
        return base.conditioned(encoding, like_draws(base, inputs.cpu().double().numpy(), form))


def _inputs(encoding: Encoding, data: Trajectories) -> tuple[list[str], np.ndarray]:
    used = np.array(encoding.informative)
    names = np.array([name for name, *_ in encoding.terms], dtype=object)[used]
    return list(names), encoding.of_data(data).cpu().numpy()[:, used]


def _check_inputs(encoding: Encoding, data: Trajectories) -> None:
    if flat := [x for x in encoding.columns if len(data.covariates[x].unique()) == 1]:
        raise ValueError(
            f"The candidates {flat} are constant: the same for every subject, so they can explain "
            "nothing. Leave them out."
        )
    names, inputs = _inputs(encoding, data)
    if len(names) < len(data) - 1:
        values, axes = np.linalg.eigh(np.atleast_2d(np.corrcoef(inputs.T)))
        tied = [name for name, x in zip(names, axes[:, 0], strict=True) if abs(x) > 0.05]
        tied = tied if values[0] < 1 - _COLLINEAR else []
    else:  # so many are always dependent, and only a pair says anything
        pairs = np.argwhere(np.triu(abs(np.corrcoef(inputs.T)), 1) > _COLLINEAR)
        tied = [names[index] for index in pairs[:1].ravel()]
    if tied:
        raise ValueError(
            f"The candidates {distinct_names(tied)} are collinear: one follows from the rest, "
            "so their effects cannot be told apart. Leave one out."
        )


def _search(fitted: Fitted, wide: Population, links: list[Link]) -> Search:
    joint, known = Joint.of(fitted.bound, [wide]).planned(), fitted.fit.known
    if known.needs_likelihood:
        learned = replace(fitted.fit.learned, populations=[wide])
        joint = replace(joint, knowledge=Knowledge.of(known, learned, joint))
    refinement = Refinement(joint, Notices(held=True), generators=False)
    refinement.climb(warm=True, placed=True, trained=True)
    marginal = refinement.ladder.best.fitted.marginal
    slopes = marginal.at.family.places[0]["slope"]
    terms = list(zip(wide.encoding.terms, wide.encoding.informative, strict=True))
    places = {
        (site, name): slopes[
            [row for row, (term, used) in enumerate(terms) if used and term[0] == name],
            wide.labels.index(site),
        ]
        for site, name in links
    }
    return Search(marginal, places)


def _table(search: Search, tests: dict[Link, Test], wide: Population) -> "DataFrame":
    import pandas as pd

    rows, errors, inputs = [], search.errors(), search.at.joint.covariates[0]
    for (site, name), test in tests.items():
        selected, scale = (site, name) in search.chosen, float(wide.scale[wide.labels.index(site)])
        weights = (search.found if selected else test.fitted).at.placed
        pairs = enumerate(zip(wide.encoding.terms, wide.encoding.informative, strict=True))
        inputs_of = [(i, *term[1:]) for i, (term, used) in pairs if used and term[0] == name]
        slopes = zip(inputs_of, weights[search.places[site, name]], errors[site, name], strict=True)
        for (column, category, unit), weight, error in slopes:
            low, high = np.quantile(inputs[:, column], [0.05, 0.95])
            span = (high - low or np.ptp(inputs[:, column])) / unit
            effect = float(weight) * scale * unit, float(error) * scale * unit
            rows.append((site, name, category, *effect, selected, test.drop, test.p_value, span))
    names = ["site", "covariate", "category", "effect", "se", "selected", "ofv_drop", "p_value"]
    table = pd.DataFrame(rows, columns=[*names, "span"])
    return table.assign(category=pd.Series([row[2] for row in rows], dtype=object))


def _name_rivals(wide: Population, data: Any, chosen: list[Link], tried: set[str]) -> None:
    names, inputs = _inputs(wide.encoding, data)
    alike = np.argwhere(abs(np.atleast_2d(np.corrcoef(inputs.T))) > _ALIKE)
    for one, other in ((names[i], names[j]) for i, j in alike):
        if one != other and other in tried and any(name == one for _, name in chosen):
            warnings.warn(
                f"The selected covariate {one!r} is nearly collinear with {other!r}, so the data "
                "hardly say which of them acts. Choose by what you know of the subjects.",
                stacklevel=3,
            )


def _narrowed(base: Population, wide: Population, chosen: list[Link]) -> Population:
    """With only the chosen effects, and the plainest shape, from which the fit goes on."""
    columns = deepcopy(wide.encoding.columns)
    for site, name in chosen:
        columns[name]["sites"].append(site)
    encoding = Encoding({k: x for k, x in columns.items() if x.get("sites") != []})
    shape = cast(Shape, wide.shape)
    form = replace(shape.form, correlated=base.options.get("correlated", False))
    return wide.conditioned(encoding, shape.with_form(form))


def _fit_with(fitted: Fitted, population: Population, params: dict[str, Any]) -> Fit:
    fit = fitted.fit
    guide = rebuild_guide(replace(fit.learned, populations=[population], params=params), fit.model)
    batches = Batches(fitted.bound.subjects.args, None, 1)
    task = Task(fit.model, guide, loss_of(fit, None), batches, fit.kwargs, LEARNING_RATE, fit.seed)
    with pyro.get_param_store().scope():
        refit = run_stages(task, Plan(refine=True, placed=True, known=fit.known), 0)
    # A loaded fit has kept nothing of the candidates.
    memory = Memory.of(fit.model, batches.everyone, batches.everyone.args, fit.kwargs)
    memory = replace(memory, weights=fit.memory.weights, measurements=fitted.study().digest())
    return replace(whole(refit), memory=memory)
