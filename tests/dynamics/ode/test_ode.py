"""solve_ode against closed forms, SciPy and finite differences."""

import math
import threading

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from torch.testing import assert_close

from pyro_localw2.data import Doses
from pyro_localw2.dynamics import solve_ode
from pyro_localw2.dynamics.ode import compiled
from pyro_localw2.dynamics.solution import collecting

LOOSE = {"rtol": 1e-4, "atol": 0}


def double(x, grad=False):
    return torch.tensor(x, dtype=torch.float64, requires_grad=grad)


def decay(t, y, k):
    return -k * y


def riccati(t, y, k):
    return k * y * y


def lotka_volterra(t, state, c):
    x, y = state
    return [2 * x - c * x * y, c * x * y / 4 - 2 * y]


def robertson(t, y, a):
    return [
        -a * y[0] + 1e4 * y[1] * y[2],
        a * y[0] - 1e4 * y[1] * y[2] - 3e7 * y[1] ** 2,
        3e7 * y[1] ** 2,
    ]


def van_der_pol(t, y, mu):
    return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]


def by_scipy(rhs, initial, times, *args, method="DOP853", rtol=1e-11, atol=1e-13):
    times = np.asarray(times)
    found = solve_ivp(rhs, (0, times[-1]), initial, method, times, args=args, rtol=rtol, atol=atol)
    return torch.tensor(found.y.T)


def traced(work):
    with collecting() as solutions:
        return work(), *solutions


def test_default_tolerance_meets_1e_4_on_lotka_volterra():
    c, initial, times = 2 + 2 * torch.rand(20), 1 + torch.rand(20, 2), torch.linspace(0, 8, 81)
    found = solve_ode(lotka_volterra, initial, times, args=(c,))
    truth = [by_scipy(lotka_volterra, initial[i].double(), times, c[i].item()) for i in range(20)]
    assert found.dtype == torch.float32
    assert (found - torch.stack(truth)).abs().max() < 1e-4


@pytest.mark.parametrize(("stiff", "order", "step"), [(False, 5, 1 / 16), (True, 4, 1 / 64)])
def test_convergence_order(stiff, order, step):
    def rhs(t, y):
        return y * torch.cos(t) - y * y

    truth = by_scipy(lambda t, y: y * np.cos(t) - y * y, [1.0], [8.0], rtol=1e-13, atol=1e-15)
    options = {"t0": 0.0, "rtol": 1e3, "stiff": stiff}
    errors = [
        (solve_ode(rhs, double([1.0]), [8.0], max_step=h, **options) - truth).abs().item()
        for h in (step, step / 2)
    ]
    assert order - 0.3 < math.log2(errors[0] / errors[1]) < order + 1.3


