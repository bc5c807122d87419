"""Put a control stream's records together into a model and its data."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...compiler.expression import ONE, ZERO, Expr, as_expr, equal, in_order, load, where
from ...data import Trajectories
from ..formulas import TIME, Formulas, expand, leaves, name_of
from ..limits import MOST_OPERATIONS
from .abbreviations import Abbreviations
from .code import Program
from .dataset import RESERVED, Dataset, read_dataset
from .design import Design
from .kinetics import Kinetics, read_kinetics
from .memory import Memory
from .model import Compartments, Sites, StreamModel
from .observations import Channel, Observations, read_observations
from .parameters import Parameters, site
from .priors import freed, log_priors, prior_of
from .records import SUBPOPULATION, Records, column
from .stream import Stream

_MODIFIERS = {"ALAG": "lag", "F": "bioavailability", "R": "rate", "D": "duration"}
_MOST_CLASSES, _MOST_MODEL_TIMES = 20, 30
_Groups = dict[str, dict[str, Expr]]


class Study(NamedTuple):
    """A stream's model and data, and the parts that its results are written from."""

    model: StreamModel
    data: Trajectories
    stream: Stream
    dataset: Dataset
    memory: Memory
    design: Design
    observations: Observations
    sites: Sites
    compartments: Compartments | None
    numbered: Callable[..., Trajectories]


def read_study(path: Path, free: bool) -> Study:
    stream = Stream(path)
    names = Abbreviations(stream)
    kinetics = None if stream.records["PRED"] else read_kinetics(stream, names)
    parameters, dataset = Parameters(stream, names), read_dataset(stream)
    records = Records(dataset, kinetics, parameters, bool(stream.records["SIMULATION"]))
    known = parameters.known | records.known
    shares = _mixture(stream, Program(known, names, records.ever), records)
    known |= {f"MIXP({i})": x for i, x in enumerate(shares, 1)}
    known |= {"MIXNUM": SUBPOPULATION + 1} if shares else {}
    program = Program(known | names.selected(known), names, records.ever)
    groups, calls = _run(stream, program, kinetics, records)
    flat = [x for group in groups.values() for x in group.values()]
    if len(in_order(flat)) > MOST_OPERATIONS:
        raise ValueError(f"The code takes more than the limit of {MOST_OPERATIONS:,} operations.")
    memory = Memory(records, program, calls)
    for kind, group in groups.items():
        rows = {"Y": records.measured, "doses": records.dose}.get(kind, records.subject > 0)
        group.update(zip(group, memory.settled(group.values(), rows), strict=True))
    observations = read_observations(records, program, *groups.pop("Y").values())
    if rates := groups.get("rates"):
        rates.update(zip(rates, records.advancing(list(rates.values())), strict=True))
    outputs = [x for group in groups.values() for x in group.values()]
    for name in map(name_of, leaves(outputs, "earlier")):
        raise ValueError(f"$PK reads {name}, which is not supported.")
    for y, loadings, _ in observations.channels.values():
        outputs += [y, Channel(y, loadings).sd] if loadings else [y]
    outputs += shares

    for name in map(name_of, leaves(outputs, "column")):
        if name in dataset.blank and name not in RESERVED:
            dataset.notice_blanks(name, True, "Fill it in.")

    design = Design(records)
    derived = _derived(program, memory, design, outputs)
    shares = [design.at_rows(x, records.subject > 0, "the start") for x in shares]
    sites, zeros = _sites(stream, records, outputs, free, derived, shares)
    groups = {k: dict(zip(x, expand(x.values(), zeros), strict=True)) for k, x in groups.items()}
    compartments = _compartments(kinetics, program, design, groups) if kinetics else None
    channels, earlier = {}, {}
    for label, channel in observations.channels.items():
        parts = expand([channel.y, *(channel.loadings or [])], zeros)
        amounts = {
            x: load("earlier", f"{name_of(x)}, for {label}") for x in leaves(parts, "earlier")
        }
        rows = observations.labels == label
        y, *loadings = design.at_samples(expand(parts, amounts), rows, label)
        channels[label] = channel._replace(y=y, loadings=loadings or None)
        for leaf, (state, time) in ((amounts[x], records.earlier[x]) for x in amounts):
            earlier[leaf] = state, design.at_samples([time], rows, label)[0]
    (together,) = design.at_samples([observations.together], records.measured, "")
    summary = [f"ADVAN{kinetics.advan}" if kinetics else "$PRED"]
    summary += [f"{len(records.rows)} rows read and {dataset.ignored} ignored"]
    if stream.unread:
        summary += [f"not read: {' '.join(stream.unread)}"]
    model = StreamModel(sites, compartments, channels, together, earlier, ", ".join(summary))
    steady = program.variables.get("I_SS", as_expr(bool(kinetics and kinetics.steady)))
    if steady not in (ZERO, ONE, as_expr(3)):
        raise program.refusal("I_SS", "is supported only as 0, 1 or 3, for all subjects.")
    endogenous = bool(kinetics and kinetics.general)
    table = design.table(observations, endogenous, steady is not ZERO)
    pieces = stream, dataset, memory, design, observations, sites, compartments
    data, model.priors = design.trajectories(table), _uses_prior(stream)
    if stream.records["DESIGN"] and not stream.records["ESTIMATION"]:
        data, model.planned = design.groups(table, data, stream), True
    model.planned |= records.planned
    return Study(model, data, *pieces, partial(design.numbered, table))


