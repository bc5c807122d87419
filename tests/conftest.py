from pathlib import Path

import matplotlib
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import settings

import pyro_localw2 as lw
from pyro_localw2.settings import SETTINGS

matplotlib.use("Agg")
torch.set_num_threads(1)
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def fresh_pyro():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not in ../shared/data")
    return folder


@pytest.fixture
def setting(monkeypatch):
    """Change a value of the frozen record for one test."""
    return lambda name, value: monkeypatch.setitem(vars(SETTINGS), name, value)


# A model with a closed form: y = a + b t, with noise.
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
    """A short fit, by transport alone unless it is told otherwise."""

    def fit(model, *args, steps=200, **options):
        defaults = {"seed": 0, "progress": False, "refine": False}
        return lw.fit(model, *args, steps=steps, **defaults | options)

    return fit


@pytest.fixture(scope="session")
def recovered(own):
    """Assert that draws have the means and SDs of the subjects' own parameters."""

    def check(draws, own=own, tolerance=0.2):
        for name, values in own.items():
            assert abs(draws[name].mean() - values.mean()) < tolerance * values.std(), name
            assert float(draws[name].std()) == pytest.approx(float(values.std()), rel=tolerance)

    return check
