"""The default step of solve_sde, on processes that a hundred steps get wrong."""

import math

import pytest
import torch

from pyro_localw2.dynamics import solve_sde
from pyro_localw2.dynamics.sde import solve

pytestmark = pytest.mark.filterwarnings("error")


def unit(t, x, *_):
    return 1.0


@pytest.mark.parametrize(("rate", "how"), [(10.0, {}), (40.0, {}), (10.0, {"compiled": False})])
def test_a_fast_process_has_its_stationary_variance(rate, how):
    start = torch.zeros(5000, 1)
    x = solve_sde(lambda t, x, k: -k * x, unit, start, [0, 10], args=(rate,), **how)
    assert x[:, -1].var().item() == pytest.approx(1 / (2 * rate), rel=0.1)


def test_one_fast_subject_among_many_is_noticed():
    k = torch.full((999,), 0.1).index_fill(0, torch.tensor(77), 30.0)
    x = solve_sde(lambda t, x, k: k * (1 - x), None, [0.0], [0, 10], args=(k,))
    assert x[77, -1].item() == pytest.approx(1)


def test_a_drift_that_is_flat_at_the_start():
    x = solve_sde(lambda t, x: -200 * x**3, unit, torch.zeros(4000, 1), [0, 10])
    assert x[:, -1].var().item() == pytest.approx(math.gamma(0.75) / math.gamma(0.25) / 10, rel=0.1)


def test_an_oscillator_keeps_its_amplitude():
    x = solve_sde(lambda t, x: (x[1], -4 * x[0]), None, [1.0, 0.0], [0, 10])[-1]
    assert x[0].hypot(x[1] / 2).item() == pytest.approx(1, abs=0.07)


def test_a_fast_forcing_is_followed():
    x = solve_sde(lambda t, x: 60 * torch.sin(60 * t), None, [0.0], [0, 10])
    assert x[-1].item() == pytest.approx(1 - math.cos(600), abs=0.06)


def test_strong_proportional_noise_keeps_a_price_positive():
    x = solve_sde(lambda t, x: 0.0, lambda t, x: 2 * x, torch.ones(2000, 1).double(), [0, 10])
    assert (x > 0).double().mean() > 0.99
    assert x[:, -1].abs().log().mean().item() == pytest.approx(-20, rel=0.1)


@pytest.mark.parametrize(
    ("drift", "diffusion", "method"),
    [
        (lambda t, x: 1 - x, lambda t, x: 0.5 * x.abs().sqrt(), "euler"),
        (lambda t, x: -x.sign(), unit, "euler"),
        (lambda t, x: -1e6 * x, unit, "exponential"),
    ],
)
def test_a_slow_process_takes_a_hundred_steps(monkeypatch, drift, diffusion, method):
    steps, make_grid = [], solve.make_grid
    monkeypatch.setattr(solve, "make_grid", lambda *x: steps.append(x[2]) or make_grid(*x))
    solve_sde(drift, diffusion, torch.zeros(50, 2), [0, 2], method=method)
    assert steps == [0.02]


@pytest.mark.parametrize(("rate", "max_steps"), [(1000.0, 100_000), (10.0, 150)])
def test_a_process_too_fast_for_any_default_names_dt(rate, max_steps):
    with pytest.warns(RuntimeWarning, match="smaller dt"):
        solve_sde(lambda t, x: -rate * x, unit, [0.0], [0, 10], max_steps=max_steps)
