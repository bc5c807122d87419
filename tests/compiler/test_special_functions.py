"""Special functions in compiled solves, and torch's transforms around them."""

import pytest
import torch
from scipy.special import gammainc
from torch import special
from torch.autograd import forward_ad

from pyro_localw2.dynamics import solve_ode, solve_sde


def double(value):
    return torch.tensor(value, dtype=torch.float64)


def gamma_density(t, y, n):
    return 200 * (2 * t) ** n * torch.exp(-2 * t - torch.lgamma(n + 1))


def in_logarithms(t, y, n):
    return 200 * torch.exp(n * torch.log(2 * t) - 2 * t - special.gammaln(n + 1))


def with_xlogy(t, y, n):
    return 200 * torch.exp(torch.xlogy(n, 2 * t) - 2 * t - (n + 1).lgamma())


def as_a_distribution(t, y, n):
    return 100 * torch.distributions.Gamma(n + 1, 2.0, validate_args=False).log_prob(t).exp()


@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize("transit", [gamma_density, in_logarithms, with_xlogy, as_a_distribution])
def test_transit_absorption_and_its_gradient(transit, adjoint):
    n = double([0.6, 3.5, 12.0]).requires_grad_()
    options = {"args": (n,), "compiled": True, "adjoint": adjoint}
    absorbed = solve_ode(transit, [0.0], [0.0, 2.0], **options)[:, -1, 0]
    exact = [double(100 * gammainc(n.detach().numpy() + 1 + step, 4)) for step in (0, 1e-6, -1e-6)]
    torch.testing.assert_close(absorbed, exact[0], rtol=1e-4, atol=0)
    (slope,) = torch.autograd.grad(absorbed.sum(), n)
    torch.testing.assert_close(slope, (exact[1] - exact[2]) / 2e-6, rtol=1e-3, atol=0)


def test_values_and_slopes_are_those_of_torch():
    def many(t, y, x):
        return [
            *(f(x) for f in (torch.lgamma, special.psi, special.erfc, torch.trunc, torch.frac)),
            *(special.ndtr(x), special.expm1(x), special.logit(special.expit(x / 9))),
            *(torch.logaddexp(x, 2 * x), torch.fmod(x, 1.5)),
        ]

    x = double([-2.6, -0.3, 0.01, 1.2, 7.7, 20.2]).requires_grad_()
    found = solve_ode(many, torch.zeros(10), [0.0, 1.0], args=(x,), compiled=True)[:, 1]
    for ours, theirs in zip(found.T, many(0, 0, x), strict=True):
        slopes = [torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (ours, theirs)]
        torch.testing.assert_close((ours, slopes[0]), (theirs, slopes[1]), rtol=1e-8, atol=1e-300)


def ode(k):
    return solve_ode(lambda t, y, k: -k * y, [100.0], [0.0, 2.0], args=(k,))[-1, 0]


def captured(k):
    return solve_ode(lambda t, y: -k * y, [100.0], [0.0, 2.0])[-1, 0]


def sde(k):
    return solve_sde(lambda t, y, k: -k * y, None, [100.0], [0.0, 2.0], args=(k,))[-1, 0]


@pytest.mark.parametrize("solve", [ode, captured, sde])
def test_forward_mode_is_refused_by_name(solve):
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        solve(forward_ad.make_dual(double(0.5), double(1.0)))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("solve", [ode, sde])
def test_tracing_and_transforms_are_refused_by_name(solve):
    with pytest.raises(RuntimeError, match=r"cannot run under torch\.jit\.trace"):
        torch.jit.trace(solve, double(0.5))
    for transform in torch.func.grad, torch.func.jacfwd, torch.vmap:
        with pytest.raises(RuntimeError, match=r"cannot run under torch\.func"):
            transform(solve)(double([0.5]))
    slope = torch.autograd.functional.jacobian(solve, double(0.5))
    assert slope.item() == pytest.approx(-73.58, rel=0.02)
