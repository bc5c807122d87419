"""`search`: the library's best model of a study, by BIC."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .._files import atomically
from .._process import progress_bar
from ..analysis.arguments import distinct_names
from ..analysis.refitting import whole
from ..data import Trajectories
from ..infer import Fit, fit
from ..model.subjects import Subjects
from ..population.shapes import Form
from .models import Model
from .ready import effects_of, size_of, unsuited, usual_route
from .screening import Screen, worth_of_spreads
from .starts import Facts, facts_of, first_start, next_start
from .structures import ELIMINATIONS, RESPONSES, Allometry, Effect, Structure
from .trials import Outcome, attempt

if TYPE_CHECKING:
    from pandas import DataFrame

ROUTES = {"iv": ["bolus"], "oral": ["first-order", "zero-order", "transit"]}
WEIGHT = re.compile(r"(?i)(?<![a-z])(b|body)?(wt|wgt|weight|bw)(bl?|kg)?(?![a-z])").search
_WORTH_A_PROCESS = 1.5
"""Seconds of a trial, beyond which starting workers pays."""
_MOST_JOBS = 4
"""A step seldom has more trials."""
_MOST_GRADES = 12
"""A covariate with so few whole values is a score, and is also tried as below a quartile."""
_FAR_BEHIND = 30.0
"""A change that has lost by so much BIC is tried again only after as much has been gained."""
_HEIRS = [("cl", "vmax"), ("vmax", "cl"), ("ka", "duration"), ("duration", "ka")]
"""Sites that take each other's place."""
_DOUBTFUL = 3
"""A part of a model is tried without, if the screen puts its worth under so many times its cost."""


@dataclass(frozen=True, eq=False, repr=False)
class Search:
    """What `search` returns.

    Attributes:
        table: A row for each model tried, in order: its ``stage``, the row that was its
            ``parent``, the ``change`` from that, the whole ``model``, its ``parameters``,
            ``log_likelihood`` and ``bic``, the ``verdict``, and whether it is the ``chosen`` one.
        fit: That of the best model, with standard errors.
        model: The best model, with its ``source``.
    """

    table: "DataFrame"
    fit: Fit
    model: Model

    def __repr__(self) -> str:
        return f"The best of {len(self.table)} models: {self.model!r}\n{self.fit!r}"