def _uses_prior(stream: Stream) -> bool:
    """In the last estimation."""
    prior, off = stream.optional("PRIOR"), stream.settings("ESTIMATION").get("NOPRIOR") == "1"
    if prior is None or off or not stream.records["ESTIMATION"]:
        return False
    simulating = re.search(r"\bSIM|ICALL\W*(EQ\.)?4", prior.code)
    if simulating and not re.search(r"\bEST|ICALL\W*(EQ\.)?2", prior.code):
        return False
    problem = "it counts only with priors=True, which fit needs in Python."
    warnings.warn(str(prior.refusal(problem)), stacklevel=4)
    return True


def _mixture(stream: Stream, program: Program, records: Records) -> list[Expr]:
    """The share of each subpopulation of ``$MIX``."""
    if not (mix := stream.records["MIX"]):
        return []
    variables = program.run(mix)
    count = variables.get("NSPOP", ZERO)
    if count.op != "constant" or count.value not in range(1, _MOST_CLASSES + 1):
        raise mix[0].refusal(f"NSPOP must be a whole number from 1 to {_MOST_CLASSES}.")
    records.classes = int(count.value)
    shares = [variables.get(f"P({i + 1})", ZERO) for i in range(records.classes)]
    for leaf in (x for x in leaves(shares) if x.value[0] != "column"):
        if leaf not in records.parameters.thetas:
            raise mix[0].refusal(f"{name_of(leaf)} is no THETA, and no data item.")
    initial = records.evaluate(shares)
    if not ((initial >= 0).all() and (abs(initial.sum(0) - 1) < 1e-6).all()):
        raise mix[0].refusal("at the initial estimates, the P(i) are no shares that add up to 1.")
    return shares


def _run(
    stream: Stream, program: Program, kinetics: Kinetics | None, records: Records
) -> tuple[_Groups, dict[str, Expr]]:
    """The formulas that the model needs, and where the code runs that is not run at each record."""
    groups, calls = ({}, {}) if kinetics is None else _run_pk(stream, program, kinetics, records)
    for name in () if kinetics else ("PK", "DES", "ERROR", "MODEL", "SUBROUTINES"):
        for record in stream.records[name]:
            raise record.refusal("this is not supported beside $PRED.")
    last = stream.records["ERROR" if kinetics else "PRED"] or [stream.single("ERROR")]
    assigned = program.run(last)
    if (protocol := assigned.get("CALLFL")) is ONE:
        raise program.refusal("CALLFL", "is supported here only as -1 or 0.")
    calls |= dict.fromkeys(assigned, equal(column("MDV"), 0)) if protocol is ZERO else {}
    if "Y" not in program.variables:
        raise last[-1].refusal("Y is never set, but in a simulation.")
    for name in (x for x in program.places if x.startswith("MPAST(")):
        if (time := name.replace("MPAST", "MTIME")) not in program.variables:
            raise program.refusal(name, f"needs {time}, which is never set.")
    # What $DES has worked out is read at the record's time.
    variables = dict(program.variables)
    at_record = expand(variables.values(), program.model_times | {TIME: column("TIME")})
    program.variables.update(zip(variables, at_record, strict=True))
    flag = program.variables.get("F_FLAG", as_expr(stream.likelihood))
    return groups | {"Y": {"Y": program.variables["Y"], "F_FLAG": flag}}, calls


