import math

import pytest
import torch

import pyro_localw2 as lw
from benchmarks.stochastic import quadratic, regulated, regulator, riccati, solved_on_a_grid
from benchmarks.stochastic_models import as_written, panel, relaxing


def test_a_linear_quadratic_problem_has_riccatis_gain_and_cost():
    (gain, cost), policy = riccati(), regulated(600)
    for t in (0.0, 1.0, 1.9):
        assert float(policy(t, [0.3]) - policy(t, [0.8])) * 2 == pytest.approx(gain(t), rel=0.04)
    assert float(policy.simulate(10_000, seed=0).costs.mean()) == pytest.approx(cost, rel=0.04)
    with pytest.raises(ValueError, match="takes a time from 0 to 2"):
        policy(3.0, [0.0])


def test_a_plan_made_again_is_riccatis_gain_on_kalmans_mean():
    past = {"u": lw.Stepwise([0.0, 0.75], [-1.0, 2.0])}
    given = lw.Trajectories([0.5, 1.0], torch.tensor([[[1.0], [1.2]]]), varying=past, start=0.0)
    mean, variance = 1.0, 0.0
    for span, u, value in ((0.5, -1, 1.0), (0.25, -1, None), (0.25, 2, 1.2)):
        growth = math.exp(span / 2)
        mean = growth * mean + 2 * u * (growth - 1)
        variance = growth**2 * variance + 0.25 * (growth**2 - 1)
        gain = variance / (variance + 0.5**2) if value else 0
        mean, variance = mean + gain * ((value or 0) - mean), variance * (1 - gain)
    design = lw.Trajectories([0.0, 3.0], covariates={"u": [0.0, 0.0]})
    fit = as_written(regulator, design.replace(values=regulator(design)), noise=0.5)
    plan = lw.feedback_policy(fit, design, "u", quadratic, torch.square, given=given, particles=400)
    assert float(plan.mean_input(1.001)) == pytest.approx(-riccati()[0](0) * mean, rel=0.05)
    assert float(plan.simulate(seed=0).states[:, 0].var()) == pytest.approx(variance, rel=0.2)
    with pytest.raises(ValueError, match=r"particles explain the measurements up to time 0\.5"):
        lw.feedback_policy(
            fit, design, "u", quadratic, given=given.replace(values=given.values * 50)
        )
    with pytest.raises(ValueError, match=r"does not say what \['u'\] have been"):
        lw.feedback_policy(fit, design, "u", quadratic, given=given.replace(varying={}))


def test_bounded_inputs_cost_what_dynamic_programming_does():
    found = regulated(600, (-1.0, 0.0)).simulate(20_000, seed=0)
    assert found.inputs.min() == -1 and found.inputs.max() == 0
    assert float(found.costs.mean()) == pytest.approx(solved_on_a_grid(-1.0, 0.0), rel=0.05)


def test_a_policy_that_does_not_converge_is_not_returned(monkeypatch):
    monkeypatch.setattr("pyro_localw2.decisions.sweeps._MOST_STEPS", 32)  # no clock is fine enough
    with pytest.raises(RuntimeError, match="The policy did not converge"):
        regulated(200, running=lambda t, x, u: -(x.square() + u.square()))


def test_an_input_that_the_solver_never_sees_is_refused():
    data = panel(4, torch.tensor([1.0, 2.0]))[0].replace(covariates={"u": torch.zeros(4)})
    with pytest.raises(ValueError, match="must reach solve_sde through args"):
        lw.feedback_policy(as_written(relaxing, data), data, "u", lambda t, x, u: x.square())
