"""What an SBML model means: a formula for each id, each rate and each initial value.

An id that no assignment rule sets has a *store*. It holds a species' amount, or its concentration
if that is what a rate rule changes. The stores that a reaction, a rate rule or an event changes
are the states.
"""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ...compiler.derivatives import tangents
from ...compiler.expression import ONE, ZERO, Expr, as_expr, in_order, load, substitute
from ...compiler.operations import ELEMENTWISE
from ..formulas import TIME, expand, leaves, name_of
from ..limits import MOST_OPERATIONS, MOST_STATES
from . import algebra
from .document import refusal
from .events import Event, assigned
from .mathml import Translator, rate_of, symbol


@dataclass
class Network:
    """Every formula is in terms of the stores and the time."""

    nodes: list[Expr] = field(default_factory=list)
    """All their parts, operands first, so that pickling them does not recurse."""
    defaults: dict[str, float] = field(default_factory=dict)
    settable: dict[str, tuple[Expr, Expr]] = field(default_factory=dict)
    """For each name that can be `given`, a store and the initial value that it then has."""
    initial: dict[Expr, Expr] = field(default_factory=dict)
    rates: dict[Expr, Expr] = field(default_factory=dict)
    outputs: dict[str, Expr] = field(default_factory=dict)
    symbols: dict[str, Expr] = field(default_factory=dict)
    """What each id means in a formula."""
    factors: dict[str, Expr] = field(default_factory=dict)
    """What turns that into its store."""
    events: list[Event] = field(default_factory=list)
    delays: dict[Expr, list[Expr]] = field(default_factory=dict)
    """For each delayed leaf: its value, the delay, and its value at rest. Inner ones come first."""
    constraints: dict[str, Expr] = field(default_factory=dict)


def given(name: str) -> Expr:
    return load("given", name)


def store_of(name: str) -> Expr:
    return load("store", name)


def read_network(model: Any) -> Network:
    return _Reader(model).read()


def _has_math(element: Any) -> bool:
    if not element.isSetMath():
        warnings.warn(str(refusal(element, "has no math, and so has no effect.")), stacklevel=2)
    return element.isSetMath()


def _references(reaction: Any) -> list[tuple[int, Any]]:
    sides = (-1, reaction.getListOfReactants()), (1, reaction.getListOfProducts())
    return [(sign, reference) for sign, side in sides for reference in side]


