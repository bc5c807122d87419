import pickle
import sys
import zipfile
from math import factorial

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import pyro_localw2 as lw
from benchmarks.sbml_suite import outcome

libsbml = pytest.importorskip("libsbml", reason="the sbml extra is not installed")
TIMES = np.linspace(0, 4, 9)
HEAD = '<sbml xmlns="http://www.sbml.org/sbml/level3/version2/core" level="3" version="2"'
COMP = ' xmlns:comp="http://www.sbml.org/sbml/level3/version1/comp/version1" comp:required="true"'


def math(formula):
    return libsbml.writeMathMLToString(libsbml.parseL3Formula(formula)).partition("?>")[2]


def listed(kind, *items):
    return f"<listOf{kind}>{''.join(items)}</listOf{kind}>"


def parameters(constant="false", **values):
    each = (f'<parameter id="{k}" value="{x}" constant="{constant}"/>' for k, x in values.items())
    return listed("Parameters", *each)


def rule(kind, name, formula):
    return f'<{kind}Rule variable="{name}">{math(formula)}</{kind}Rule>'


def event(trigger, extra="", early="true", persistent="true", **changes):
    each = (
        f'<eventAssignment variable="{k}">{math(x)}</eventAssignment>' for k, x in changes.items()
    )
    return (
        f'<event useValuesFromTriggerTime="{early}"><trigger initialValue="false" '
        f'persistent="{persistent}">{math(trigger)}</trigger>{extra}'
        f"{listed('EventAssignments', *each)}</event>"
    )


def decay(law="k * A * cell", more="", **values):
    """A -> 2 B in a cell of size 2, where [A] starts at 3."""
    flags = 'hasOnlySubstanceUnits="false" boundaryCondition="false" constant="false"'
    return (
        listed("Compartments", '<compartment id="cell" size="2" constant="true"/>')
        + listed(
            "Species",
            f'<species id="A" compartment="cell" initialConcentration="3" {flags}/>',
            f'<species id="B" compartment="cell" initialAmount="0" {flags}/>',
        )
        + parameters(k=0.5, **values)
        + listed(
            "Reactions",
            '<reaction id="r" reversible="false">',
            listed(
                "Reactants", '<speciesReference species="A" stoichiometry="1" constant="true"/>'
            ),
            listed("Products", '<speciesReference species="B" stoichiometry="2" constant="true"/>'),
            f"<kineticLaw>{math(law)}</kineticLaw></reaction>",
        )
        + more
    )


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(body, head=HEAD, after="", **options):
        path = tmp_path_factory.mktemp("sbml") / "model.xml"
        text = f'<?xml version="1.0" encoding="UTF-8"?>\n{head}><model id="m">\n{body}</model>'
        path.write_text(f"{text}{after}</sbml>")
        return lw.formats.read_sbml(path, **options)

    return read


@pytest.fixture(scope="module")
def system(read):
    return read(decay())


def test_amounts_concentrations_and_fluxes_follow_the_closed_form(system):
    solved, amount = system.solve(TIMES), 6 * np.exp(-0.5 * TIMES)
    assert system.parameters == {"cell": 2, "[A]": 3, "B": 0, "k": 0.5}
    expected = {"A": amount, "[A]": amount / 2, "B": 2 * (6 - amount), "r": amount / 2, "k": 0.5}
    for name, values in expected.items():
        assert_allclose(solved[name], values + 0 * TIMES, rtol=1e-5)
    assert_allclose(system.solve(TIMES, **system.parameters)["B"], solved["B"], rtol=1e-6)
    assert_allclose(pickle.loads(pickle.dumps(system)).solve(TIMES)["B"], solved["B"])


def test_values_broadcast_and_get_gradients(system):
    k, start = torch.rand(2, 3).requires_grad_(), torch.rand(3).requires_grad_()
    times = torch.rand(3, 4).sort().values
    found = system.solve(times, k=k, A=start)["[A]"]
    expected = start[:, None] / 2 * torch.exp(-k[..., None] * times)
    torch.testing.assert_close(found, expected)
    ours, exact = (torch.autograd.grad(x.sum(), (k, start)) for x in (found, expected))
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-5)


def test_an_initial_value_of_zero_gets_a_gradient(system):
    start = torch.tensor([0.0, 1.0], requires_grad=True)
    system.solve([2.0], A=start)["B"].sum().backward()
    assert_allclose(start.grad, -2 * np.expm1(-1), rtol=1e-5)


