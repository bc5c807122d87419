"""Events that the state triggers, and delays, against closed forms."""

import math

import pytest
import torch
from torch.testing import assert_close

import pyro_localw2 as lw

TIMES = torch.linspace(0.13, 6.13, 13, dtype=torch.float64)


def values(*rows):
    return torch.tensor(rows, dtype=torch.float64).requires_grad_()


def agree(found, expected, inputs):
    assert_close(found, expected, rtol=2e-5, atol=1e-7)
    ours, exact = (torch.autograd.grad((x * TIMES).sum(), inputs) for x in (found, expected))
    assert_close(ours, exact, rtol=2e-4, atol=1e-6)


@pytest.mark.parametrize("stiff", [None, True])
def test_a_dose_is_given_at_each_threshold(stiff):
    inputs = values([0.5, 1.7], [1.0, 0.6], [2.0, 3.0], [0.1, 0.05])
    k, low, dose, lag = inputs
    top_up = (lambda t, y, k, low, dose: y[0] < low, lambda t, y, k, low, dose: y + dose)
    found = lw.solve_ode(
        lambda t, y, k, *_: -k * y,
        torch.zeros(1),
        TIMES,
        args=(k, low, dose),
        doses=lw.Doses(0.0, 1.0),
        lag=lag,
        events=[top_up],
        stiff=stiff,
    )[..., 0]
    # It holds at the start, and the lagged dose then comes on top.
    k, low, dose, lag = inputs[..., None]
    first = ((dose + (k * lag).exp()) / low).log() / k
    since = (TIMES - first) % (((low + dose) / low).log() / k)
    early = (dose + (k * lag).exp()) * (-k * TIMES).exp()
    agree(found, torch.where(first > TIMES, early, (low + dose) * (-k * since).exp()), inputs)


def test_an_event_sets_off_another_and_each_fires_once():
    def counted(t, y, speed):
        y[1] = y[1] + 1
        return y

    events = [
        (lambda t, y, speed: y[0] >= 2, counted),
        (lambda t, y, speed: y[1] > 0.5, lambda t, y, speed: [y[0], y[1], t]),
    ]
    speed = values(1.0, 0.7)
    options = {"args": (speed,), "t0": 0.0, "events": events}
    found = lw.solve_ode(lambda t, y, v: [v, 0, 0], [0.0] * 3, TIMES, **options)
    passed = speed[:, None] * TIMES > 2
    assert (found[..., 1] == passed).all()
    agree(found[..., 2], passed * 2 / speed[:, None], speed)


@pytest.mark.parametrize("stiff", [None, True])
def test_delayed_feedback_follows_the_method_of_steps(stiff):
    inputs = values([1.0, 0.4], [1.0, 1.3], [2.0, 1.0])
    k, delay, start = inputs
    found = lw.solve_ode(
        lambda t, y, past, k: -k * past[0],
        start[:, None],
        TIMES,
        args=(k,),
        t0=0.0,
        delays=[delay],
        stiff=stiff,
    )
    k, delay, start = inputs[..., None]
    terms = [(-k * (TIMES - (n - 1) * delay).relu()) ** n / math.factorial(n) for n in range(9)]
    agree(found[..., 0], start * sum(terms), inputs)


def test_doses_come_back_after_each_delay():
    inputs = values([0.8, 0.3], [0.7, 1.9], [2.2, 2.9], [0.25, 0.4])
    k, born, dies, lag = inputs
    found = lw.solve_ode(
        lambda t, y, past, k: [-k * y[0], k * (past[0, 0] - past[1, 0])],
        torch.zeros(2),
        TIMES,
        args=(k,),
        doses=lw.Doses([0.0, 2.0], 1.0),
        lag=lag,
        delays=[born, dies],
    )
    k, born, dies, lag = inputs[..., None]
    made = [-(-k * (TIMES - at - lag - x).relu()).expm1() for x in (born, dies) for at in (0, 2)]
    agree(found[..., 1], made[0] + made[1] - made[2] - made[3], inputs)


def test_an_event_comes_back_after_a_delay():
    when = values(1.2, 2.6)
    event = (lambda t, y, past, when: t > when, lambda t, y, past, when: [1.0, y[1]])
    found = lw.solve_ode(
        lambda t, y, past, when: [0, past[0, 0]],
        [0.0, 0.0],
        TIMES,
        args=(when,),
        events=[event],
        delays=[1.5],
    )
    agree(found[..., 1], (TIMES - when[:, None] - 1.5).relu(), when)


def test_mistakes_are_named():
    def solve(**options):
        return lw.solve_ode(lambda t, y, *_: -y, [1.0], TIMES, **options)

    with pytest.raises(ValueError, match="must be one comparison"):
        solve(events=[(lambda t, y: y - 1, lambda t, y: y)])
    with pytest.raises(TypeError, match="pairs of functions"):
        solve(events=[lambda t, y: y < 1])
    with pytest.raises(ValueError, match="resets not with delays"):
        solve(delays=[1.0], doses=lw.Doses(1.0, 1.0, reset=True))
    with pytest.warns(RuntimeWarning, match="delay not positive"):
        solve(delays=[0.0])
