"""Right-hand sides that jump or are singular, against closed forms and finite differences."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pyro_localw2.data import Doses
from pyro_localw2.dynamics import solve_ode


def double(x, grad=False):
    return torch.tensor(x, dtype=torch.float64, requires_grad=grad)


def final(rhs, start, end, *args, **options):
    return solve_ode(rhs, double([start]), [0.0, end], args=args, **options)[..., -1, 0]


def assert_same(found, truth, *inputs, rtol=1e-4):
    gradients = [torch.autograd.grad(y.sum(), inputs) for y in (found, truth)]
    assert_close((found, gradients[0]), (truth, gradients[1]), rtol=rtol, atol=1e-8)


@pytest.mark.parametrize("how", [{}, {"stiff": True}, {"adjoint": True}])
def test_the_duration_of_a_zero_order_input(how):
    end = double(2.0, True)
    found = final(lambda t, y, d: torch.where(t < d, 20 / d, 0.0) - 0.1 * y, 0, 5, end, **how)
    assert_same(found, 200 / end * (0.1 * end).expm1() * math.exp(-0.5), end)


def test_switches_that_coincide_with_each_other_and_a_dose_keep_their_own_gradients():
    a, b, lag = (double(2.0, True) for _ in range(3))
    options = {"doses": Doses(0.0, 1.0), "lag": lag}
    found = final(lambda t, y, a, b: 3.0 * (t < a) + 5.0 * (t >= b), 0, 7, a, b, **options)
    assert_same(found, 3 * a + 5 * (7 - b) + 1 + 0 * lag, a, b, lag)


@pytest.mark.parametrize(
    ("is_on", "hours"),
    [
        (lambda t: t % 24 < 0.5, 5.0),
        (lambda t: (t - 100.25).abs() < 0.25, 0.5),
        (lambda t: torch.floor(t) == 100, 1.0),
        (lambda t: (t - 100) ** 2 < 0.01, 0.2),
        (lambda t: torch.sin(math.pi * t / 12) > 0.999, 240 * math.acos(0.999) / math.pi),
    ],
)
def test_short_pulses_are_not_stepped_over(is_on, hours):
    total = final(lambda t, y: torch.where(is_on(t), 100.0, 0.0), 0, 240)
    assert total.item() == pytest.approx(100 * hours, rel=1e-6)


@pytest.mark.parametrize("stiff", [False, True])
def test_a_depot_that_empties_at_a_constant_rate(stiff):
    def rhs(t, y, rate):
        flow = torch.where(y[0] > 0, rate, 0.0)
        return [-flow, flow - 0.1 * y[1]]

    rate, dose = double(8.0, True), double(20.0, True)
    found = solve_ode(rhs, [dose, 0.0], [0.0, 5.0], args=(rate,), stiff=stiff)[-1, 1]
    assert_same(
        found, 10 * rate * (0.1 * dose / rate).expm1() * math.exp(-0.5), rate, dose, rtol=1e-3
    )


def test_switches_that_are_not_compiled_are_named():
    with pytest.warns(UserWarning, match="max_step"):
        final(lambda t, y: 1.0 * (t % 24 < 0.5), 0, 1, compiled=False)
    with pytest.warns(UserWarning, match="follows that switch"):
        options = {"compiled": False, "max_step": 0.5}
        final(lambda t, y, end: end * (t < end), 0, 1, double(2.0, True), **options)


def weibull(t, y, shape, lag):
    flow = torch.where(t > lag, shape / 2 * ((t - lag) / 2) ** (shape - 1), 0.0) * y[0]
    return [-flow, flow]


@pytest.mark.parametrize("how", [{}, {"adjoint": True}])
@pytest.mark.parametrize("lag", [0.0, 0.7])
def test_weibull_absorption_of_any_shape(lag, how):
    shape = double([0.3, 0.7, 1.0, 1.2, 2.5], True)
    found = solve_ode(weibull, double([100.0, 0]), [0.0, 4.0], args=(shape, lag), **how)
    assert_same(found[:, -1, 1], -100 * (-(((4 - lag) / 2) ** shape)).expm1(), shape, rtol=1e-3)


def test_the_gradient_of_a_singular_lag_is_right_or_refused():
    shape, lag = double([1.0, 1.2, 2.5, 0.7]), double([0.7] * 4, True)
    with pytest.warns(RuntimeWarning, match=r"index \[3\].*singular"):
        found = solve_ode(weibull, double([100.0, 0]), [0.0, 4.0], args=(shape, lag))
    truth = 100 * (-(((4 - lag) / 2) ** shape)).exp()
    assert_same(found[:3, -1, 0], truth[:3], lag, rtol=1e-3)


def test_a_slope_that_cannot_be_integrated_fails():
    with pytest.warns(RuntimeWarning, match="blew up"):
        final(lambda t, y: 1 / t, 0, 1)


def test_transit_absorption_written_with_a_logarithm():
    n = double([0.5, 3.5], True)
    found = final(lambda t, y, n: torch.exp(n * torch.log(2 * t)), 0, 2, n)
    assert_same(found, 4 ** (n + 1) / (2 * (n + 1)), n)


FORMS = [
    lambda t, y, a, b: torch.where((t > a) & (t < a + b), 3 / b, 0.0),
    lambda t, y, a, b: 2.0 * ((t - b) % (1 + a) < 0.3 * b),
    lambda t, y, a, b: torch.floor(t / (1 + a)) * b - y * ((t - 2 * a).abs() < b),
    lambda t, y, a, b: torch.sign(torch.sin(a * t) - 0.4 * b) + 1,
    lambda t, y, a, b: torch.where(y > 2 * a, b, 2 * b) + (t - a).clamp(min=0),
]
sizes = st.integers(0, 10**6).map(lambda n: 0.5 + 1.5 * (n * math.pi + math.e) % 1.5)


@settings(max_examples=12)
@given(st.integers(0, len(FORMS) - 1), st.lists(sizes, min_size=5, max_size=5, unique=True))
def test_random_switches_against_finite_differences(form, values):
    def rhs(t, y, a, b, c, d, k):
        return FORMS[form](t, y[0], a, b) + FORMS[form - 1](t, y[0], c, d) - 0.1 * k * y[0]

    def solve(x):
        return solve_ode(rhs, double([0.1]), [0, 1.37, 4.11, 8.93], args=x.unbind(-1), rtol=1e-10)

    x, shifts = double(values, True), 1e-5 * torch.eye(5).double()
    differences = (solve(x.detach() + shifts) - solve(x.detach() - shifts)).sum((1, 2)) / 2e-5
    assert_close(torch.autograd.grad(solve(x).sum(), x)[0], differences, rtol=2e-3, atol=2e-3)
