"""Doses, covariates, onsets and stops against closed forms."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from pyro_localw2.data import Doses, Stepwise
from pyro_localw2.dynamics import solve_ode
from pyro_localw2.dynamics.ode import events

ZERO = torch.zeros(1, dtype=torch.float64)
both = pytest.mark.parametrize("compiled", [True, False])


def double(x, grad=False):
    return torch.tensor(x, dtype=torch.float64, requires_grad=grad)


def decay(t, y, k):
    return -k * y


def oral(t, y, ka, k):
    return [-ka * y[0], ka * y[0] - k * y[1]]


def bolus(t, k):
    return (t >= 0) * (-k * t.clamp(min=0)).exp()


def infusion(t, k, duration):
    """What an infusion at rate 1 leaves at time t after its start."""
    return ((-k * (t - duration).clamp(min=0)).exp() - (-k * t.clamp(min=0)).exp()) / k


def assert_same(found, truth, *inputs):
    assert_close(found, truth, rtol=1e-4, atol=1e-7)
    weights = torch.rand_like(truth)
    if inputs:
        gradients = [torch.autograd.grad(y, inputs, weights) for y in (found, truth)]
        assert_close(*gradients, rtol=3e-4, atol=1e-6)


@pytest.mark.parametrize("how", [{}, {"stiff": True}, {"compiled": False}])
def test_repeated_boluses_and_an_infusion_with_lag_and_bioavailability(how):
    k, lag, f = (double(x, True) for x in ([0.3, 0.8], [0.2, 2.6], [0.5, 1.3]))
    doses = Doses([0.0, 1.0], [5.0, 6.0], rate=[0, 3], additional=[2, 0], interval=2.0)
    times = double([0.1, 1.5, 2.9, 5.0, 9.0])
    found = solve_ode(decay, ZERO, times, args=(k,), doses=doses, lag=lag, bioavailability=f, **how)
    t, rate, fraction = times - lag[:, None], k[:, None], f[:, None]
    truth = sum(5 * fraction * bolus(t - at, rate) for at in (0, 2, 4))
    assert_same(found[..., 0], truth + 3 * infusion(t - 1, rate, 2 * fraction), k, lag, f)


@both
def test_a_dict_acts_on_its_compartment_alone(compiled):
    lag, f, times = double(0.5, True), double(0.7, True), double([0.2, 1.0, 4.0])
    modifiers = {"lag": {0: lag}, "bioavailability": {1: f}, "compiled": compiled}
    doses = Doses(0.0, [10.0, 4.0], compartment=[0, 1])
    found = solve_ode(oral, ZERO.repeat(2), times, args=(2.0, 0.5), doses=doses, **modifiers)
    absorbed = 10 * 2 / 1.5 * (bolus(times - lag, 0.5) - bolus(times - lag, 2.0))
    assert_same(found[:, 1], absorbed + 4 * f * bolus(times, 0.5), lag, f)


@both
def test_a_short_late_infusion_keeps_its_mass(compiled):
    doses = Doses(700.0, 5.0, rate=5e4)
    found = solve_ode(decay, ZERO, [0.0, 1000.0], args=(0.0,), doses=doses, compiled=compiled)
    assert found[1, 0].item() == pytest.approx(5, rel=1e-8)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_schedule_says_whether_a_dose_precedes_an_observation(compiled, dtype):
    doses = Doses([0.1, 0.7], [1.0, 10.0], observed_first=[[False, False], [True, True]])
    times = torch.tensor([0.1, 0.7, 0.7, 0.8], dtype=dtype)
    found = solve_ode(decay, ZERO, times, args=(0.0,), doses=doses, compiled=compiled)
    assert_close(found[..., 0], double([[1, 11, 11, 11], [0, 1, 1, 11]]))


@both
def test_a_reset_restores_the_initial_state_and_cancels_what_is_pending(compiled):
    initial, k = double([2.0], True), double(0.4, True)
    doses = Doses([0.0, 2.8, 3.0], [50.0, 9.0, 1.0], rate=[5, 0, 0], reset=[False, False, True])
    times = double([2.0, 3.2, 12.0])
    found = solve_ode(decay, initial, times, args=(k,), doses=doses, lag=0.5, compiled=compiled)
    before = initial * bolus(times, k) + 5 * infusion(times - 0.5, k, 10)
    after = initial * bolus(times - 3, k) + bolus(times - 3.5, k)
    assert_same(found[:, 0], torch.where(times < 3, before, after), initial, k)


@pytest.mark.parametrize("rate", [0.0, 4.0, 0.3])
def test_steady_state_equals_a_long_history(rate):
    k, lag, f = (double(x, True) for x in ([0.02, 0.5, 0.1], [0.7, 1.5, 15.3], [0.8, 1.1, 0.7]))
    doses = Doses([0.0, 5.0], [99.0, 8.0], rate=[0, rate], steady_state=[0, 1], interval=6.0)
    times = double([5.0, 6.0, 7.0, 10.0, 20.0])
    found = solve_ode(decay, ZERO, times, args=(k,), doses=doses, lag=lag, bioavailability=f)
    t = times - 5 - lag[:, None] + 6 * torch.arange(300)[:, None, None]
    each = (
        rate * infusion(t, k[:, None], 8 / rate * f[:, None])
        if rate
        else 8 * f[:, None] * bolus(t, k[:, None])
    )
    assert_same(found[..., 0], each.sum(0), k, lag, f)


@pytest.mark.parametrize("half_life", [21 * 24, 1e5])
def test_steady_state_of_a_long_half_life(half_life):
    ka, k = double(1.5, True), double(math.log(2) / half_life, True)
    doses = Doses(0.0, 100.0, interval=12.0, steady_state=True)
    found = solve_ode(oral, ZERO.repeat(2), [4.0], args=(ka, k), doses=doses, max_steps=4000)
    slow, fast = ((-4 * rate).exp() / -(-12 * rate).expm1() for rate in (k, ka))
    assert_same(found[0, 1], 100 * ka / (ka - k) * (slow - fast), ka, k)


def test_a_slow_steady_state_keeps_what_is_conserved():
    def binding(t, y, on):
        return [-0.01 * y[0], 0.01 * y[2] - on * y[0] * y[1], on * y[0] * y[1] - 0.01 * y[2]]

    on, doses = double(4e-4, True), Doses(0.0, 0.0, rate=2.0, steady_state=True)
    found = solve_ode(binding, double([0, 1, 0]), [0.0], args=(on,), doses=doses, rtol=1e-9)
    assert_same(found[0, 1], 0.01 / (0.01 + 200 * on), on)


@pytest.mark.parametrize("start", [0.0, 1e4])
def test_a_saturable_steady_state_is_found_from_either_side(start):
    most, rate = double(1.0, True), double([0.5, 0.97], True)
    doses = Doses(0.0, 0.0, rate=-1, steady_state=True)
    options = {"args": (most,), "doses": doses, "rate": rate}
    found = solve_ode(lambda t, y, most: -most * y / (5 + y), ZERO + start, [0.0], **options)
    assert_same(found.flatten(), 5 * rate / (most - rate), most, rate)


@pytest.mark.parametrize("how", [{}, {"stiff": True}, {"compiled": False}])
def test_modelled_and_stated_rates_and_durations(how):
    k, f, rate, length = (double(x, True) for x in (0.3, 0.6, 2.5, 1.7))
    doses = Doses([0.0, 1.0, 2.0], [10.0, 6.0, 4.0], rate=[-1, -2, 0], duration=[0, 0, 4])
    times = double([0.5, 2.2, 3.0, 9.0])
    options = {"doses": doses, "bioavailability": f, "rate": rate, "duration": {0: length}}
    found = solve_ode(decay, ZERO, times, args=(k,), **options, **how)
    truth = rate * infusion(times, k, 10 * f / rate) + f * infusion(times - 2, k, 4)
    truth = truth + 6 * f / length * infusion(times - 1, k, length)
    assert_same(found[:, 0], truth, k, f, rate, length)


def test_a_rate_that_no_dose_takes_is_named():
    with pytest.warns(UserWarning, match="duration= acts on doses whose RATE is -2"):
        solve_ode(decay, ZERO, [1.0], args=(1.0,), doses=Doses(0.0, 1.0), duration=2.0)


@both
def test_a_state_that_is_switched_off_stays_empty(compiled):
    made, doses = (
        double(2.0, True),
        Doses([1.0, 3.0, 5.0, 6.0], [0, 0, 0, 7], switch=[-1, 1, -1, 0]),
    )
    options = {"args": (made,), "doses": doses, "compiled": compiled, "t0": 0.0}
    found = solve_ode(lambda t, y, made: made, ZERO, [0.5, 2.0, 4.0, 5.5, 7.0], **options)
    assert_same(found[:, 0], made * double([0.5, 0, 1, 0, 1]) + double([0, 0, 0, 0, 7]), made)


def test_repeats_after_the_last_output_cost_nothing(monkeypatch):
    lengths, original = [], events._expand
    monkeypatch.setattr(events, "_expand", lambda x, y: lengths.append(x.count) or original(x, y))
    doses = Doses(0.0, 1.0, additional=99_999, interval=12.0)
    found = solve_ode(decay, ZERO, [48.0], args=(0.0,), doses=doses)
    assert found.item() == 5 and lengths[0] <= 6


@both
def test_a_covariate_may_hold_up_to_its_time(compiled):
    weight = Stepwise([0.0, 1.0, 2.5], double([1.0, 3.0, 0.5]), hold="next")
    found = solve_ode(lambda t, y, w: w, ZERO, [0.0, 2.0, 4.0], args=(weight,), compiled=compiled)
    assert_close(found[:, 0], double([0, 3.5, 4.5]))
    assert weight.at([0, 0.5, 1, 1.5, 9]).tolist() == [1, 3, 3, 0.5, 0.5]


def test_a_continuous_infusion_at_steady_state_is_flat():
    doses = Doses(0.3, 2.1, rate=3.0, steady_state=True, interval=0.7, additional=2)
    found = solve_ode(decay, ZERO, [0.3, 1.0, 2.2], args=(0.5,), doses=doses)
    assert_same(found, torch.full_like(found, 6.0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": (double([1.0, 0.0]),), "max_steps": 500}, "no steady state"),
        ({"lag": double([0.0, 1e9])}, "a million intervals"),
        ({"lag": double([0.0, -1.0])}, "negative"),
        ({"bioavailability": double([1.0, -1.0])}, "negative"),
    ],
)
def test_an_ill_posed_draw_fails_alone(options, message):
    doses = Doses(0.0, 1.0, steady_state=True, interval=6.0)
    with pytest.warns(RuntimeWarning, match=rf"index \[1\].*{message}"):
        solve_ode(decay, ZERO, [1.0], doses=doses, **{"args": (1.0,)} | options)


@given(
    st.lists(
        st.tuples(st.integers(0, 20), st.integers(0, 9), st.sampled_from([0, 0.5, 30])),
        min_size=1,
        max_size=6,
    )
)
def test_any_schedule_is_the_sum_of_its_doses(rows):
    at, amounts, rates = double(rows).T
    times = torch.arange(0.0, 25.0, 2.5).double()
    found = solve_ode(decay, ZERO, times, args=(0.2,), doses=Doses(at, amounts, rate=rates))
    parts = [
        r * infusion(times - t, 0.2, a / r) if r else a * bolus(times - t, 0.2) for t, a, r in rows
    ]
    assert_same(found[:, 0], sum(parts))


@both
def test_a_stepwise_covariate(compiled):
    weight = Stepwise([0.0, 1.0, 2.5], double([[1.0, 3.0, 0.5], [2.0, 2.0, 0.0]]))
    k, times = double([0.3, 0.5], True), double([2.0, 4.0])
    options = {"args": (k, weight), "t0": 0.5, "compiled": compiled}
    found = solve_ode(lambda t, y, k, w: -k * w * y, ZERO + 1, times, **options)
    assert_same(found[..., 0], (-k[:, None] * double([[3.5, 5.75], [3, 4]])).exp(), k)


@both
@pytest.mark.parametrize("t0", [None, 0.0])
def test_the_state_waits_for_its_onset(compiled, t0):
    onset, k, times = double([0.2, 1.5, 9.0], True), double(0.7, True), double([1.0, 2.0, 3.0])
    found = solve_ode(decay, ZERO + 1, times, args=(k,), onset=onset, t0=t0, compiled=compiled)
    assert_same(found[..., 0], (-k * (times - onset[:, None]).clamp(min=0)).exp(), onset, k)


@both
def test_t0_has_a_gradient(compiled):
    t0, times = double([0.1, 0.7], True), torch.tensor([1.0, 2.0])
    found = solve_ode(decay, ZERO + 1, times, args=(0.7,), t0=t0, compiled=compiled)
    assert_same(found[..., 0], (-0.7 * (times - t0[:, None])).exp(), t0)


@pytest.mark.parametrize("stiff", [False, True])
def test_a_stop_freezes_the_state_at_a_moving_threshold(stiff):
    k, limit = (0.3 + torch.rand(20).double()).requires_grad_(), double(9.0, True)
    times = double([0.0, 1.0, 2.0, 4.0])
    found = solve_ode(
        lambda t, y, k: [k * y[0], 1.0],
        double([1.0, 0.0]),
        times,
        args=(k,),
        stop=lambda t, y, k: y[0] - limit * torch.exp(-0.2 * t),
        stiff=stiff,
    )
    elapsed = torch.minimum(times, (limit.log() / (k + 0.2))[:, None])
    assert_same(found, torch.stack([(k[:, None] * elapsed).exp(), elapsed], -1), k, limit)


def test_a_dose_can_cross_the_threshold():
    lag, doses = double(0.5, True), Doses([1.0, 2.0], 5.0)
    options = {"doses": doses, "lag": lag, "stop": lambda t, y, k: y - 3}
    found = solve_ode(decay, ZERO + 1, [0.0, 4.0], args=(1.0,), **options)
    assert_same(found[1, 0], 5 + (-1 - lag).exp(), lag)


def test_a_stop_function_that_starts_at_zero_waits_for_the_return():
    found = solve_ode(lambda t, y: [y[1], -2.0], double([0, 3]), [0, 9], stop=lambda t, y: y[0])
    assert found[1].tolist() == pytest.approx([0, -3], abs=1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"doses": Doses(0.0, [[1.0], [1.0]], compartment=[[0], [1]])},
            "subject 1 .* compartment 1",
        ),
        ({"doses": Doses(0.0, 1.0), "lag": {3: 1.0}}, "lag names compartment 3"),
        ({"doses": Doses(-1.0, 1.0), "t0": 0.0}, "after the first time or dose"),
        ({"doses": Doses(0.0, 9.0, rate=-1), "duration": 2.0}, "RATE -1.*Pass rate="),
        ({"doses": Doses(0.0, 9.0, rate=-2), "duration": {}}, "RATE -2.*Pass duration="),
        ({"doses": Doses(0.0, 9.0, interval=2, steady_state=True), "compiled": False}, "steady"),
        ({"stop": lambda t, y, k: math.exp(y[0])}, "stop needs the compiled solver"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        solve_ode(decay, ZERO, [0.0, 1.0], args=(1.0,), **options)
