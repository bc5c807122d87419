"""Whatever a user writes is either compiled faithfully or sent to torchdiffeq with a notice."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from pyro_localw2.dynamics import UntracedWarning, solve_ode, solve_sde
from pyro_localw2.dynamics.ode import model

MATRIX = torch.tensor([[-1.0, 0.5, 0], [0, -2, 0.3], [0.1, 0, -0.4]], dtype=torch.float64)


def filled(t, y, k):
    d = torch.zeros_like(y)
    d[0] = -k * y[0]
    d[1:] = y[:2] - y[1:]
    d[2] += t
    return d


def filled_real_tensor(t, y, k):
    d = torch.zeros(3, dtype=y.dtype)
    d[0], d[2] = -k * y[1], y.sum()
    d[1] -= y[0]
    return d * 2


def in_place(t, y, k):
    d = (-y).mul_(k)
    d += y.flip(0)
    return d


FUNCTIONS = [
    filled,
    filled_real_tensor,
    in_place,
    lambda t, y, k: torch.cat([y[:1] * k, -y[1:]]) + y.roll(1) + y[[2, 0, 0]] + y[None, ..., 0],
    lambda t, y, k: MATRIX @ y * k + y @ MATRIX.T + torch.einsum("ij,j->i", MATRIX, y),
    lambda t, y, k: torch.where(y > 0.5, y.clamp(max=k), abs(y - 1)) + y.clamp(0.4, 0.8).relu(),
    lambda t, y, k: torch.sigmoid(k * y - 1) + F.softplus(y) + F.elu(y - 0.5) + y.tanh().erf(),
    lambda t, y, k: y**k + 2**y + y**-2 + y**0.5 + y**1.5 + k / y + y % 0.25 + y.rsqrt(),
    lambda t, y, k: (y * k).sin().exp() + y.log() * y.cos() + y.log1p() - y.expm1() + y.log10(),
    lambda t, y, k: y.tan() + y.asin() * y.acos() + y.atan2(k) + y.sinh() * y.cosh() + y.atan(),
    lambda t, y, k: y / y.sum() + y.prod() * y.mean(0) + y.norm() + y.cumsum(0) * y.max() * k,
    lambda t, y, k: torch.max(y, k) + torch.minimum(y, y[0] + 0.1) + (y > k).float() * ~(y < 0.4),
    lambda t, y, k: torch.outer(y, y).sum(-1) + F.pad(y.diff(), (1, 0)) * k.detach() + k,
    lambda t, y, k: (k * y[0], 1.0, y[1:2]),
    lambda t, y, k: y.new_zeros(len(y)) + torch.full_like(y, 0.3) * k + y.view(3, 1).T.squeeze(),
    lambda t, y, k: (
        torch.linalg.cross(y, MATRIX[0]) * np.float64(2) * k + y.type_as(MATRIX).clone()
    ),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_values_and_both_derivatives_match_torch(function):
    y = torch.tensor([0.3, 0.6, 0.9], dtype=torch.float64, requires_grad=True)
    k, weights = torch.tensor(0.7, dtype=torch.float64, requires_grad=True), torch.randn(3).double()
    parts = function(0 * k.detach(), y, k)
    truth = torch.cat([torch.as_tensor(part).reshape(-1) for part in parts])
    gradients = torch.autograd.grad(truth @ weights, (y, k))

    found = solve_ode(function, y, [0.0, 1e-8], args=(k,), compiled=True)[1]
    slope = (found - y) / 1e-8
    assert_close(slope, truth, rtol=1e-5, atol=1e-5)
    assert_close(torch.autograd.grad(slope @ weights, (y, k)), gradients, rtol=1e-4, atol=1e-4)
    # One Euler step of length 1 adds the function itself, and is differentiated in reverse.
    slope = solve_sde(function, None, y, [0.0, 1.0], args=(k,), dt=1.0, compiled=True)[1] - y
    assert_close(torch.autograd.grad(slope @ weights, (y, k)), gradients)


@pytest.mark.parametrize(
    ("rhs", "compiled"),
    [
        (lambda t, y, k: torch.tensor([-k * y[0]]), True),
        (lambda t, y, k: torch.tensor([-k * y[0]]), False),
        (lambda t, y, k: -np.exp(np.log(k)) * y, True),
        (lambda t, y, k: np.array([-k * y[0]]), True),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_constructs_that_drop_gradients_in_torch_keep_them(rhs, compiled):
    k = torch.tensor([0.5, 2.0], requires_grad=True)
    solve_ode(rhs, torch.ones(1), [0.0, 1.0], args=(k,), compiled=compiled)[:, 1].sum().backward()
    assert_close(k.grad, -(-k).exp(), rtol=1e-4, atol=0)


def test_changed_closures_take_effect_without_compiling_again():
    def end():
        return solve_ode(lambda t, y: -number * tensor * sign(y), torch.ones(1), [0.0, 1.0])[1, 0]

    number, tensor, sign = 1.0, torch.tensor(1.0), torch.abs
    end()
    before = model.find_model.cache_info().misses
    number = 2
    tensor.mul_(1.5)
    assert end().item() == pytest.approx(math.exp(-3), rel=1e-4)
    assert model.find_model.cache_info().misses == before
    sign = torch.square
    assert end().item() == pytest.approx(1 / 4, rel=1e-4)


def test_a_zero_of_a_captured_matrix_may_become_something_else():
    matrix = MATRIX.clone()
    for value in (0.0, 1.0):
        matrix[0, 2] = value
        found = solve_ode(lambda t, y: matrix @ y, torch.ones(3), [0.0, 1.0], compiled=True)[1]
        assert_close(found, matrix.matrix_exp().sum(1).float(), rtol=1e-4, atol=0)


def test_a_branch_not_taken_may_be_nan():
    def rhs(t, y, k):
        return torch.where(y > 2, k * torch.log(y - 2), -k * y)

    for adjoint in (False, True):
        k = torch.tensor(1.0, requires_grad=True)
        solve_ode(rhs, torch.ones(1), [0.0, 1.0], args=(k,), adjoint=adjoint)[1].sum().backward()
        assert k.grad.item() == pytest.approx(-math.exp(-1), rel=1e-4)


def test_a_python_branch_is_right_for_every_subject_and_noticed_once():
    def rhs(t, y, k):
        return -k * y if k > 1 else k * y

    k = torch.tensor([0.5, 2.0])
    with pytest.warns(UntracedWarning, match="rhs cannot be compiled, because it branches"):
        found = solve_ode(rhs, torch.ones(1), [0.0, 1.0], args=(k,))
    assert_close(found[:, 1, 0], torch.tensor([0.5, -2.0]).exp(), rtol=1e-4, atol=0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        solve_ode(rhs, torch.ones(1), [0.0, 1.0], args=(k,))
    with pytest.raises(ValueError, match="branches in Python"):
        solve_ode(rhs, torch.ones(1), [0.0, 1.0], args=(k,), compiled=True)


@pytest.mark.parametrize("compiled", [True, False])
def test_a_module_sees_one_subject_even_when_subjects_equal_states(compiled):
    class Field(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 3, bias=False, dtype=torch.float64)

        def forward(self, t, y):
            return self.layer(y)

    field, initial = Field(), torch.randn(3, 3, dtype=torch.float64)
    found = solve_ode(field, initial, [0.0, 1.0], compiled=compiled)[:, 1]
    truth = initial @ field.layer.weight.matrix_exp().T
    gradients = [torch.autograd.grad(y.square().sum(), field.layer.weight) for y in (found, truth)]
    assert_close((found, gradients[0]), (truth, gradients[1]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "activation", [torch.nn.Tanh(), torch.nn.LeakyReLU(0.2), torch.nn.GELU(), torch.nn.GELU("tanh")]
)
def test_a_small_float32_network_compiles_and_meets_a_float64_state(activation):
    network = torch.nn.Sequential(torch.nn.Linear(2, 5), activation, torch.nn.Linear(5, 2))
    initial, mixing = torch.randn(4, 2, dtype=torch.float64), torch.randn(2, 2)

    def solve(compiled):
        options = {"compiled": compiled, "rtol": 1e-9}  # a kink in the rates needs it
        path = solve_ode(lambda t, y: mixing @ network(y), initial, [0, 1.0], **options)
        return path, torch.autograd.grad(path.square().sum(), list(network.parameters()))

    assert_close(solve(True), solve(False), rtol=5e-3, atol=5e-3)


def test_a_large_network_says_why_it_is_not_compiled():
    layer = torch.nn.Linear(30, 30)
    with pytest.warns(UntracedWarning, match="more than 500 weights"):
        solve_ode(lambda t, y: layer(y), torch.ones(30), [0.0, 0.1])


def test_a_python_number_that_would_lose_its_gradient_is_refused():
    k = torch.tensor(1.0, requires_grad=True)
    for rhs in (
        lambda t, y, k: -math.exp(k) * y,
        lambda t, y, _: -math.exp(k) * y,
        lambda t, y, _: -k.item() * y,
    ):
        with pytest.raises(ValueError, match="drop its gradient"):
            solve_ode(rhs, torch.ones(1), [0.0, 1.0], args=(k,))


@pytest.mark.filterwarnings("ignore::pyro_localw2.dynamics.UntracedWarning")
def test_times_that_need_a_gradient_get_one():
    times = torch.tensor([0.5, 1.0], dtype=torch.float64, requires_grad=True)
    solve_ode(lambda t, y: -y, torch.ones(1).double(), times, t0=0.0).sum().backward()
    assert_close(times.grad, -(-times).exp(), rtol=1e-3, atol=0)


def test_a_mistake_in_the_function_is_raised_as_itself():
    with pytest.raises(IndexError):
        solve_ode(lambda t, y: y[5], torch.ones(1), [0.0, 1.0])
