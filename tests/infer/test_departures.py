"""Each departure from the published method, on a case that goes wrong without it."""

from functools import cache, partial
from unittest.mock import patch

import pytest
import torch

from benchmarks import ablation
from pyro_localw2.population.networks import Network

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SWITCHES = ablation.SWITCHES | {name: off for name, (off, *_) in ablation.SPECIAL.items()}
CASES = ablation.CASES | {case: measure for _, case, measure in ablation.SPECIAL.values()}
SIMULATED = {
    "time slices": "a covariate's effect",
    "neighbourhoods": "a covariate's effect",
    "projections": "two modes",
    "dual potentials": "a class's share",
    "sorted increments": "jump-diffusion",
}
REAL = {
    "the second simulation": "tumours",
    "each subject's own residuals": "tumours",
    "compression": "tumours",
    "the common grid": "tumours",
    "half whitening": "tumours",
    "paths": "Virkler",
    "weights of times": "Virkler",
    "clipping of paths": "Virkler",
    "odd subjects": "theophylline, one subject times 10",
}

# Above the default's error on other seeds too. A ratio alone would hold with both fits broken.
CEILINGS = {
    "a covariate's effect": 0.07,
    "two modes": 0.03,
    "a class's share": 0.04,
    "jump-diffusion": 0.1,
    "tumours": 0.2,
    "Virkler": 0.25,
    "theophylline, one subject times 10": 0.45,
}


@cache
def error(case, without="nothing"):
    short = partial(
        ablation.transport_fit, steps={"Virkler": None, "jump-diffusion": 400}.get(case, 120)
    )
    with SWITCHES[without](), patch.object(ablation, "transport_fit", short):
        return CASES[case](0)


def check(case, departure):
    """A seed alone can change an error by half."""
    assert error(case) < CEILINGS[case]
    assert error(case, departure) > 1.5 * error(case)


@pytest.mark.parametrize("departure", SIMULATED)
def test_a_simulated_study_is_fitted_worse_without(departure):
    check(SIMULATED[departure], departure)


@pytest.mark.parametrize("departure", REAL)
def test_a_real_study_is_fitted_worse_without(shared_data, departure):
    check(REAL[departure], departure)


def test_a_brake_gives_a_tail_an_end():
    network = Network(1, 0, [32])
    with torch.no_grad():
        network.unpack(network.weights.data)["right"].fill_(5)
        draws = network.rsample(torch.zeros(20_000, 0))[0]
    assert draws.max() < 1.4 and draws.min() < -3
