"""Solves and whole fits on a CUDA device, against the same on the CPU."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw
from pyro_localw2.dynamics.ode import cuda
from pyro_localw2.dynamics.solution import collecting

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def predation(t, y, a, b):
    return a * y[0] - y[0] * y[1], y[0] * y[1] - b * y[1]


def stiff(t, y, a, b):
    return -1e6 * (y[0] - torch.exp(-a * t)), y[0] - b * y[1]


def every_function(t, y, a, b):
    x = y[0].tanh() / 2
    parts = [f(x) for f in (torch.sin, torch.cos, torch.tan, torch.asin, torch.acos, torch.atan)]
    parts += [f(x) for f in (torch.sinh, torch.cosh, torch.expm1, torch.log1p, torch.erf)]
    parts += [x.erfc(), x.abs().sqrt(), torch.atan2(x, b), torch.lgamma(a + 1), b.floor(), a.log()]
    return sum(parts) / 20 - y[0], torch.where(a > 1, x, -x) - b * y[1].clamp(min=0.01)


def solved_on(device, solve, *tensors):
    leaves = [x.to(device).requires_grad_() for x in map(torch.clone, tensors)]
    values = solve(*leaves)
    assert values.device.type == device
    return [x.cpu() for x in (values, *torch.autograd.grad(values.square().sum(), leaves))]


def check(solve, *tensors):
    found, expected = (solved_on(device, solve, *tensors) for device in ("cuda", "cpu"))
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("rhs", [predation, stiff, every_function])
def test_the_kernel_agrees_with_the_cpu(rhs, monkeypatch):
    launched, launch = [], cuda.launch
    monkeypatch.setattr(cuda, "launch", lambda *x: launched.append(launch(*x)))
    monkeypatch.setattr(cuda, "_MOST_THREADS", 200)
    a, b = 0.5 + torch.rand(2, 2, 150, dtype=torch.float64)
    start = 1 + torch.rand(150, 2, dtype=torch.float64)
    times = torch.rand(150, 9, dtype=torch.float64).cumsum(1)

    def solve(start, a, b):
        return lw.solve_ode(rhs, start, times.to(a.device), args=(a, b), t0=0.0, rtol=1e-7)

    check(solve, start, a, b)
    assert launched


def test_a_stiff_system_too_dense_for_straight_code():
    def solve(k):
        dense = (torch.ones(23, 23) / 23 - 2 * torch.eye(23)).to(k)
        start = torch.eye(23)[0].to(k)
        return lw.solve_ode(lambda t, y, k: k * (dense @ y), start, [0, 1], args=(k,), stiff=True)

    check(solve, 1 + torch.rand(3, dtype=torch.float64))


def test_a_fractional_power_of_a_state_that_starts_at_zero():
    def chain(t, y, n):
        return [-y[0], *(y[:4] - y[1:5]), y[4] ** n / (0.1**n + y[4] ** n)]

    start = [1.0] + [0.0] * 5
    check(lambda n: lw.solve_ode(chain, start, [0, 9], args=(n,)), torch.tensor([1.5, 2.3]))


def test_failed_subjects_are_held_and_get_no_gradient():
    def solve(k):
        return lw.solve_ode(lambda t, y, k: k * y * y, [1.0], [0.0, 0.3, 1.0], args=(k,))

    with collecting() as solutions:
        check(solve, torch.tensor([0.2, 0.4, 900.0, torch.nan]))
    assert solutions[0].failed.tolist() == [False, False, True, True]


def test_doses_are_solved_on_the_cpu_and_copied_back():
    def solve(k):
        doses = lw.Doses(torch.tensor([0.0, 1.0]), 5.0)
        return lw.solve_ode(lambda t, y, k: -k * y, [0.0], [0.5, 2.0], args=(k,), doses=doses)

    check(solve, 0.5 + torch.rand(20))


@pytest.mark.parametrize("method", ["euler", "exponential"])
def test_an_sde_has_its_stationary_variance(method):
    k = torch.full((20_000,), 10.0, device="cuda")
    terms = lambda t, y, k: -k * y, lambda t, y, k: 1.0
    paths = lw.solve_sde(*terms, [0.0], [0.0, 3.0], args=(k,), method=method)
    assert paths.is_cuda and paths[:, -1].var().item() == pytest.approx(0.05, rel=0.1)


def decay(data):
    zero = data.times.new_zeros(())
    noise = pyro.sample("noise", dist.LogNormal(zero - 2, 1.0))
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.LogNormal(zero, 0.5))
        level = lw.solve_ode(lambda t, y, k: -k * y, [10.0], data.times, args=(k,), t0=0.0)
        lw.observe("level", dist.Normal(level, noise[..., None, None]), data)


def test_a_whole_fit_recovers_the_population():
    times = torch.linspace(0.25, 4, 10)
    k = 0.5 * (0.2 * torch.special.ndtri((torch.arange(400)[:, None] + 0.5) / 400)).exp()
    values = dist.Normal(10 * torch.exp(-k * times), 0.1).sample()
    data = lw.Trajectories(times, values[..., None]).to("cuda")
    result = lw.fit(decay, data, seed=0, progress=False)
    assert result.sample(5)["k"].is_cuda
    row = result.summary().loc["k"]
    assert (row["median"], row["sd_log"]) == pytest.approx((0.5, 0.2), abs=0.03)