def test_level_2_has_stoichiometry_math_and_local_parameters(read):
    body = (
        listed("Compartments", '<compartment id="c" size="1"/>')
        + listed("Species", '<species id="X" compartment="c" initialAmount="0"/>')
        + parameters("true", k=100)
        + '<listOfReactions><reaction id="r"><listOfProducts><speciesReference species="X">'
        + f"<stoichiometryMath>{math('1 + time')}</stoichiometryMath></speciesReference>"
        + f"</listOfProducts><kineticLaw>{math('k')}{parameters('true', k=2)}</kineticLaw>"
        + "</reaction></listOfReactions>"
    )
    system = read(
        body, '<sbml xmlns="http://www.sbml.org/sbml/level2/version4" level="2" version="4"'
    )
    assert system.parameters["r.k"] == 2
    assert_allclose(system.solve(TIMES, **{"r.k": 3.0})["X"], 3 * (TIMES + TIMES**2 / 2), 1e-6)


def test_a_value_moves_the_initial_assignments_that_read_it_or_replaces_its_own(read):
    start = f'<initialAssignment symbol="A">{math("4 * k")}</initialAssignment>'
    system = read(decay(more=listed("InitialAssignments", start)))
    assert "[A]" not in system.parameters
    assert system.solve([0.0], k=2.0)["A"].item() == 16
    assert system.solve([0.0], k=2.0, **{"[A]": 1.0})["A"].item() == 2


@given(st.floats(0.1, 3.9), st.floats(0.1, 3.9))
def test_each_subject_meets_its_events_in_its_own_order(events, one, other):
    adds, halves = torch.tensor([[one, other], [other, one + 0.05]], dtype=torch.float64).T
    found = events.solve(TIMES, adds=adds, halves=halves)["A"]
    torch.testing.assert_close(found, _with_events(adds, halves), rtol=1e-5, atol=0)


def _with_events(adds, halves):
    times, adds, halves = torch.tensor(TIMES), adds[:, None], halves[:, None]
    halved = torch.where(times > halves, 0.5, 1)
    added = (
        2 * (times >= adds) * torch.exp((adds - times) / 2) * torch.where(adds <= halves, halved, 1)
    )
    return 6 * torch.exp(-times / 2) * halved + added


@pytest.fixture(scope="module")
def events(read):
    both = event("time > halves", A="A / 2"), event("time >= adds", A="A + 1")
    return read(decay(more=listed("Events", *both), adds=1, halves=2))


def test_the_time_of_an_event_gets_a_gradient(events):
    adds, halves = torch.tensor([[0.7, 2.2], [1.3, 1.1]], dtype=torch.float64).requires_grad_()
    found = events.solve(TIMES, adds=adds, halves=halves)["A"]
    ours, exact = (torch.autograd.grad(x.sum(), adds) for x in (found, _with_events(adds, halves)))
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (lambda: [event("time >= 1", y="5")], [0, 5, 5, 5]),
        (lambda: [event("time > 1", y="5")], [0, 0, 5, 5]),
        (lambda: [event("time < 1 || time >= 2", y="y + 1")], [1, 1, 2, 2]),
        (lambda: [event("time >= 1 && 2 * time >= 2", y="y + 1")], [0, 1, 1, 1]),
        (lambda: [event("time == 2", y="y + 1")], [0, 0, 1, 1]),
        (lambda: [event("time >= 1", f"<delay>{math('1.5')}</delay>", y="x")], [0, 0, 0, 1]),
        (
            lambda: [event("time >= 1", f"<delay>{math('1.5')}</delay>", "false", y="x")],
            [0, 0, 0, 2.5],
        ),
        (lambda: [event("time >= 1", y="x", x="y"), event("time >= 3", y="x")], [0, 1, 1, 2]),
        (
            lambda: [
                event("time >= 1", f"<priority>{math(rank)}</priority>", "false", y=formula)
                for rank, formula in (("1", "2 * y"), ("2", "y + 3"))
            ],
            [0, 6, 6, 6],
        ),
    ],
)
def test_when_an_event_fires_and_what_it_reads(read, events, expected):
    body = parameters(x=0, y=0) + listed("Rules", rule("rate", "x", "1"))
    assert_allclose(read(body + listed("Events", *events())).solve(range(4))["y"], expected, 1e-9)


def _events(*args, **changes):
    return listed("Events", event(*args, **changes))