class _Reader:
    def __init__(self, model: Any) -> None:
        self.model, self.network = model, Network()
        self.reactions = list(model.getListOfReactions())
        self.species = {x.getId(): x for x in model.getListOfSpecies()}
        named = [*model.getListOfCompartments(), *model.getListOfSpecies()]
        named += model.getListOfParameters()
        if model.getLevel() > 2:
            named += [
                x for reaction in self.reactions for _, x in _references(reaction) if x.isSetId()
            ]
        ids = Counter(x.getId() for x in named + self.reactions)
        for element in (x for x in named if ids[x.getId()] > 1):
            raise refusal(element, "shares its id with another element. Rename one.")
        self.variables = {x.getId(): x for x in named}
        self.translate = Translator(model, set(ids))
        self.definitions: dict[Expr, Expr] = {}
        rules = self._by_target(x for x in model.getListOfRules() if not x.isAlgebraic())
        self.assigned = {name: x for name, x in rules.items() if x.isAssignment()}
        self.driven = {name: x for name, x in rules.items() if x.isRate()}
        self.started = self._by_target(model.getListOfInitialAssignments(), constant=True)

    def read(self) -> Network:
        network = self.network
        for name, element in self.variables.items():
            self._define(name, element)
        for reaction in self.reactions:
            self._react(reaction)
        network.rates |= {store_of(name): self.translate(x) for name, x in self.driven.items()}
        events = [(x, self._changed(x)) for x in self.model.getListOfEvents() if _can_fire(x)]
        set_by_events = {store_of(x): ZERO for _, changed in events for x in changed}
        network.rates = set_by_events | network.rates
        for name in self.variables:
            self._define_rate(name)
        self._solve_algebra()
        for number, constraint in enumerate(self.model.getListOfConstraints(), 1):
            if _has_math(constraint):
                label = f"constraint {number}, on line {constraint.getLine()},"
                network.constraints[label] = self.translate(constraint)
        if len(network.rates) > MOST_STATES:
            raise ValueError(
                f"The model has {len(network.rates):,} states, and the limit is {MOST_STATES:,}."
            )
        tables: list[dict[Any, Expr]] = [network.initial, network.rates, network.outputs]
        network.symbols = dict(self.translate.symbols)
        network.factors = {x: self._per_value(x) for x in self.variables if x in network.settable}
        tables += [network.symbols, network.factors]
        for table in (*tables, network.constraints):
            table.update(zip(table, self._resolved(*table.values()), strict=True))
        starts = self._resolved(*(start for _, start in network.settable.values()))
        for (name, (store, _)), start in zip(network.settable.items(), starts, strict=True):
            network.settable[name] = store, start
        network.events += [self._event(event, changed) for event, changed in events]
        for parts, leaf in self.translate.delays.items():
            resting = self.definitions | dict.fromkeys(map(rate_of, self.variables), ZERO)
            network.delays[leaf] = self._resolved(*parts, *expand(parts[:1], resting))
        if len(in_order(network.rates.values())) > MOST_OPERATIONS:
            raise ValueError(
                f"The rates take more than the limit of {MOST_OPERATIONS:,} operations."
            )
        network.nodes += in_order(x for table in tables for x in table.values())
        expand(network.initial, network.initial)  # raises on a circle
        return network

    def _resolved(self, *formulas: Expr) -> list[Expr]:
        expanded = expand(formulas, self.definitions)
        for leaf in leaves(expanded, "rate"):
            self.definitions[leaf] = leaf  # so that one which needs itself is a circle
            self.definitions[leaf] = self._derivative(symbol(name_of(leaf)))
        return expand(expanded, self.definitions) if leaves(expanded, "rate") else expanded

    def _derivative(self, formula: Expr) -> Expr:
        (formula,), rates = self._resolved(formula), self.network.rates
        if leaves([formula], "delayed"):
            raise ValueError("The rate of a delayed value is not supported.")
        states = [x for x in leaves([formula]) if x in rates]
        flow = dict(zip(states, self._resolved(*map(rates.__getitem__, states)), strict=True))
        return tangents([formula], flow | {TIME: ONE})[0]

    def _solve_algebra(self) -> None:
        """A linear rule becomes an assignment. Newton's method follows the root of another."""
        network = self.network
        rules = [x for x in self.model.getListOfRules() if x.isAlgebraic() and _has_math(x)]
        if not rules:
            return
        free = {k for k, x in self.variables.items() if not x.getConstant()} - {*self.assigned}
        free -= set(map(name_of, network.rates))
        written = list(map(self.translate, rules))
        through = {symbol(name): self.definitions[symbol(name)] for name in self.assigned}
        reads = [{*map(name_of, leaves(expand([x], through), "symbol"))} & free for x in written]
        unstated = {x for x in free if not _stated(self.variables[x]) and x not in self.started}
        names = algebra.matched(reads) or algebra.matched([x & unstated or x for x in reads])
        if names is None:
            raise refusal(
                rules[0],
                f"and any others are {len(rules)} for the variables {sorted(set().union(*reads))}, "
                "which nothing else sets. There must be one for each: declare the rest constant.",
            )
        for name in names:
            del self.definitions[rate_of(name)]
        residuals, stores = self._resolved(*written), list(map(store_of, names))
        for block in algebra.blocks(residuals, stores):
            equations = expand([residuals[i] for i in block], self.definitions)
            unknowns = [stores[i] for i in block]
            guesses = [store_of(f"{name_of(x)}, nearly") for x in unknowns]
            initial = {x: network.initial.pop(x) for x in unknowns}
            stated = [ONE if name_of(x) in unstated else y for x, y in initial.items()]
            roots = algebra.iterated(equations, unknowns, guesses, 8)
            self.definitions |= zip(unknowns, roots, strict=True)
            if guesses[0] in leaves(roots):
                starts = algebra.iterated(equations, unknowns, stated, 40)
                network.initial |= zip(guesses, starts, strict=True)
                network.rates |= zip(guesses, [*map(self._derivative, roots)], strict=True)
        network.settable = {k: x for k, x in network.settable.items() if x[0] not in stores}
        for name in network.defaults.keys() - network.settable.keys():
            self.definitions[given(name)] = as_expr(network.defaults.pop(name))

    def _by_target(self, elements: Any, constant: bool = False) -> dict[str, Any]:
        by_target = {}
        for element in filter(_has_math, elements):
            name = element.getSymbol() if constant else element.getVariable()
            if name not in self.variables:
                raise refusal(element, f"sets {name!r}, which is no variable of the model.")
            if name in by_target:
                raise refusal(element, f"sets {name!r} a second time. Remove one.")
            if not constant and self.variables[name].getConstant():
                raise refusal(element, f"changes {name!r}, which is declared constant.")
            by_target[name] = element
        return by_target

    def _size(self, species: Any) -> Expr:
        compartment = self.model.getCompartment(species.getCompartment())
        if compartment is None:
            raise refusal(species, f"is in {species.getCompartment()!r}, which is no compartment.")
        point = compartment.getSpatialDimensionsAsDouble() == 0
        sized = compartment.isSetSize() or compartment.getId() in self.assigned | self.started
        return ONE if point and not sized else symbol(compartment.getId())

    def _volume(self, name: str) -> Expr:
        """What turns the id's value in a formula into an amount."""
        species = self.species.get(name)
        return ONE if species is None or species.getHasOnlySubstanceUnits() else self._size(species)

    def _per_value(self, name: str) -> Expr:
        """What turns the id's value in a formula into its store."""
        return ONE if name in self.driven else self._volume(name)

    def _define(self, name: str, element: Any) -> None:
        network, store, volume = self.network, store_of(name), self._volume(name)
        if name in self.assigned:
            if name in self.started:
                raise refusal(self.started[name], "sets what an assignment rule sets. Remove one.")
            self.definitions[symbol(name)] = self.translate(self.assigned[name])
        else:
            self.definitions[symbol(name)] = store / self._per_value(name)
        stores_amount = name not in self.assigned and name not in self.driven
        network.outputs[name] = store if stores_amount else symbol(name) * volume
        starts = {name: given(name) if stores_amount else given(name) / volume}
        if name in self.species:
            size, label = self._size(element), f"[{name}]"
            network.outputs[label] = symbol(name) if volume is size else symbol(name) / size
            starts[label] = given(label) * (size if stores_amount or volume is ONE else ONE)
        if name in self.assigned:
            return
        network.settable |= {label: (store, start) for label, start in starts.items()}
        if name in self.started:
            network.initial[store] = self.translate(self.started[name]) * self._per_value(name)
        else:
            stated = _stated(element)
            network.defaults |= stated
            network.initial[store] = starts[next(iter(stated), name)]

    def _define_rate(self, name: str) -> None:
        if name not in self.assigned:
            change, volume = self.network.rates.get(store_of(name), ZERO), self._per_value(name)
            growth = ZERO if volume is ONE else symbol(name) * rate_of(name_of(volume))
            self.definitions[rate_of(name)] = (change - growth) / volume

    def _react(self, reaction: Any) -> None:
        network, name, law = self.network, reaction.getId(), reaction.getKineticLaw()
        if reaction.isSetFast() and reaction.getFast():
            raise refusal(reaction, "is marked fast, which is not supported. Give it a rate.")
        if law is None or not law.isSetMath():
            raise refusal(reaction, "has no kinetic law, so its rate is unknown.")
        local = {}
        for parameter in map(law.getParameter, range(law.getNumParameters())):
            label = f"{name}.{parameter.getId()}"
            store = local[parameter.getId()] = store_of(label)
            network.initial[store], network.settable[label] = given(label), (store, given(label))
            network.defaults |= {f"{name}.{k}": x for k, x in _stated(parameter).items()}
            self.definitions[rate_of(label)] = ZERO
        self.definitions[symbol(name)] = self.translate(law, local)
        network.outputs[name] = symbol(name)
        for sign, reference in _references(reaction):
            if (species := self.species.get(reference.getSpecies())) is None:
                raise refusal(reaction, f"uses {reference.getSpecies()!r}, which is no species.")
            if species.getBoundaryCondition():
                continue
            if species.getConstant() or species.getId() in self.assigned | self.driven:
                raise refusal(
                    species,
                    f"is changed by reaction {name!r}, but is constant or has a rule. Make it a "
                    "boundary species.",
                )
            flow = self._stoichiometry(reaction, reference) * symbol(name)
            factor = species.getConversionFactor() or self.model.getConversionFactor()
            if factor and factor not in self.variables:
                raise refusal(species, f"has the conversion factor {factor!r}, which is unknown.")
            flow, store = flow * symbol(factor) if factor else flow, store_of(species.getId())
            so_far = network.rates.get(store, ZERO)
            network.rates[store] = so_far + flow if sign > 0 else so_far - flow

    def _stoichiometry(self, reaction: Any, reference: Any) -> Expr:
        if reference.isSetStoichiometryMath():
            return self.translate(reference.getStoichiometryMath())
        if self.model.getLevel() == 2:
            return as_expr(reference.getStoichiometry() / reference.getDenominator())
        if reference.isSetId():
            return symbol(reference.getId())
        if not reference.isSetStoichiometry():
            raise refusal(reaction, f"has no stoichiometry for {reference.getSpecies()!r}.")
        return as_expr(reference.getStoichiometry())

    def _changed(self, event: Any) -> dict[str, Any]:
        changed = self._by_target(event.getListOfEventAssignments())
        for name in changed.keys() & self.assigned:
            raise refusal(event, f"sets {name!r}, which an assignment rule sets.")
        return changed

    def _event(self, event: Any, changed: dict[str, Any]) -> Event:
        stores, trigger = list(map(store_of, changed)), event.getTrigger()
        factors = self._resolved(*map(self._per_value, changed))
        updates = {x: assigned(x) * factor for x, factor in zip(stores, factors, strict=True)}
        for name in (x for x in self.species if x in self.driven):  # its amount stays
            (before,) = self._resolved(self._volume(name))
            if (after := substitute([before], updates)[0]) is not before:
                store = store_of(name)
                updates[store] = updates.get(store, store) * before / after
        parts = trigger, event.getDelay(), event.getPriority()
        condition, delay, priority = (
            self._resolved(self.translate(x))[0] if x is not None and x.isSetMath() else None
            for x in parts
        )
        return Event(
            str(refusal(event, "")).strip(),
            ELEMENTWISE["ne"](condition, ZERO),
            delay or ZERO,
            priority,
            stores,
            self._resolved(*map(self.translate, changed.values())),
            updates,
            event.getUseValuesFromTriggerTime(),
            trigger.getPersistent(),
            as_expr(trigger.getInitialValue()),
        )


def _can_fire(event: Any) -> bool:
    if event.getTrigger() is None:
        warnings.warn(str(refusal(event, "has no trigger, and so has no effect.")), stacklevel=2)
    return event.getTrigger() is not None and _has_math(event.getTrigger())


def _stated(element: Any) -> dict[str, float]:
    """The number that the file gives an element, if any, under the name that sets it."""
    name = element.getId()
    for attribute in ("InitialAmount", "InitialConcentration", "Size", "Value", "Stoichiometry"):
        if getattr(element, f"isSet{attribute}", bool)():
            label = f"[{name}]" if attribute == "InitialConcentration" else name
            return {label: getattr(element, f"get{attribute}")()}
    return {}
