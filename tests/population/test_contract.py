"""What every population can do: draw with a gradient, give its density, and be restored."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_localw2.model.sites import Site
from pyro_localw2.population.covariates import Encoding
from pyro_localw2.population.population import Population
from pyro_localw2.population.shapes import Form, Shape

POSITIVE = {"kind": "greater_than", "bounds": [0.0]}
SITES = [Site(name, [], [-1], 0, POSITIVE, [], [0.5], [0.3]) for name in "ab"]
PARTICLES = dict.fromkeys(("step", "momentum", "entropy", "moment", "reweight"), 0.1)
KINDS = {
    "network": ({"kind": "network", "hidden": [8]}, None),
    "Gaussian network": ({"kind": "network", "hidden": []}, None),
    "particles": ({"kind": "particles", "particles": 3000, **PARTICLES}, None),
    **{
        str(form): ({"kind": "network", "hidden": []}, form)
        for form in (Form(), Form(True), Form(True, skewed=True), Form(True, components=3))
    },
}


def make(kind):
    options, form = KINDS[kind]
    population = Population(SITES, Encoding({}), options)
    population.set_shape(form and Shape(2, 0, form))
    for weight in population.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return population.double()


@pytest.mark.parametrize("kind", KINDS)
def test_draws_carry_a_gradient_and_survive_a_description(kind):
    population = make(kind)
    draw = population.rsample(50)
    assert [(x.shape, bool(x.min() > 0)) for x in draw.values.values()] == [((50,), True)] * 2
    leaves = [x for x in (*population.parameters(), *population.buffers()) if x.requires_grad]
    assert torch.autograd.grad(draw.values["a"].sum(), leaves[0])[0].any()
    twin = Population.restore(population.describe())
    twin.load_state_dict(population.state_dict())
    samples = [torch.manual_seed(1) and each.sample(9)["b"] for each in (population, twin)]
    assert torch.equal(*samples)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_density_is_that_of_the_draws(kind):
    population = make(kind)
    axis = torch.linspace(-14, 14, 281).double()
    grid, draws = torch.cartesian_prod(axis, axis), population.standard(40_000).points
    mass = population.log_prob(grid).exp() * 0.01
    assert mass.sum() == pytest.approx(1, abs=0.01)
    for corner in torch.tensor([[0.05, 0.05], [-0.95, 0.55], [1.05, -0.45]]):
        share = float((draws < corner).all(1).double().mean())
        assert mass[(grid < corner).all(1)].sum() == pytest.approx(share, abs=0.015)


@given(st.floats(-1.5, 1.5), st.floats(-0.7, 1.5))
def test_a_skewed_density_is_the_change_of_variables_of_its_bend(skew, log_tail):
    shape = Shape(1, 0, Form(skewed=True)).double()
    weights = shape.unpack(shape.weights.data)
    weights["skew"][0], weights["log_tail"][0] = skew, log_tail
    density = shape.density(torch.zeros(1, 0), shape.weights.data[None])
    normal = torch.linspace(-2.5, 2.5, 11).double().view(1, -1, 1).requires_grad_()
    bent = density.bend(normal)
    slope = torch.autograd.grad(bent.sum(), normal)[0][..., 0]
    torch.testing.assert_close(density.log_prob(bent), density.base.log_prob(normal) - slope.log())
