import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_localw2 import Trajectories, observe


@pytest.fixture(scope="session")
def line():
    """A model with one Normal site and known noise, so that its posteriors have a closed form."""

    def model(data):
        with pyro.plate("subjects", len(data)):
            slope = pyro.sample("slope", dist.Normal(0.0, 2.0))
            observe("y", dist.Normal(slope[..., None] * data.times, 0.3), data)

    return model


@pytest.fixture(scope="session")
def lines():
    """So many subjects of `line`, whose slopes are the quantiles of Normal(1, 0.5)."""

    def make(subjects):
        slopes = dist.Normal(1.0, 0.5).icdf((torch.arange(subjects) + 0.5) / subjects)
        times = torch.tensor([0.5, 1.0, 2.0])
        noise = torch.randn(subjects, 3, generator=torch.Generator().manual_seed(1))
        return Trajectories(times, (slopes[:, None] * times + 0.3 * noise)[..., None])

    return make
