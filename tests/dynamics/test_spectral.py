"""Spectral bases, through PDEs whose solutions are known."""

import math

import pytest
import torch
from torch.testing import assert_close

from pyro_localw2.dynamics import HermiteBasis, SineBasis, solve_ode, solve_sde

EXACT = {"dtype": torch.float64}
BASES = [
    HermiteBasis(7, 1.5, **EXACT),
    SineBasis(6, 2.0, **EXACT),
    SineBasis((3, 4), (1.0, 2.0), **EXACT),
]


@pytest.mark.parametrize("basis", BASES)
def test_transforms_invert_each_other_and_modes_are_orthonormal(basis):
    coefficients = torch.randn(2, 3, basis.size, **EXACT)
    points = torch.cartesian_prod(*basis.grid)
    field = basis.to_field(coefficients)
    assert_close(field.flatten(2), basis.to_field(coefficients, points))
    assert_close(basis.to_coefficients(field), coefficients)
    assert_close(basis.to_coefficients(field.flatten(2), points), coefficients)
    assert_close(basis.multiplier(lambda x, *_: 1 + 0 * x), torch.eye(basis.size, **EXACT))


@pytest.mark.parametrize("basis", BASES)
def test_operators_match_finite_differences_of_the_field(basis):
    coefficients, h = torch.randn(basis.size, **EXACT), 1e-4

    def shifted(axis, by):
        shift = by * torch.eye(len(basis.grid), **EXACT)[axis]
        return basis.project(lambda *x: basis.to_field(coefficients, torch.stack(x, 1) + shift))

    curvature = 0
    for axis, gradient in enumerate(basis.gradient):
        ahead, behind = shifted(axis, h), shifted(axis, -h)
        assert_close(gradient @ coefficients, (ahead - behind) / (2 * h), rtol=1e-5, atol=1e-5)
        curvature += (ahead + behind - 2 * coefficients) / h**2
    assert_close(basis.laplacian @ coefficients, curvature, rtol=1e-4, atol=1e-4)


def test_parabolic_equation_on_the_line():
    basis, x, t = HermiteBasis(24, **EXACT), torch.linspace(-4, 4, 9, **EXACT), 2.0
    c1, c2 = torch.tensor([[0.5, 0.7], [1.5, 1.4]], **EXACT)

    def rhs(t, u, c1, c2):
        return c1 / c2**2 * (basis.laplacian @ u) + c1 / (c1 * t + 1) * u

    initial = basis.project(lambda x: x / 2 * torch.exp(-x * x / 2))
    found = solve_ode(rhs, initial, [0.0, t], args=(c1, c2), compiled=True)[:, 1]
    width = (1 + 2 * t * c1 / c2**2)[:, None]
    truth = (c1[:, None] * t + 1) * x / 2 * width**-1.5 * torch.exp(-x * x / (2 * width))
    assert_close(basis.to_field(found, x), truth, rtol=0, atol=1e-5)


def test_a_nonlinear_term_in_two_dimensions_traces():
    basis = SineBasis((3, 2), math.pi, **EXACT)

    def shape(x, y):
        return x.sin() * y.sin()

    cube = basis.project(lambda x, y: shape(x, y) ** 3)

    def rhs(t, u):  # forced so that the solution is exp(-2 t) shape(x, y)
        reaction = basis.to_coefficients(basis.to_field(u) ** 3)
        return basis.eigenvalues * u - reaction + torch.exp(-6 * t) * cube

    found = solve_ode(rhs, basis.project(shape), [0.0, 0.5], compiled=True)[1]
    truth = math.exp(-1) * shape(basis.grid[0][:, None], basis.grid[1])
    assert_close(basis.to_field(found), truth, rtol=0, atol=1e-5)


def test_stochastic_heat_equation_reaches_each_modes_stationary_variance():
    basis = SineBasis(8)
    terms = (lambda t, u: basis.laplacian @ u, lambda t, u: 1.0, torch.zeros(10_000, 8))
    u = solve_sde(*terms, [0.0, 1.0], dt=0.1, method="exponential")[:, 1]
    assert_close(u.var(0), 1 / (2 * (math.pi * torch.arange(1, 9)) ** 2), rtol=0.06, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HermiteBasis(0), "modes must be"),
        (lambda: SineBasis((2, 2, 2)), "one or two axes"),
        (lambda: SineBasis(3).to_field(torch.ones(4)), r"must end in shape \(3,\)"),
        (lambda: SineBasis(3).to_field(torch.ones(3), [2.0]), r"must lie in \[0, 1\]"),
        (lambda: SineBasis(3).to_coefficients(torch.ones(3), [0, 0.5, 1]), "only 1 of 3"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