def _agree(found, expected, inputs):
    torch.testing.assert_close(found, expected, rtol=3e-5, atol=1e-7)
    ours, exact = (torch.autograd.grad(x.sum(), inputs) for x in (found, expected))
    torch.testing.assert_close(ours, exact, rtol=3e-4, atol=1e-6)


def test_a_trigger_on_a_state_has_a_gradient_through_its_time_and_its_delay(read):
    inputs = torch.tensor([[0.9, 2.0], [1.0, 0.7], [0.2, 0.05]]).double().requires_grad_()
    refill = _events("A < low", f"<delay>{math('wait')}</delay>", A="3")
    system = read(decay(more=refill, low=1, wait=0))
    found = system.solve(TIMES, **dict(zip(["k", "low", "wait"], inputs, strict=True)))["[A]"]
    k, low, wait = inputs[..., None]
    _agree(found, 3 * torch.exp(-k * (torch.tensor(TIMES) % ((3 / low).log() / k + wait))), inputs)


@pytest.mark.parametrize(
    ("trigger", "options", "expected"),
    [
        ("sin(20 * time) > 0.99", {}, [0, 3, 7, 10]),
        ("sin(10 * time) < 0", {}, [0, 2, 3, 5]),
        ("time - floor(time / 0.4) * 0.4 == 0", {}, [1, 3, 6, 8]),
        ("x > 1.2 && x < 1.201", {}, [0, 0, 1, 1]),
        ("x > 1 && x < 1.4", {"extra": f"<delay>{math('0.5')}</delay>"}, [0, 0, 1, 1]),
        ("x > 1 && x < 1.4", {"extra": f"<delay>{math('0.5')}</delay>", "persistent": "false"}, 0),
        ("delay(x, 1.5) > 1", {}, [0, 0, 0, 1]),
    ],
)
def test_no_turn_of_a_trigger_is_missed(read, trigger, options, expected):
    body = parameters(x=0, y=0) + listed("Rules", rule("rate", "x", "1"))
    assert_allclose(
        read(body + _events(trigger, **options, y="y + 1")).solve(range(4))["y"], expected
    )


def test_delayed_feedback_follows_the_method_of_steps(read):
    inputs = torch.tensor([[1.0, 0.4], [0.9, 1.3]]).double().requires_grad_()
    rules = rule("rate", "x", "-k * delay(x, lag)"), rule("assignment", "y", "delay(x, time / 2)")
    system = read(parameters(x=1, y=0, k=1, lag=1) + listed("Rules", *rules))
    solved, (k, lag) = system.solve(TIMES, k=inputs[0], lag=inputs[1]), inputs[..., None]

    def exact(t):
        terms = [(-k * (t - (n - 1) * lag).relu()) ** n / factorial(n) for n in range(7)]
        return sum(terms)

    times = torch.tensor(TIMES)
    _agree(
        torch.stack([solved["x"], solved["y"]]),
        torch.stack([exact(times), exact(times / 2)]),
        inputs,
    )


def _algebra(*formulas, more=""):
    return listed("Rules", *(f"<algebraicRule>{math(x)}</algebraicRule>" for x in formulas), more)


def test_algebraic_rules_are_solved_together(read):
    rules = _algebra("a + b - x", "a - b - 1", "c^2 + c - x", more=rule("rate", "x", "c"))
    start = torch.tensor([2.0, 30.0]).double().requires_grad_()
    solved = read(parameters(a=0, b=0, c=1, x=2) + rules).solve(TIMES, x=start)
    root, first = solved["c"], solved["c"][:, :1]
    assert_allclose(solved["a"].detach(), (solved["x"].detach() + 1) / 2)
    assert first.flatten().tolist() == pytest.approx([1, 5])
    _agree(
        2 * (root - first) + (root / first).log(), torch.tensor(TIMES) + 0 * start[:, None], start
    )


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ({"x": "-10000*x/(0.001+x)", "y": "x^2.5"}, (0.001 / 2.5 + 1 / 3.5) / 10000),
        (
            {"a": "1-a", "s": "100*(a-s)", "c": "s^2-c", "y": "b-y"}
            | {"b": "100*((1.3+c-sqrt((1.3+c)^2-4*c))/2-b)"},
            (2.3 - 1.29**0.5) / 2,
        ),
    ],
    ids=["a root of a species that runs out", "rounding noise from 0"],
)
@pytest.mark.filterwarnings("error")
def test_rounding_near_zero_does_not_stop_a_solve(read, rates, expected):
    rules = listed("Rules", *(rule("rate", *x) for x in rates.items()))
    system = read(parameters(**{name: int(name == "x") for name in rates}) + rules)
    assert system.solve([100.0])["y"].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("encoding", ["ISO-8859-1", "UTF-16"])