def _run_pk(
    stream: Stream, program: Program, kinetics: Kinetics, records: Records
) -> tuple[_Groups, dict[str, Expr]]:
    """The formulas that the solver needs, by the names in the code."""
    numbers, rows = range(1, kinetics.size + 1), records.rows
    flags = {f"MPAST({i + 1})": load("past", f"MTIME({i + 1})") for i in range(_MOST_MODEL_TIMES)}
    program.known |= flags
    pk = program.run(stream.records["PK"] or [stream.single("PK")])
    calls = _hold_between_calls(program, records, pk)
    for name in pk.keys() - {f"A_0({n})" for n in numbers}:
        if name.startswith("A_0("):
            raise program.refusal(name, f"is beyond the {kinetics.size} compartments.")
    for flag in flags.values():
        time = pk.get(name_of(flag), ZERO)
        program.model_times[flag] = where(time <= 0, ONE, time < TIME)
        if time is not ZERO:
            moves = rows.assign(x=records.evaluate([time])[0]).groupby(records.subject).x
            if "MTDIFF" not in pk and moves.nunique().max() > 1:
                raise program.refusal(name_of(flag), "changes within a subject. Set MTDIFF=1.")
            records.refuse(records.item("SS") > 0, "a steady state is not supported with MTIME.")
    program.known |= {name_of(x): x for x in kinetics.states} | {"T": TIME}
    for name in program.run(stream.records["DES"]).keys() & pk.keys():
        raise program.refusal(name, "is set in both $PK and $DES, which is not supported.")
    rates = expand(kinetics.rates(program), program.model_times)
    groups = {"rates": dict(zip(map(str, numbers), rates, strict=True))}
    at_record = program.model_times | {TIME: column("TIME")}
    pk = dict(zip(pk, expand(pk.values(), at_record), strict=True))
    groups["initial"] = {f"A_0({n})": pk.get(f"A_0({n})", ZERO) for n in numbers}
    groups["doses"] = {name: pk[name] for name in _dose_names(kinetics, records, pk)}
    program.known["F"] = ZERO
    for number in map(int, rows["observed compartment"].unique()):
        if number in numbers:
            level = kinetics.states[number - 1] / pk.get(kinetics.scale_name(number, pk), ONE)
            here = (
                ONE if program.known["F"] is ZERO else equal(column("observed compartment"), number)
            )
            program.known["F"] = where(here, level, program.known["F"])
    return groups, calls


def _hold_between_calls(program: Program, records: Records, pk: dict[str, Expr]) -> dict[str, Expr]:
    """With CALLFL 1 or 0, ``$PK`` sees only the first record of a subject, or of a time."""
    protocol = pk.get("CALLFL", as_expr(-1))
    if protocol not in map(as_expr, (-2, -1, 0, 1)):
        raise program.refusal("CALLFL", "must be -2, -1, 0 or 1.")
    if protocol.value < 0:
        return {}
    called = (records.subject if protocol is ONE else records.moment).diff() != 0
    read = leaves(pk.values(), "column")
    held = {x: records.at(called, name_of(x), "the call of $PK") for x in read}
    changed = {old: new for old, new in held.items() if old is not new}
    pk.update(zip(pk, expand(pk.values(), changed), strict=True))
    records.rows["$PK is called"] = called.astype(float)
    return dict.fromkeys(pk, column("$PK is called"))


def _dose_names(kinetics: Kinetics, records: Records, pk: dict[str, Expr]) -> Iterator[str]:
    """The lags, bioavailabilities, rates and durations that act on some dose."""
    for number in range(1, kinetics.size + 1):
        into = records.dose & (records.compartment == number)
        yield from (x for x in (f"ALAG{number}", f"F{number}") if x in pk and into.any())
        for name, code in ((f"R{number}", -1), (f"D{number}", -2)):
            if (modelled := into & (records.item("RATE") == code)).any():
                records.refuse(modelled & (name not in pk), f"RATE {code} needs {name} in $PK.")
                yield name


