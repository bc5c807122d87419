import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw


def test_a_frequency_with_a_vague_prior_is_found_among_its_many_maxima():
    def model(data):
        frequency = pyro.sample("frequency", dist.LogNormal(0.0, 2.5))[..., None]
        level = torch.sin(frequency * data.times.expand(len(data), -1))
        with pyro.plate("subjects", len(data)):
            lw.observe("y", dist.Normal(level[..., None], 0.1), data)

    times = (6 * torch.rand(30, generator=torch.manual_seed(0))).sort().values
    data = lw.Trajectories(times, torch.sin(7.3 * times)[None, :, None])
    fit = lw.fit(model, data, seed=0, progress=False)
    assert fit.estimates()["estimate"].item() == pytest.approx(7.3, 1e-3)