def test_a_level_2_file_in_another_encoding_with_a_level_3_layout(tmp_path, encoding):
    (tmp_path / "m.xml").write_text(
        f'<?xml version="1.0" encoding="{encoding}"?>\n'
        '<sbml xmlns="http://www.sbml.org/sbml/level2/version4" level="2" version="4" '
        'xmlns:layout="http://www.sbml.org/sbml/level3/version1/layout/version1" '
        'layout:required="false"><model name="µ"><listOfParameters><parameter id="k" value="3"/>'
        "</listOfParameters></model></sbml>",
        encoding,
    )
    assert lw.formats.read_sbml(tmp_path / "m.xml").parameters == {"k": 3.0}


def test_a_branch_that_is_not_taken_leaves_the_gradient_finite(read):
    body = parameters(x=1, y=0) + listed(
        "Rules", rule("assignment", "y", "piecewise(ln(x), x > 0, x)")
    )
    x = torch.tensor([0.0, 2.0], requires_grad=True)
    read(body).solve([0.0], x=x)["y"].sum().backward()
    assert x.grad.tolist() == [1, 0.5]


@pytest.mark.parametrize("leak", [1e-3, 1e-18])
def test_a_state_that_grows_from_next_to_nothing_keeps_its_accuracy(read, leak):
    growth = listed("Rules", rule("rate", "x", f"({leak} + 12 * x) * (1 - x)"))
    grown = np.expm1((12 + leak) * TIMES) * leak / (12 + leak)
    assert_allclose(read(parameters(x=0) + growth).solve(TIMES)["x"], grown / (1 + grown), 1e-3)


def test_values_far_below_those_of_the_file_keep_their_accuracy(system):
    found = system.solve(TIMES, A=1e-20)["B"]
    assert_allclose(found, 2e-20 * -np.expm1(-TIMES / 2), rtol=1e-5)


def test_a_stiff_hub_is_factorised_without_filling_in():
    def hub(t, y):  # eliminated first, the hub would join each of the others to all the rest
        flows = [1e4 / i * (y[0] - y[i]) for i in range(1, 60)]
        return [-sum(flows) - y[0], *flows]

    start, options = np.eye(60)[0], {"rtol": 1e-9, "atol": 1e-12, "t_eval": TIMES}
    exact = solve_ivp(hub, (0, 4), start, "LSODA", **options).y.T
    assert_allclose(lw.solve_ode(hub, start, TIMES, stiff=True, max_steps=3000), exact, 1e-5)


def test_a_stiff_system_too_dense_for_straight_code_has_its_solution_and_gradient():
    rng = np.random.default_rng(0)
    flows = 10 ** rng.uniform(-1, 4, (40, 40)) * (rng.random((40, 40)) < 0.3)
    matrix, start = torch.tensor(flows - np.diag(flows.sum(0) + 1)), torch.eye(40)[0].double()
    k, times = torch.logspace(-2, 0, 9).double().requires_grad_(), torch.tensor(TIMES)

    def solve(k):
        return lw.solve_ode(lambda t, y, k: k * (matrix @ y), start, times, args=(k,), stiff=True)

    def exact(k):
        return torch.matrix_exp(matrix * (k[:, None] * times)[..., None, None]) @ start

    # A subject who is alone has its rows packed: from the start, or once the others have ended.
    together, alone = solve(k), solve(k[8:])
    assert torch.equal(alone, together[8:])
    _agree(together, exact(k), k)
    _agree(alone, exact(k[8:]), k)


def _nested(depth, copies):
    def parts(inner):
        each = (f'<comp:submodel comp:id="s{i}" comp:modelRef="{inner}"/>' for i in range(copies))
        return f"<comp:listOfSubmodels>{''.join(each)}</comp:listOfSubmodels>"

    bodies = [decay(), *(parts(f"d{i}") for i in range(depth - 1))]
    each = (
        f'<comp:modelDefinition id="d{i}">{x}</comp:modelDefinition>' for i, x in enumerate(bodies)
    )
    after = f"<comp:listOfModelDefinitions>{''.join(each)}</comp:listOfModelDefinitions>"
    return parts(f"d{depth - 1}"), HEAD + COMP, after