@pytest.mark.parametrize("how", [{}, {"adjoint": True}, {"stiff": True}])
def test_gradients_match_finite_differences(how):
    def solve(initial, c, growth):
        def rhs(t, s, c):
            return lotka_volterra(t, s, c)[0] + growth[0] * t, growth[1] * s[0] * s[1] - 2 * s[1]

        return solve_ode(rhs, initial, [0.0, 0.4, 0.4, 1.5], args=(c,), rtol=1e-10, **how)

    inputs = double([1.2, 1.7], True), double([2.5, 3.5], True), double([0.3, 0.6], True)
    assert torch.autograd.gradcheck(solve, inputs, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("adjoint", [False, True])
def test_gradient_is_right_where_the_state_never_moves(adjoint):
    initial, times = double([0.0], True), double([0.0, 3.0, 40.0])
    found = solve_ode(decay, initial, times, args=(1.0,), adjoint=adjoint)
    assert_close(torch.autograd.grad(found.sum(), initial)[0][0], (-times).exp().sum(), **LOOSE)


def test_many_parameters_take_the_adjoint_and_agree_with_tangents(monkeypatch):
    matrix = (0.3 * torch.randn(4, 4, dtype=torch.float64)).requires_grad_()
    initial, k = torch.randn(11, 4, dtype=torch.float64), torch.rand(11).requires_grad_()
    times, doses = torch.rand(11, 5).sort().values * 3, Doses([0.0, 1.0], 1.0, rate=[0, 2])
    calls, original = [], compiled._pull_back
    monkeypatch.setattr(compiled, "_pull_back", lambda *a: calls.append(1) or original(*a))

    def gradients(**how):
        def rhs(t, y, k):
            return matrix @ y.tanh() - k * y

        found = solve_ode(rhs, initial, times, args=(k,), doses=doses, **how)
        return torch.autograd.grad(found.square().sum(), (matrix, k))

    assert_close(gradients(), gradients(adjoint=False), rtol=1e-4, atol=1e-4)
    assert calls == [1]


@given(st.integers(-12, 12), st.integers(-9, 9), st.floats(0.1, 10))
def test_any_scale_of_state_and_time_works_untuned(size, duration, folds):
    k, times = double(folds / 10.0**duration, True), double([0, 0.3, 1]) * 10.0**duration
    found = solve_ode(decay, double([10.0**size]), times, args=(k,))[:, 0]
    truth = 10.0**size * (-k * times).exp()
    assert_close(found, truth, **LOOSE)
    assert_close(*(torch.autograd.grad(y[-1], k) for y in (found, truth)), **LOOSE)


@pytest.mark.parametrize("how", [{}, {"stiff": True}, {"adjoint": True}])
def test_a_deep_decline_has_a_logarithm(how):
    def rhs(t, y, k):
        return [-3 * y[0], 3 * y[0] - k * y[1], k * y[1]]

    k, times = double(1.0, True), double([0.0, 4, 12, 24, 36, 48, 72])
    found = solve_ode(rhs, double([100.0, 0, 0]), times, args=(k,), **how)[1:, 1].log()
    truth = (300 / (3 - k) * ((-k * times).exp() - (-3 * times).exp()))[1:].log()
    assert_close(found, truth, rtol=0, atol=0.03)
    assert_close(*(torch.autograd.grad(y[-1], k) for y in (found, truth)), rtol=0.01, atol=0)


@pytest.mark.parametrize("adjoint", [False, True])
def test_a_nan_gradient_is_passed_on(adjoint):
    k = double([1.0, 2.0], True)
    found = solve_ode(decay, double([1.0]), [0.0, 1.0], args=(k,), adjoint=adjoint)
    (found[:, 1, 0] * double([math.nan, 1])).sum().backward()
    assert k.grad.isnan().tolist() == [True, False]


def test_an_interrupt_ends_every_thread_of_a_solve(monkeypatch):
    calls, original = [], compiled.lanes.integrate

    def integrate(*args):
        calls.append(threading.current_thread() is threading.main_thread())
        if sum(calls) == 2 and calls[-1]:
            raise KeyboardInterrupt
        return original(*args)

    monkeypatch.setattr(compiled.lanes, "integrate", integrate)
    torch.set_num_threads(2)
    try:
        with pytest.raises(KeyboardInterrupt):  # the whole would take thousands of calls
            solve_ode(lotka_volterra, torch.ones(20_000, 2), [0.0, 2e3], args=(3.0,))
    finally:
        torch.set_num_threads(1)
    assert len(calls) < 500


def test_a_tiny_fast_state_beside_a_huge_slow_one():
    def rhs(t, y):
        return [-0.01 * y[0], 1e-8 * torch.cos(9 * t)]

    times = double([0.0, 1.0, 7.0])
    found = solve_ode(rhs, double([1e8, 0.0]), times)
    assert_close(found[:, 1], 1e-8 * (9 * times).sin() / 9, rtol=0, atol=1e-13)


def test_a_long_chain_that_starts_at_zero_feeds_a_hill_function():
    def rhs(t, y, n):
        return [-y[0], *(y[:7] - y[1:8]), y[7] ** n / (0.1**n + y[7] ** n)]

    def truth(n):
        return by_scipy(lambda t, y: rhs(t, abs(y), n), np.eye(9)[0], [9.0])[0, -1].item()

    n = double(2.3, True)
    found = solve_ode(rhs, double(np.eye(9)[0]), [0.0, 9.0], args=(n,))[-1, -1]
    found.backward()
    assert found.item() == pytest.approx(truth(2.3), rel=1e-4)
    assert n.grad.item() == pytest.approx((truth(2.301) - truth(2.299)) / 0.002, rel=1e-3)


def test_a_state_that_is_only_rounding_noise_does_not_stall():
    def rhs(t, y):
        return [-y[0], 0.1 * y[0] + 0.2 * y[0] - 0.3 * y[0] + (y[0] / 3 * 3 - y[0])]

    _, report = traced(lambda: solve_ode(rhs, double([1.0, 0]), [0.0, 5.0], max_steps=200))
    assert not report.failed


def test_a_brief_pulse_written_as_a_comparison_is_not_stepped_over():
    def rhs(t, y, begin):
        return torch.where((t > begin) & (t < begin + 0.01), 100.0, 0.0)

    found = solve_ode(rhs, double([0.0]), [0.0, 100.0], args=(10 + 80 * torch.rand(20),))
    assert_close(found[:, 1, 0], torch.ones(20).double(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("compiled", [True, False])
def test_batch_dimensions_and_each_subjects_own_times(compiled):
    k, initial = torch.rand(2, 1, 3).double(), torch.rand(4, 1, 1).double()
    times = double([[0.0, 1, 2], [0.5, 0.5, 3], [1, 1, 1]])
    found = solve_ode(decay, initial, times, args=(k,), compiled=compiled)
    truth = initial * (-k[..., None] * (times - times[:, :1])).exp()
    assert_close(found, truth[..., None], **LOOSE)


@pytest.mark.parametrize("compiled", [True, False])
def test_epoch_seconds_survive_float32_states(compiled):
    times = 1.7e9 + double([0.0, 1.0, 2.0])
    found = solve_ode(decay, torch.ones(1), times, args=(0.5,), compiled=compiled)
    assert_close(found[:, 0], torch.tensor([0, -0.5, -1]).exp(), **LOOSE)


@pytest.mark.parametrize("compiled", [True, False])
def test_a_hard_subject_is_as_accurate_in_a_crowd(compiled):
    k = double([0.0] * 500 + [5.0])
    found = solve_ode(decay, double([1.0]), [0.0, 1.0], args=(k,), compiled=compiled)
    assert found[-1, 1, 0].item() == pytest.approx(math.exp(-5), rel=2e-5)


@pytest.mark.parametrize("how", [{}, {"adjoint": True}, {"compiled": False}])
def test_failed_subjects_are_reported_finite_and_without_gradient(how):
    k, scale = double([0.1, 5.0, math.nan, 0.2], True), double(1.0, True)
    found, report = traced(
        lambda: solve_ode(
            lambda t, y, k: scale * k * y * y, double([1.0]), [0.0, 0.1, 1.0], args=(k,), **how
        )
    )
    found[:, -1].sum().backward()
    assert report.failed.tolist() == [False, True, True, False]
    assert "blew up" in report.reason
    assert not report.stochastic
    assert found.isfinite().all()
    assert_close(k.grad, double([1 / 0.81, 0, 0, 1 / 0.64]), **LOOSE)
    assert scale.grad.item() == pytest.approx(0.1 / 0.81 + 0.2 / 0.64, rel=1e-4)


def test_outside_a_model_a_failure_warns_and_float32_overflow_is_one():
    with pytest.warns(RuntimeWarning, match=r"index \[1\]"):
        found = solve_ode(decay, torch.ones(1), [0.0, 1.0], args=(torch.tensor([1.0, -200.0]),))
    assert found[1].tolist() == [[1.0], [1.0]]


def test_a_step_limit_ends_the_solve():
    with pytest.warns(RuntimeWarning, match="max_steps"):
        solve_ode(lotka_volterra, torch.ones(2), [0.0, 1e4], args=(3.0,), max_steps=100)


@given(st.lists(st.floats(width=32), min_size=3, max_size=3))
def test_any_input_gives_finite_values_and_gradients(numbers):
    x = torch.tensor(numbers, requires_grad=True)
    options = {"args": (x[2],), "max_steps": 2000}
    found, _ = traced(lambda: solve_ode(lotka_volterra, x[:2], [0.0, 1.0, 2.0], **options))
    found.sum().backward()
    assert found.isfinite().all()
    assert x.grad.isfinite().all()


def test_robertson_switches_by_itself_and_matches_radau():
    def truth(a):
        return by_scipy(robertson, [1, 0, 0], times, a, method="Radau", rtol=1e-8, atol=1e-16)

    times, a = torch.logspace(-2, 7, 10, dtype=torch.float64), double(0.04, True)
    found = solve_ode(robertson, double([1.0, 0, 0]), times, args=(a,), t0=0.0, max_steps=3000)
    assert_close(found, truth(0.04), **LOOSE)
    slope = (truth(0.04004).log() - truth(0.03996).log()).sum() / 8e-5
    assert_close(torch.autograd.grad(found.log().sum(), a)[0], slope, rtol=1e-3, atol=0)


def test_van_der_pol_switches_for_the_stiff_subject_alone():
    times, mu, initial = double([0.0, 500, 1000, 1700]), double([1000.0, 0.01]), double([2.0, 0])
    found = solve_ode(van_der_pol, initial, times, args=(mu,))
    truth = by_scipy(van_der_pol, initial, times, 1000.0, method="Radau", rtol=1e-7, atol=1e-10)
    assert_close(found[0], truth, rtol=1e-3, atol=0)
    assert torch.equal(found[1], solve_ode(van_der_pol, initial, times, args=(mu[1],), stiff=False))
    with pytest.warns(RuntimeWarning, match="max_steps"):
        solve_ode(van_der_pol, initial, times, args=(mu[0],), stiff=False)


@pytest.mark.parametrize("adjoint", [False, True])
def test_same_bits_at_any_thread_count_and_in_any_order(adjoint):
    c, initial = (2 + 2 * torch.rand(1100).double()).requires_grad_(), 1 + torch.rand(1100, 2)

    def solve(order):
        options = {"args": (c[order],), "adjoint": adjoint, "doses": Doses(1.0, 0.5)}
        found = solve_ode(lotka_volterra, initial[order], [0.0, 1.5, 3.0], **options)
        return found[order.argsort()], torch.autograd.grad(found.sum(), c)[0]

    alone = solve(torch.arange(1100))
    torch.set_num_threads(3)
    try:
        assert_close(solve(torch.randperm(1100)), alone, rtol=0, atol=0)
    finally:
        torch.set_num_threads(1)


def test_no_tangents_are_carried_where_no_gradient_is_needed(monkeypatch):
    widths, original = [], compiled._run
    monkeypatch.setattr(
        compiled, "_run", lambda job, *a: widths.append(job.at.width) or original(job, *a)
    )
    k = double([1.0], True)
    solve_ode(decay, double([1.0]), [0.0, 1.0], args=(k,))
    with torch.no_grad():
        solve_ode(decay, double([1.0], True), [0.0, 1.0], args=(k,))
    assert widths == [2, 1]


def test_nuts_recovers_a_rate_although_some_draws_blow_up():
    times = torch.linspace(0, 1, 6)

    def model():
        k = pyro.sample("k", dist.Normal(0.0, 2.0))
        path = solve_ode(riccati, torch.ones(1), times, args=(k,))[:, 0]
        pyro.sample("y", dist.Normal(path, 0.05).to_event(1), obs=1 / (1 - 0.6 * times))

    kernel = pyro.infer.NUTS(
        model, max_tree_depth=4, init_strategy=pyro.infer.autoguide.init_to_mean
    )
    mcmc = pyro.infer.MCMC(kernel, 30, 30, disable_progbar=True)
    mcmc.run()
    assert mcmc.get_samples()["k"].mean().item() == pytest.approx(0.6, abs=0.02)


def test_second_derivatives_are_refused():
    k = double(1.0, True)
    with pytest.raises(RuntimeError, match="compiled=False"):
        torch.autograd.grad(solve_ode(decay, [1.0], [0, 1], args=(k,)).sum(), k, create_graph=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"times": [[0.0, 1], [2, 1]]}, "position 1 of subject 1"),
        ({"times": [0.0, math.nan]}, "finite and in order"),
        ({"times": []}, r"\(T,\) or \(N, T\)"),
        ({"initial": torch.tensor(1.0)}, r"initial\[..., None\]"),
        ({"initial": torch.ones(3, 1)}, r"initial \(3,\), args\[0\] \(2,\)"),
        ({"args": torch.ones(2)}, "args must be a tuple"),
        ({"t0": 0.5}, "t0=0.5 is after"),
        ({"rtol": 0}, "rtol must be positive"),
        ({"lag": 1.0}, "doses=None"),
        ({"rhs": lambda t, y, k: torch.ones(2) * y}, "pass whatever differs"),
        ({"rhs": lambda t, y, k: None}, "must return a tensor"),
        ({"rhs": lambda t, y, k: y + torch.randn(1)}, "random numbers"),
        ({"args": (torch.ones(2, device="meta"),), "initial": torch.ones(1)}, "different devices"),
        ({"adjoint": True, "stiff": True}, "does not cover"),
    ],
)
def test_bad_input_names_the_cause(change, message):
    call = {"rhs": decay, "initial": [1.0], "times": torch.ones(2).cumsum(0) - 1}
    with pytest.raises((ValueError, TypeError), match=message):
        solve_ode(**call | {"args": (torch.ones(2),)} | change)


def test_no_subjects_give_an_empty_result():
    assert solve_ode(decay, [1.0], [0.0, 1.0], args=(torch.ones(0),)).shape == (0, 2, 1)
