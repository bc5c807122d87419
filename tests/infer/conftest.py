"""A model with a closed form: y = a + b t, with noise."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw

TIMES = torch.linspace(0, 2, 5)


def line_model(data):
    noise = pyro.sample("noise", dist.LogNormal(-1.5, 0.7))
    with pyro.plate("subjects", len(data)):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        b = pyro.sample("b", dist.LogNormal(0.0, 0.5))
        mean = a[..., None] + b[..., None] * data.times
        lw.observe("y", dist.Normal(mean, noise[..., None]), data)


def line_data(subjects=120, seed=0):
    random = torch.Generator().manual_seed(seed)
    z = torch.randn(2, subjects, generator=random)
    own = {"a": 1 + 0.4 * z[0], "b": 1.5 * (0.12 * z[0] + 0.16 * z[1]).exp()}
    noise = 0.1 * torch.randn(subjects, len(TIMES), generator=random)
    values = own["a"][:, None] + own["b"][:, None] * TIMES + noise
    return lw.Trajectories(TIMES, values[..., None]), own


@pytest.fixture(scope="session")
def model():
    return line_model


@pytest.fixture(scope="session")
def make_data():
    return line_data


@pytest.fixture(scope="session")
def data():
    return line_data()[0]


@pytest.fixture(scope="session")
def own():
    return line_data()[1]


@pytest.fixture(scope="session")
def fitted(data):
    return lw.fit(line_model, data, seed=0, progress=False)


@pytest.fixture(scope="session")
def quick():
    def fit(model, *args, steps=200, **options):
        return lw.fit(model, *args, steps=steps, **{"seed": 0, "progress": False, **options})

    return fit


@pytest.fixture(scope="session")
def recovered(own):
    """Assert that draws have the means and SDs of the subjects' own parameters."""

    def check(draws, own=own, tolerance=0.2):
        for name, values in own.items():
            assert abs(draws[name].mean() - values.mean()) < tolerance * values.std(), name
            assert float(draws[name].std()) == pytest.approx(float(values.std()), rel=tolerance)

    return check