def search(
    data: Trajectories,
    *,
    route: str | None = None,
    covariates: Iterable[str] | None = None,
    weight: str | None = None,
    channel: str | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Search:
    """Choose the structure, the noise, what varies, the population's shape and the covariates.

    Each change is kept if it lowers the BIC. See [the stages](library.md#the-search).

    Args:
        data: A study with doses: concentrations, and perhaps a response as a second channel.
        route: ``"oral"``, for any dose that is absorbed, or ``"iv"``. By default both are tried.
        covariates: Those to try. By default all of ``data.covariates``.
        weight: The one to try for allometry. By default one with a name such as WT or weight.
        channel: That of the concentration. By default the first.
        seed: Of the last fit. The trials use no chance.
        n_jobs: Processes, as joblib counts them; the result is the same with any number. By
            default up to four, or joblib's own backend, once trials are slow enough to need them.
        checkpoint: A folder that keeps each finished trial, and from which the search resumes.
        progress: Whether to show a progress bar.
    """
    if route not in (None, *ROUTES):
        raise ValueError(f"route={route!r} must be 'oral' or 'iv', or be left out.")
    facts = facts_of(data, channel, len(getattr(data, "channels", ())) == 2)
    if data.values is None or len(facts.channels) > 2:
        raise ValueError(
            f"search takes a concentration and at most one response, but the channels are "
            f"{list(data.channels)}. Keep one or two, with where= or value= of read_table."
        )
    candidates = distinct_names(data.covariates if covariates is None else covariates)
    for name in candidates:
        effects_of(data, "", name)
    weights = sorted((x for x in candidates if WEIGHT(x) and x not in data.levels), key=len)
    weights = [x for x in weights if 0 < data.covariates[x].min() < data.covariates[x].max()]
    sizes = [size_of(data, x, y) for x in ([weight] if weight else weights[:1]) for y in (0.75, 1)]
    folder = None if checkpoint is None else Path(checkpoint).expanduser()
    with progress_bar(shown=progress, unit=" models") as bar:
        concentration_only = replace(facts, channels=facts.channels[:1])
        course = _Course(_channel(data, facts.channels[0]), concentration_only, n_jobs, folder, bar)
        course.run(route, candidates, sizes)
        if len(facts.channels) > 1:
            course.add_response(data, facts)
        bar.set_description_str("The last fit")
        best = course.best
        start = next_start(best.structure, facts, data, best.structure, best.outcome.values)
        model = Model(best.structure, facts, start)
        last_fit = whole(fit(model, data, seed=seed, progress=False))
    return Search(course.table(last_fit), last_fit, model)


def _channel(data: Trajectories, name: str) -> Trajectories:
    column = [data.channels.index(name)]
    fields = {x: getattr(data, x) for x in ("values", "lower", "upper", "limit")}
    kept = {key: x if x is None else x[..., column] for key, x in fields.items()}
    return data if len(data.channels) == 1 else data.replace(channels=[name], **kept)


class _Trial(NamedTuple):
    structure: Structure
    correlated: bool
    outcome: Outcome
    row: int


_Change = tuple[str, dict[str, Any]]
"""In words, and as new fields of a `Structure`, or ``correlated``."""


@dataclass(eq=False)
class _Course:
    data: Trajectories
    facts: Facts
    n_jobs: int | None
    folder: Path | None
    bar: Any
    trials: dict[tuple[Structure, bool], _Trial] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    losers: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For a change of structure or noise, its last BIC and the best one at that time."""
    best: _Trial = field(default_factory=lambda: _Trial(Structure(), False, Outcome(), 0))

    @property
    def cost(self) -> float:
        """Of a parameter."""
        return math.log(max(len(self.best.outcome.subjects), 2))

    @property
    def pruning(self) -> list[tuple[str, Callable[[], Iterable[_Change]]]]:
        """Idle spreads are taken away together, and if that loses, one by one."""
        return [("variability", self.spreads)] * 2

    def run(self, route: str | None, covariates: list[str], sizes: list[Allometry]) -> None:
        facts = self.facts
        if route or len(facts.compartments) > 1:
            self.routes = ROUTES[route or "oral"]
        else:
            self.routes = ROUTES["iv"] + ([] if facts.infused else ROUTES["oral"])
        usual = usual_route(facts)
        first = Structure(usual if usual in self.routes else self.routes[0])
        first = replace(first, mixed=len(facts.compartments) > 1)
        self.begin("structure", [first])
        self.covariates = covariates
        allometry = [
            (f"allometry by {x.covariate}, power {x.power:g}", {"allometry": x}) for x in sizes
        ]
        self.step("structure", allometry)  # it costs no parameter, and sharpens all that follows
        structure = [self.absorption, self.compartments, self.elimination]
        stages = [*(("structure", x) for x in structure), ("noise", self.noise)]
        self.settle(stages)
        self.settle(self.pruning)
        self.settle([("structure", self.near_misses), *self.pruning])
        checked = self.best
        self.settle([("variability", self.occasions)])
        self.settle([("shape", self.correlations)])
        before = self.best
        self.settle([("covariates", self.additions), ("covariates", self.removals)])
        if self.best is not before:
            self.settle([("shape", self.correlations), *self.pruning])
            self.settle([("covariates", self.additions), ("covariates", self.removals)])
        if self.best is not checked:  # a part may have stood in for what has since been added
            self.settle([("structure", self.simplifications)])

    def add_response(self, data: Trajectories, facts: Facts) -> None:
        self.data, self.facts = data, facts
        action, on_loss = ("inhibits", "stimulates") if facts.falls else ("stimulates", "inhibits")
        kinds = [(kind, action) for kind in RESPONSES] + [("turnover", f"{on_loss} loss")]
        parent = self.best.structure
        self.begin("response", [replace(parent, response=x, action=y) for x, y in kinds])
        self.settle(self.pruning)

    def begin(self, stage: str, structures: list[Structure]) -> None:
        """The best of these is taken, since there is nothing that it could be compared with."""
        reasons = [unsuited(x, self.facts) for x in structures]
        if all(reasons):
            raise ValueError(f"The route does not suit the data: {reasons[0]}.")
        self.best = self.best._replace(outcome=replace(self.best.outcome, bic=math.inf))
        texts = [str(x).rpartition(", ")[2] if x.response else str(x) for x in structures]
        self.step(stage, zip(texts, map(vars, structures), strict=True))
        if self.best.outcome.bic == math.inf:
            raise ValueError(f"No model could be fitted. The first {self.rows[-1]['verdict']}")

    def settle(self, stages: Sequence[tuple[str, Callable[[], Iterable[_Change]]]]) -> None:
        """Go round until no stage gains."""
        idle = turn = 0
        while idle < len(stages):
            stage, changes = stages[turn % len(stages)]
            gained = self.step(stage, changes())
            idle, turn = (0, turn) if gained else (idle + 1, turn + 1)

    def step(self, stage: str, changes: Iterable[_Change]) -> bool:
        """Try each change of the best model, and say whether one of them took its place."""
        parent, wanted = self.best, dict[tuple[Structure, bool], _Change]()
        for text, fields in changes:
            correlated = fields.get("correlated", parent.correlated)
            structure = replace(parent.structure, **{} if "correlated" in fields else fields)
            structure = _tidied(structure)
            key = structure, correlated and len(structure.varying) > 1
            possible = key not in self.trials and not unsuited(structure, self.facts)
            if possible and self.deficit(fields) < _FAR_BEHIND:
                wanted[key] = text, fields
        self.bar.set_description_str(stage.capitalize(), refresh=False)
        outcomes = self.outcomes(list(wanted))
        for (key, (text, _)), outcome in zip(wanted.items(), outcomes, strict=True):
            trial = self.trials[key] = _Trial(key[0], key[1], outcome, len(self.rows) + 1)
            self.rows.append({"stage": stage, "parent": parent.row or None, "change": text})
            self.best = trial if outcome.bic < self.best.outcome.bic else self.best
        for key, (_, fields) in wanted.items():
            trial = self.trials[key]
            if stage in ("structure", "noise") and parent.row:
                undone = {name: getattr(parent.structure, name) for name in fields}
                for change, loser in (fields, trial), (undone, parent):
                    self.losers[repr(change)] = loser.outcome.bic, self.best.outcome.bic
            outcome, gap = trial.outcome, trial.outcome.bic - self.best.outcome.bic
            verdict = "kept" if trial is self.best else f"lost to {self.best.row} by {gap:.1f}"
            if outcome.note:
                verdict = f"{verdict}, {outcome.note}" if gap < math.inf else outcome.note
            self.rows[trial.row - 1] |= {
                "model": _described(trial.structure, trial.correlated),
                "parameters": outcome.parameters or None,
                "log_likelihood": outcome.log_likelihood,
                "bic": outcome.bic if outcome.parameters else math.nan,
                "verdict": verdict,
            }
        self.bar.set_postfix_str(f"BIC {self.best.outcome.bic:.1f}", refresh=False)
        return self.best is not parent

    def outcomes(self, keys: list[tuple[Structure, bool]]) -> list[Outcome]:
        from joblib import Parallel, cpu_count, delayed

        parent, tasks = self.best, []
        for structure, correlated in keys:
            routes = {x.absorption == "bolus" for x in (structure, parent.structure)}
            given = structure, self.facts, self.data
            if parent.row and (len(routes) == 1 or structure.compartments > 1):
                start = next_start(*given, parent.structure, parent.outcome.values)
            else:
                start = first_start(*given)
            # A new part is given room for its spreads, which a later stage may take away.
            room = len({*structure.varying} - {*parent.structure.varying}) * self.cost
            task = Model(structure, self.facts, start), self.data, correlated, parent.outcome
            tasks.append(delayed(_remembered)(self.folder, *task, parent.outcome.bic + room))
        spent = sum(x.outcome.seconds for x in list(self.trials.values())[1:])
        slow = spent > _WORTH_A_PROCESS * max(len(self.trials), 4)
        jobs = self.n_jobs or (min(cpu_count(), _MOST_JOBS) if slow else None)
        outcomes = []
        for outcome in Parallel(jobs if tasks[1:] else 1, return_as="generator")(tasks):
            outcomes.append(outcome)
            self.bar.update()
        return outcomes

    def compartments(self) -> Iterator[_Change]:
        count = self.best.structure.compartments
        for neighbour in {count - 1, count + 1} & {1, 2, 3}:
            yield f"{neighbour} compartment{'s' * (neighbour > 1)}", {"compartments": neighbour}

    def absorption(self) -> Iterator[_Change]:
        now = self.best.structure
        for route in self.routes[: 2 if now.absorption == "bolus" else None]:
            # A lag before a chain of transits only repeats it.
            delayed = route in ("first-order", "zero-order") and now.absorption != "bolus"
            for lag in (False, True) if delayed else (False,):
                text = "intravenous" if route == "bolus" else f"{route} absorption"
                yield text + " with a lag" * lag, {"absorption": route, "lag": lag}

    def elimination(self) -> Iterator[_Change]:
        return ((f"{x} elimination", {"elimination": x}) for x in ELIMINATIONS)

    def noise(self) -> Iterator[_Change]:
        kinds = "additive", "proportional", "combined", "log-normal"
        return ((f"{x} noise", {"noise": x}) for x in kinds)

    def spreads(self) -> Iterator[_Change]:
        structure, worth = self.best.structure, worth_of_spreads(self.best.outcome)
        cost = self.cost * (len(worth) if self.best.correlated else 1)
        weak = sorted((x for x in worth if worth[x] < _DOUBTFUL * cost), key=worth.__getitem__)
        idle = [x for x in weak if worth[x] < cost / 2]
        sets = [idle, *([x] for x in weak if x not in idle)] if idle else [[x] for x in weak]
        tried = replace(structure, shared=structure.shared | {*idle}), self.best.correlated
        for sites in [[x] for x in weak] if tried in self.trials else sets:
            if len(sites) < len(worth):
                yield f"no spread of {', '.join(sites)}", {"shared": structure.shared | {*sites}}

    def structures(self) -> list[_Change]:
        return [*self.absorption(), *self.compartments(), *self.elimination()]

    def near_misses(self) -> Iterator[_Change]:
        """Structures that lost by little more than their new sites' spreads cost, without those."""
        now = self.best.structure
        for text, fields in self.structures():
            sites = replace(now, **fields).parameters
            heirs = {x for x, y in _HEIRS if y in now.parameters and y not in sites}
            new = {*sites} - {*now.parameters} - heirs
            if self.deficit(fields) < (len(new) + 2) * self.cost:
                text += f", no spread of {', '.join(sorted(new))}" * bool(new)
                yield text, fields | {"shared": now.shared | new}

    def simplifications(self) -> Iterator[_Change]:
        now = self.best.structure
        for text, fields in (*self.structures(), *self.noise()):
            new = replace(now, **fields)
            fewer = len(new.parameters + new.noises) < len(now.parameters + now.noises)
            if fewer and self.deficit(fields) < self.cost:
                yield text, fields

    def deficit(self, fields: dict[str, Any]) -> float:
        """By how much this change last lost, less all that has been gained since."""
        if repr(fields) not in self.losers:
            return -math.inf
        bic, best = self.losers[repr(fields)]
        return bic - best - (best - self.best.outcome.bic)

    def occasions(self) -> Iterator[_Change]:
        now = self.best.structure
        sites = [x for x in ("cl", "vmax", "v", "ka") if x in now.parameters]
        for site in sites if self.data.occasions is not None else ():
            if site not in now.occasions:
                fields = {"occasions": tuple(sorted((*now.occasions, site)))}
                yield f"{site} varies between occasions", fields

    def correlations(self) -> Iterator[_Change]:
        other = not self.best.correlated
        yield "correlated sites" if other else "independent sites", {"correlated": other}

    def _screen(self) -> Screen:
        outcome, data = self.best.outcome, self.data
        groups = (effects_of(data, site, x) for site in outcome.sites for x in self.covariates)
        offered = [x for effects in groups for x in effects]
        for x in [x for x in offered if x.form == "power"]:
            unit = float(f"{2 * data.covariates[x.covariate].std():.1g}")
            offered.append(x._replace(form="linear", unit=unit))
        for x in [x for x in offered if x.form == "linear"]:
            values = data.covariates[x.covariate].double()
            if len(values.unique()) <= _MOST_GRADES and not (values % 1).any():
                cuts = values.quantile(values.new_tensor([0.25, 0.5, 0.75]), interpolation="lower")
                cuts = cuts[cuts > values.min()].unique().long().tolist()
                offered += [x._replace(form="below", reference=cut) for cut in cuts]
        return Screen(outcome, data, list(self.best.structure.effects), offered)

    def additions(self) -> Iterator[_Change]:
        if not (self.covariates and self.best.outcome.sites):
            return
        screen, now = self._screen(), self.best.structure.effects
        likely = screen.forward(self.cost)
        sets = [likely, likely[:1]] if likely else [[x] for x in screen.forward(self.cost / 2)[:2]]
        for added in sets:
            yield f"with {_listed(added)}", {"effects": tuple(sorted({*now, *added}, key=repr))}

    def removals(self) -> Iterator[_Change]:
        now = self.best.structure.effects
        worth = self._screen().worth(self.best.outcome.values) if now else {}
        for effect in (x for x in now if worth.get(x, 0) < _DOUBTFUL * self.cost / 2):
            yield f"without {_listed([effect])}", {"effects": tuple(x for x in now if x != effect)}

    def table(self, last_fit: Fit) -> "DataFrame":
        import pandas as pd

        rows = [row | {"chosen": False} for row in self.rows]
        assert last_fit.likelihood is not None
        for shape, row in last_fit.likelihood.shapes.iterrows():
            gap = row["bic"] - last_fit.likelihood.bic
            rows.append(
                {"stage": "last fit", "parent": self.best.row, "change": shape}
                | {"model": _described(self.best.structure, shape), **row}
                | {"verdict": "chosen" if row["chosen"] else f"lost by {gap:.1f}"}
            )
        table = pd.DataFrame(rows, index=pd.RangeIndex(1, len(rows) + 1, name="row"))
        return table.astype({"parent": "Int64", "parameters": "Int64"})


def _tidied(structure: Structure) -> Structure:
    """Without what was said of sites that it no longer has."""
    sites = {*structure.parameters}
    return replace(
        structure,
        shared=structure.shared & (sites | Structure.shared),
        effects=tuple(x for x in structure.effects if x.site in sites),
        occasions=tuple(x for x in structure.occasions if x in sites),
    )


def _listed(effects: Iterable[Effect]) -> str:
    return ", ".join(x.name + " (linear)" * (x.form == "linear") for x in effects)


def _described(structure: Structure, shape: bool | str) -> str:
    shape = str(Form(shape)) if isinstance(shape, bool) else shape
    parts = [str(structure), f"{', '.join(structure.varying)} vary: {shape}"]
    parts += [f"{', '.join(structure.occasions)} by occasion"] * bool(structure.occasions)
    if size := structure.allometry:
        parts.append(f"allometry by {size.covariate}, power {size.power:g}")
    return "; ".join(filter(None, [*parts, _listed(structure.effects)]))


def _polished(
    model: Model, data: Trajectories, correlated: bool, parent: Outcome, bar: float
) -> Outcome:
    """A new ``km`` may stall on its ridge with ``vmax``. With a spread, the subjects lead it on."""
    outcome, wanted = attempt(model, data, correlated, parent, bar), model.structure
    new_sites = {"cl", "km", "v2", "v3"} & ({*model.start} ^ {*parent.values})
    if "km" not in model.start or not new_sites or not outcome.bic < bar + _FAR_BEHIND / 2:
        return outcome
    later, seconds = outcome, outcome.seconds
    for structure in replace(wanted, shared=wanted.shared - {"km"}), wanted:
        start = next_start(wanted, model.facts, data, wanted, later.values or model.start)
        room = 0 if structure is wanted else _FAR_BEHIND
        later = attempt(Model(structure, model.facts, start), data, correlated, later, bar + room)
        seconds += later.seconds
    return replace(min(outcome, later, key=lambda x: x.bic), seconds=seconds)


def _remembered(
    folder: Path | None,
    model: Model,
    data: Trajectories,
    correlated: bool,
    parent: Outcome,
    bar: float,
) -> Outcome:
    """A file is named by all that its trial depends on, so another study's cannot be mistaken."""
    if folder is None:
        return _polished(model, data, correlated, parent, bar)
    key = repr([Subjects.among((data,)).digest(), model.source, correlated, parent.covariance, bar])
    path = folder / f"trial-{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
    try:
        return Outcome(**json.loads(path.read_text(encoding="utf-8")))
    except (FileNotFoundError, ValueError, TypeError):
        outcome = _polished(model, data, correlated, parent, bar)
    folder.mkdir(parents=True, exist_ok=True)
    atomically(path, lambda file: file.write(json.dumps(asdict(outcome)).encode()))
    return outcome
