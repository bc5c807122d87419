import math

import numpy as np
import pytest
import torch
from pyro import poutine
from scipy.integrate import solve_ivp

import pyro_localw2 as lw
from pyro_localw2 import problems
from pyro_localw2.problems import demo

NAMES = [name for name in problems.__all__ if name.islower()]
pytestmark = pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")


@pytest.mark.parametrize("name", NAMES)
def test_data_is_seeded_and_the_prior_is_not_the_truth(name):
    problem = getattr(problems, name)()
    (data, own), (again, _), (other, _) = (problem.generate(seed, 40) for seed in (0, 0, 1))
    assert torch.equal(data.values, again.values)
    assert not torch.equal(data.values, other.values)
    guide = lw.AutoSNN(problem.model)
    guide(data)
    start, truth = guide.population.sample(5000), problem.truth()
    assert all(lw.scaled_error(truth[site], start[site]) > 0.3 for site in own)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "stochastic_heat"])
def test_the_published_recipe_trains(name):
    problem = getattr(problems, name)()
    data, _ = problem.generate(0, 120)
    options = problem.published.arguments(problem.model) | {"steps": 2}
    result = lw.fit(problem.model, data, seed=0, progress=False, **options)
    assert all(0 < loss < math.inf for loss in result.losses)


def test_lotka_volterra_against_scipy():
    data, own = problems.lotka_volterra().generate(0, 2)
    c = float(own["c"][1])

    def rates(t, z):
        return 2 * z[0] - c * z[0] * z[1], c * z[0] * z[1] / 4 - 2 * z[1]

    exact = solve_ivp(rates, (0, 8), data.initial[1], t_eval=data.times, rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(data.values[1], exact.y.T, rtol=2e-4)


def test_the_parabolic_pde_against_its_closed_form():
    data, own = problems.parabolic_pde(initial_sd=0.0, modes=30).generate(0, 3)
    c1, c2, x = own["c1"][:, None], own["c2"][:, None], torch.linspace(-3, 3, 13)
    variance = 1 + 2 * c1 / c2**2 * 2
    exact = (2 * c1 + 1) * x / 2 * variance**-1.5 * torch.exp(-x * x / (2 * variance))
    field = lw.HermiteBasis(30).to_field(data.values[:, -1], x)
    torch.testing.assert_close(field, exact, atol=1e-3, rtol=0)


def test_the_ocular_model_conserves_antibody_but_for_clearance():
    problem = problems.ocular()
    fine = lw.Trajectories(torch.linspace(0, 2, 2001), initial=torch.ones(1, 8))
    own = problem.truth(1)
    states = poutine.condition(problem.model, own)(fine)[0]
    vitreous, aqueous = states.view(-1, 2, 4).unbind(1)
    antibody = torch.tensor([0.0, 1.0, 1.0, 2.0])
    held = 2.05 * vitreous @ antibody + 0.105 * aqueous @ antibody
    cleared = own["clearance"] * torch.trapezoid(aqueous @ antibody, fine.times)
    assert float(held[-1] + cleared) == pytest.approx(float(held[0]), rel=1e-3)


def test_stochastic_problems_have_their_exact_means():
    prices = problems.jump_diffusion().generate(0, 40_000)[0].values
    assert float(prices[:, -1].mean()) == pytest.approx(2.1, abs=0.03)
    heat, own = problems.stochastic_heat().generate(0, 5000)
    decay = torch.exp(-(math.pi**2) * own["diffusivity"]).mean().item()
    assert float(heat.values[:, -1, 0].mean() / heat.values[0, 0, 0]) == pytest.approx(
        decay, rel=0.02
    )


def test_the_demo_finds_both_modes_and_saves_a_picture(tmp_path, capsys):
    demo.main(tmp_path / "demo.png")
    error = capsys.readouterr().out.split("against these subjects: ")[1].split()[0]
    assert float(error) < 0.02
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
