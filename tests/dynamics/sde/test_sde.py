"""solve_sde against the moments and paths of processes with closed forms."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

from pyro_localw2.data import Stepwise
from pyro_localw2.dynamics import UntracedWarning, solve_sde
from pyro_localw2.dynamics.solution import collecting

N = 20_000
both = pytest.mark.parametrize("compiled", [True, False])


def double(x, grad=False):
    return torch.tensor(x, dtype=torch.float64, requires_grad=grad)


def revert(t, x, k, s):
    return -k * x


def additive(t, x, k, s):
    return s


def proportional(t, x, k, s):
    return s * x


@pytest.mark.parametrize(("method", "dt"), [("euler", 0.01), ("exponential", 1.0), ("srk", 0.2)])
def test_ornstein_uhlenbeck_moments(method, dt):
    times, options = torch.tensor([0.0, 0.3, 1.0]), {"method": method, "dt": dt}
    x = solve_sde(revert, additive, torch.ones(N, 1), times, args=(1.5, 0.8), **options)[..., 0]
    assert_close(x.mean(0), (-1.5 * times).exp(), rtol=0, atol=0.015)
    assert_close(x.var(0), 0.64 / 3 * (1 - (-3 * times).exp()), rtol=0.04, atol=0)


@both
def test_merton_moments_and_the_gradient_of_its_rate(compiled):
    rate, jumps = double(2.0, True), {"jump": lambda t, x: -0.3, "jump_sd": lambda t, x: 0.2}
    terms = (lambda t, x: 0.1, lambda t, x: 0.25, torch.zeros(N, 1).double(), [0.0, 1.5])
    x = solve_sde(*terms, rate=rate, dt=0.5, compiled=compiled, **jumps)[:, 1, 0]
    assert x.mean().item() == pytest.approx(0.15, abs=0.015)
    assert x.var().item() == pytest.approx(1.5 * (0.0625 + 2 * 0.13), rel=0.04)
    third = 1.5 * 2 * (-0.027 - 3 * 0.3 * 0.04)
    assert (x - x.mean()).pow(3).mean().item() == pytest.approx(third, rel=0.12)
    assert torch.autograd.grad(x.var(), rate)[0].item() == pytest.approx(1.5 * 0.13, rel=0.05)


@both
@pytest.mark.parametrize("matrix", [[[1.0], [-2.0]], [[1.0, 0.5, 0.0], [0.3, -1.0, 0.7]]])
def test_scalar_and_general_noise_have_the_right_covariance(compiled, matrix):
    g, initial = torch.tensor(matrix), torch.zeros(N, 2)
    x = solve_sde(lambda t, x: 0, lambda t, x: g, initial, [0, 1], dt=0.5, compiled=compiled)
    assert_close(x[:, 1].T.cov(), g @ g.T, rtol=0.04, atol=0.03)


@pytest.mark.parametrize("method", ["euler", "milstein"])
def test_outputs_between_steps_keep_their_variance(method):
    times = torch.tensor([[0.0, 0.05, 0.5], [0.0, 0.7, 0.7]]).repeat(N // 2, 1)
    x = solve_sde(revert, additive, [0.0], times, args=(0.0, 1.0), dt=0.3, method=method)
    assert_close(x.reshape(-1, 2, 3).var(0), times[:2], rtol=0.05, atol=0)


@pytest.mark.parametrize(("method", "order"), [("euler", 0.5), ("milstein", 1.0), ("srk", 1.5)])
def test_strong_order_on_geometric_brownian_motion(method, order):
    def error(dt):
        # The second state is the Brownian motion itself, which gives the exact path.
        terms = (lambda t, x: 0.0, lambda t, x: [[x[0]], [1.0]], double([[1.0, 0.0]] * 3000))
        x, w = solve_sde(*terms, [0.0, 1.0], dt=dt, method=method)[:, 1].T
        return (x - (w - 0.5).exp()).abs().mean().item()

    assert math.log(error(1 / 8) / error(1 / 32), 4) == pytest.approx(order, abs=0.17)


@pytest.mark.parametrize("method", ["euler", "exponential", "milstein"])
def test_gradients_match_finite_differences_under_one_seed(method):
    def solve(initial, k, s, size):
        torch.manual_seed(1)
        jump = None if method == "milstein" else lambda t, x, k, s: size * x * t
        options = {"args": (k, s), "jump": jump, "dt": 0.25, "method": method}
        return solve_sde(revert, proportional, initial, [0.0, 0.5, 0.5, 1.0], **options)

    inputs = [double(x, True) for x in ([1.0], [0.5, 2.0], 0.4, 0.3)]
    assert torch.autograd.gradcheck(solve, inputs, fast_mode=True)


def test_the_compiled_and_the_torch_loop_draw_the_same_paths_at_any_thread_count():
    k, rate = torch.rand(3, 700).double().requires_grad_(), double(1.5, True)
    times = torch.rand(700, 3).sort().values

    def solve(**how):
        torch.manual_seed(2)
        options = {"args": (k, 0.3), "jump": proportional, "jump_sd": additive, "rate": rate}
        x = solve_sde(revert, proportional, [1.0], times, t0=0.0, dt=0.03, **options, **how)
        return x, *torch.autograd.grad(x.square().sum(), (k, rate))

    alone = solve()
    assert_close(solve(compiled=False), alone, rtol=1e-6, atol=1e-6)
    torch.set_num_threads(3)
    try:
        assert_close(solve(), alone, rtol=0, atol=0)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("units", [8, 256])
def test_a_neural_diffusion_trains(units):
    layers = torch.nn.Linear(1, units), torch.nn.Tanh(), torch.nn.Linear(units, 1)
    network = torch.nn.Sequential(*layers)
    optimiser = torch.optim.Adam(network.parameters(), 0.4 / units)
    with pytest.warns(UntracedWarning, match="torch loop") if units > 8 else nullcontext():
        for _ in range(60):
            x = solve_sde(
                lambda t, x: 0, lambda t, x: network(x), torch.zeros(400, 1), [0, 1], dt=0.5
            )
            optimiser.zero_grad()
            (x[:, 1].std() - 1.5).square().backward()
            optimiser.step()
    assert x[:, 1].std().item() == pytest.approx(1.5, rel=0.15)


@pytest.mark.parametrize("how", [{}, {"compiled": False}, {"method": "milstein"}])
def test_a_subject_that_blows_up_is_reported_and_spoils_no_gradient(how):
    k, scale = (
        torch.tensor([-1.0, 50.0, math.nan], requires_grad=True),
        torch.ones(1).requires_grad_(),
    )
    terms = (lambda t, x, k: scale * k * x**3, lambda t, x, k: 0.1 * x, [1.0], [0.0, 1.0])
    with collecting() as solutions:
        x, (report,) = solve_sde(*terms, args=(k,), dt=0.1, **how), solutions
    x.sum().backward()
    assert report.stochastic
    assert report.failed.tolist() == [False, True, True]
    assert x.isfinite().all()
    assert k.grad[1:].tolist() == [0, 0]
    assert scale.grad.item() == pytest.approx(-k.grad[0].item(), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "heun"}, "method must be one of"),
        ({"method": "srk", "jump": additive}, "no jumps"),
        ({"method": "srk", "diffusion": lambda *_: torch.eye(2)}, "diagonal or scalar"),
        ({"diffusion": lambda *_: torch.ones(3)}, r"diffusion returned shape \(3,\)"),
        ({"jump_sd": additive}, "jump_sd needs jump"),
        ({"rate": -1.0}, "rate must be at least 0"),
        ({"dt": 1e-9}, "max_steps"),
        ({"args": (Stepwise([0.0], [1.0]), 1.0)}, "Stepwise"),
    ],
)
def test_bad_input_names_the_cause(options, message):
    call = {"drift": revert, "diffusion": additive, "initial": torch.ones(2), "times": [0.0, 1.0]}
    with pytest.raises(ValueError, match=message):
        solve_sde(**call | {"args": (1.0, 1.0)} | options)