def test_submodels_are_flattened(read):
    assert_allclose(read(*_nested(1, 2)).solve(TIMES)["s1__A"], 6 * np.exp(-TIMES / 2), 1e-5)
    with pytest.raises(ValueError, match="past the limit of 20,000 parts"):
        read(*_nested(25, 4))


def _functions(*bodies):
    each = (
        f'<functionDefinition id="f{i}">{math(f"lambda(x, {x})")}</functionDefinition>'
        for i, x in enumerate(bodies)
    )
    return listed("FunctionDefinitions", *each)


REFUSED = {
    "uses 'q', which the model does not define": lambda: decay("q * A"),
    r"algebraicRule on line .* \['a', 'k'\]": lambda: decay(more=_algebra("k - a"), a=1),
    r"\['a', 'b'\] depend on themselves": lambda: decay(
        more=listed("Rules", rule("assignment", "a", "b"), rule("assignment", "b", "a")), a=1, b=1
    ),
    "one calls itself": lambda: _functions("f0(x)") + decay("f0(A)"),
    "limit of 60,000 operations": lambda: (
        _functions("x * x", *(f"f{i}(f{i}(x))" for i in range(40))) + decay("f40(A)")
    ),
    "nested deeper": lambda: "<annotation>" + "<a>" * 100_000,
    "more operands": lambda: decay("k").replace(
        "<ci> k </ci>", f"<apply><plus/>{'<ci>k</ci>' * 9000}</apply>"
    ),
    "not valid SBML": lambda: decay().replace('id="k"', 'id="k; import os"'),
    "is not XML": lambda: "<listOfSpecies>",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_supported_is_refused_by_name(read, message):
    with pytest.raises(ValueError, match=message):
        read(REFUSED[message]())


def test_entities_are_refused(read):
    with pytest.raises(ValueError, match="entity 'a'"):
        read(decay(), '<!DOCTYPE sbml [<!ENTITY a "aaaa">]>' + HEAD)


def test_mistakes_in_a_call_are_named(read, system):
    for message, values in {
        r"closest are \['cell'": {"cel": 1.0},
        "both an amount and a concentration": {"A": 1.0, "[A]": 1.0},
        "do not broadcast": {"k": torch.ones(2), "A": torch.ones(3)},
    }.items():
        with pytest.raises(ValueError, match=message):
            system.solve(TIMES, **values)
    with pytest.raises(ValueError, match=r"no value for \['k'\]"):
        read(decay().replace(' value="0.5"', "")).solve(TIMES)
    with pytest.raises(ValueError, match=r"It states '\[A\]'"):
        system.population(["A"], ["B"])
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match="cannot be solved"):
        system.solve(TIMES, k=float("nan"))
    with pytest.warns(UserWarning, match="constraint 1"):
        read(decay(more=listed("Constraints", f"<constraint>{math('A > 2')}</constraint>"))).solve(
            TIMES
        )


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "libsbml", None)
    with pytest.raises(ImportError, match=r"pyro-localw2\[sbml\]"):
        lw.formats.read_sbml("model.xml")


def test_a_population_model_has_the_likelihood_of_the_closed_form(system):
    times, k, start = torch.tensor([1.0, 2.0]), torch.tensor([0.3, 0.9]), torch.tensor([4.0, 5.0])
    data = lw.Trajectories(
        times, torch.rand(2, 2, 2), channels=["B", "[A]"], covariates={"A": start}
    )
    model = system.population(["k"], ["[A]", "B"], covariates=["A"], noise="proportional")
    values = {"k": k, "[A]_proportional": torch.tensor(0.5), "B_proportional": torch.tensor(2.0)}
    trace = pyro.poutine.trace(pyro.condition(model, values)).get_trace(data)
    left = start[:, None] * torch.exp(-k[:, None] * times)
    levels = torch.stack([2 * (start[:, None] - left), left / 2], -1)
    noise = torch.distributions.Normal(levels, levels * torch.tensor([2.0, 0.5]))
    found = trace.log_prob_sum(lambda name, site: name.endswith("measured"))
    assert found.item() == pytest.approx(noise.log_prob(data.values).sum().item(), rel=1e-4)


def test_some_cases_of_the_suite(shared_data, tmp_path):
    with zipfile.ZipFile(shared_data / "sbml_cases.zip") as archive:
        archive.extractall(tmp_path)
    cases = sorted(tmp_path.glob("core/*.xml"))[-140::14]
    assert [outcome(path) for path in cases] == [("right", "")] * 10
