"""A right-hand side that writes in place means, once traced, what it means in Python."""

import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_localw2.compiler import layout
from pyro_localw2.compiler.operations import Untraceable
from pyro_localw2.compiler.tracing import Tracer
from pyro_localw2.dynamics import solve_ode
from pyro_localw2.dynamics.verify import _interpret

# Each of a, b and c holds 4 values, and each of p and q holds 2.
VIEWS = ["{x}[:2]", "{x}[::2]", "{x}[1:3]", "{x}.chunk(2)[1]", "{x}.unflatten(0, (2, 2)).T[0]"]
VIEWS += ["{x}[[0, 3]]", "{x}.flip(0)[:2]", "{x}.unflatten(0, (2, 2)).diagonal()"]
STATEMENTS = [
    "{x} = {y}",
    "{x} = {y} * k",
    "{x} = {y}.clone()",
    "{x} = {y}[None].squeeze(0)",
    "{x} = torch.ones(4, dtype=torch.float64)",
    "{x} = torch.zeros_like({y})",
    "{x} = torch.cat([{u}, {v}])",
    "{x} = (({y} > 0.5) + ({x} > 0.2)) * k",
    "{x} += t",
    "{x} -= {y} * 0.5",
    "{x}.mul_(k)",
    "{x}[{i}] += {y}[{j}] * 2",
    "{x}[{i}] = k * t",
    "{x}[2:] = {u} + 1",
    "add({x}, {y}.sin())",
    "add({x}[{i}], k)",
    "add_first({u}, {y}[{j}] * t)",
    "{u} *= 1 + k",
    "{u}.copy_({v} * k)",
    "{u}.zero_()",
    "first, second = {u}; first += second * k",
    "k *= 1.5",
    "F.relu({x}, inplace=True)",
    *(f"{{u}} = {view}" for view in VIEWS),
]
DOUBTFUL = ["{x} = {y}.double()", "{x} = {y}.detach()", "{u} = {x}.reshape(2, 2)[1]"]
HEAD = """
def add(rates, more):
    rates += more

def add_first(rates, more):
    rates[0] += more

def rhs(t, a, k):
    b, c = a - 0.6, torch.zeros(4, dtype=torch.float64)
    p, q = b[:2], c[1:3]
"""


def program(seed, statements):
    pick, lines = random.Random(seed), []
    for statement in pick.choices(statements, k=10):
        names = dict(zip("xyuvij", map(pick.choice, ["abc"] * 2 + ["pq"] * 2 + ["0123"] * 2)))  # noqa: B905
        lines.append(statement.format(**names))
    text = HEAD + "".join(f"    {x}\n" for x in [*lines, "return torch.cat([a, b, c, p, q]) * k"])
    exec(text, names := {"torch": torch, "F": torch.nn.functional})
    return names["rhs"], text


def traced_and_plain(rhs):
    time, state, k = 0.7, [0.9, 0.1, 0.55, 0.3], 0.8
    plain = rhs(*(torch.tensor(x, dtype=torch.float64) for x in (time, state, k)))
    tracer = Tracer(torch.float64, plain.device)
    node = tracer.trace(rhs, 4, [torch.tensor(k)])
    memory = {"work": {layout.CLOCK: time, layout.INPUTS: k}, "a": state, "shared": tracer.shared}
    return _interpret(node.elements, memory).tolist(), plain.tolist()


@settings(max_examples=300)
@given(st.integers(0, 10**9))
def test_random_programs_with_helpers_views_and_writes(seed):
    rhs, text = program(seed, STATEMENTS)
    traced, plain = traced_and_plain(rhs)
    assert traced == pytest.approx(plain), text


@settings(max_examples=150)
@given(st.integers(0, 10**9))
def test_a_tensor_that_may_be_a_view_is_traced_rightly_or_not_at_all(seed):
    rhs, text = program(seed, STATEMENTS + 3 * DOUBTFUL)
    try:
        traced, plain = traced_and_plain(rhs)
    except Untraceable as reason:
        assert "share" in str(reason)
    else:
        assert traced == pytest.approx(plain), text


def test_a_helper_that_adds_to_the_rates_in_place_is_compiled():
    def infuse(rates, t):
        rates += 0.2 * (t > 3)

    def rhs(t, x, k):
        k *= 2
        rates = -k * x
        infuse(rates, t)
        return rates

    k = torch.tensor([0.15], dtype=torch.float64)
    x = solve_ode(rhs, [1.0], [1.0, 4.0], args=(k,), t0=0.0, compiled=True)
    assert x[0, 1, 0] == pytest.approx(math.exp(-1.2) - 0.2 / 0.3 * math.expm1(-0.3), rel=1e-4)
    assert k == 0.15


def test_a_function_is_checked_though_another_had_the_same_trace():
    def disguised(t, x):
        return -x * (1 + (t > 0.9)) if torch.is_tensor(x) else -x

    solve_ode(lambda t, x: -x, [1.0], [0.0, 1.0])
    with pytest.raises(ValueError, match="other values"):
        solve_ode(disguised, [1.0], [0.0, 1.0], compiled=True)