def _compartments(
    kinetics: Kinetics, program: Program, design: Design, groups: _Groups
) -> Compartments:
    records, modifiers, initial = design.records, {}, []
    for name, formula in groups["doses"].items():
        letters = name.rstrip("0123456789")
        number = int(name.removeprefix(letters))
        rows = records.dose & (records.compartment == number)
        if letters in ("R", "D"):
            rows &= records.item("RATE") == {"R": -1, "D": -2}[letters]
        lagged = letters != "ALAG" and f"ALAG{number}" in groups["doses"]
        if design.changes_while_due(formula, rows, lagged):
            raise program.refusal(
                name, "changes while a repeated or lagged dose is due, which is not supported."
            )
        modifiers[_MODIFIERS[letters], number - 1] = design.by_dose(name, formula, rows)
    starts = records.rows["A_0FLG"] == 1
    for name, formula in groups["initial"].items():
        if design.kinds(formula, starts).any():
            raise program.refusal(name, "changes at a reset, which is not supported.")
        initial.append(design.at_rows(formula, starts, "the start"))
    return Compartments(
        kinetics.states, design.over_time(groups["rates"].values()), initial, modifiers
    )


def _derived(
    program: Program, memory: Memory, design: Design, outputs: list[Expr]
) -> dict[str, Expr]:
    """The variables that take an ETA and have one value for each subject, such as CL."""
    derived, used, records = {}, set(leaves(outputs, "site")), design.records
    for name in program.individual:
        (formula,) = expand([program.variables[name]], memory.definitions)
        inputs = {
            x for x in leaves([formula]) if x.value[0] != "column" or not design.steady[name_of(x)]
        }
        taken = name in records.parameters.named or site(name) in used
        if inputs <= used and not inputs.isdisjoint(records.parameters.etas) and not taken:
            derived[name] = design.at_rows(formula, records.subject > 0, "the start")
    return derived


def _needed(parameters: Parameters, outputs: Iterable[Expr]) -> set[Expr]:
    needed = set(leaves(outputs, "site"))
    for leaf, eta in reversed(parameters.etas.items()):
        needed.update(leaves([eta.mean, eta.sd], "site") if leaf in needed else ())
    return needed


def _sites(
    stream: Stream,
    records: Records,
    outputs: list[Expr],
    free: bool,
    derived: dict[str, Expr],
    shares: list[Expr],
) -> tuple[Sites, dict[Expr, Expr]]:
    """With the ETAs that have gone into their THETAs, and are 0 from now on."""
    parameters = records.parameters
    needed = _needed(parameters, outputs)
    if idle := [name_of(x) for x in (*parameters.shared, *parameters.etas) if x not in needed]:
        warnings.warn(f"{idle} have no effect on this data, and are not estimated.", stacklevel=4)
    pairs = freed(records, outputs, [x for x in parameters.etas if x in needed]) if free else {}
    zeros, merged = dict.fromkeys(pairs, ZERO), dict(pairs.values())
    gone = _needed(parameters, outputs) - (needed := _needed(parameters, expand(outputs, zeros)))
    etas = {leaf: Formulas(x[:2]) for leaf, x in parameters.etas.items() if leaf in needed}
    if free and etas:
        warnings.warn(
            f"{list(map(name_of, etas))} stay Gaussian. An ETA is set free only if its OMEGA is "
            "neither FIX nor SAME, and each ETA of its block multiplies, as EXP(ETA), or adds to "
            "every use of one estimated THETA.",
            stacklevel=4,
        )
    shared = {
        leaf: x for leaf, x in parameters.shared.items() if leaf in needed and leaf not in merged
    }
    prior = stream.optional("PRIOR")
    if prior and pairs:
        lost = f"with free=True, {list(map(name_of, merged))} and their variances have no prior."
        warnings.warn(str(prior.refusal(lost)), stacklevel=4)
    logs = log_priors(prior, parameters, shared) if prior else {}
    sites = Sites(
        {leaf: prior_of(leaf, x, records, outputs) for leaf, x in shared.items()},
        merged,
        Formulas(shares),
        etas,
        {leaf: x.occasion for leaf, x in parameters.etas.items() if x.occasion is not None},
        {name: Formulas(expand([x], zeros)) for name, x in derived.items()},
        {k: Formulas([x]) for k, x in parameters.named.items() if gone.isdisjoint(leaves([x]))},
        {leaf: x.start for leaf, x in parameters.shared.items()}
        | dict.fromkeys([*etas, *[SUBPOPULATION] * bool(shares)], 0.0),
        parameters,
        {leaf: Formulas([x]) for leaf, x in logs.items()},
    )
    return sites, zeros
