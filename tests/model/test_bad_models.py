import math

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw

Y = torch.linspace(0, 1, 18).view(6, 3)
NORMAL = dist.Normal(0.0, 1.0)


def step(model, *args, **options):
    return lw.LocalW2Loss(**options).loss_and_grads(model, lw.AutoSNN(model), *args)


def simple(y, family=lambda x: dist.Normal(x[..., None].expand(*x.shape, 3), 1.0).to_event(1)):
    with pyro.plate("subjects", 6):
        pyro.sample("y", family(pyro.sample("x", NORMAL)), obs=y)


def test_no_observed_site():
    with pytest.raises(ValueError, match="no observed site"):
        step(simple, None)


def test_deterministic_and_factor_sites_are_no_observations():
    def model(y):
        simple(y)
        pyro.deterministic("note", torch.ones(()))
        pyro.factor("penalty", torch.ones(()))

    with pytest.raises(ValueError, match="no observed site"):
        step(model, None)
    with pytest.warns(UserWarning, match=r"Transport ignores the factors \['penalty'\]"):
        step(model, Y)


def test_no_subject_plate():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("x", NORMAL), 1.0), obs=y)

    with pytest.raises(ValueError, match="'y' is not inside a subject plate"):
        step(model, Y)


def test_a_sequential_plate():
    def model(y):
        for i in pyro.plate("subjects", 6):
            pyro.sample(f"y{i}", dist.Normal(pyro.sample(f"x{i}", NORMAL), 1.0), obs=y[i, 0])

    with pytest.raises(ValueError, match="sequential plate 'subjects'"):
        step(model, Y)


def test_an_ambiguous_layout_is_refused_until_the_plate_is_named():
    def model(y):
        subjects = pyro.plate("subjects", 6, dim=-2)
        with subjects:
            x = pyro.sample("x", NORMAL)
        with pyro.plate("time", 3, dim=-1), subjects:
            pyro.sample("y", dist.Normal(x, 1.0), obs=y)

    with pytest.raises(ValueError, match="plate='subjects'"):
        step(model, Y)
    assert lw.AutoSNN(model, plate="subjects")(Y)["x"].shape == (6, 1)


def test_shapes_that_would_broadcast():
    with pytest.raises(ValueError, match=r"'y' observes values of shape \(6, 1\).*\(6,\)"):
        step(simple, Y[:, :1], lambda x: dist.Normal(x, 1.0))


def test_observe_names_a_wrong_shape_or_channel():
    data = lw.Trajectories([0, 1, 2], Y[..., None])
    with pytest.raises(ValueError, match=r"observe\('y'\).*must end in \(6, 3, 1\)"):
        lw.observe("y", dist.Normal(torch.zeros(6, 3, 2), 1.0), data)
    with pytest.raises(ValueError, match="channel='z'"):
        lw.observe("y", dist.Normal(Y, 1.0), data, channel="z")


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_an_unmasked_value_that_is_not_finite(bad):
    y = Y.clone()
    y[4, 2] = bad
    with pytest.raises(ValueError, match="site 'y' for subject 4 at index 2"):
        step(simple, y)


def test_obs_mask_adds_no_parameter():
    def model(y):
        with pyro.plate("subjects", 6):
            x = pyro.sample("x", NORMAL)
            pyro.sample("y", dist.Normal(x, 1.0), obs=y, obs_mask=y > 0)

    with pytest.warns(UserWarning, match="1 subject.* no measurements.*: 0"):
        assert list(lw.fit(model, Y[:, 0], steps=2, progress=False).sample(1)) == ["x"]


def test_times_and_context_are_checked():
    with pytest.raises(ValueError, match="times must be finite and never decrease"):
        step(simple, Y, times=torch.tensor([0.0, 2.0, 1.0]))
    with pytest.raises(ValueError, match=r"times has shape \(2,\)"):
        step(simple, Y, times=torch.arange(2.0))
    with pytest.raises(ValueError, match=r"context must .* 6 subjects"):
        step(simple, Y, context=torch.arange(5.0))


def test_a_single_subject(model, data):
    with pytest.raises(ValueError, match=r"1 subject.*spread between subjects cannot be learned"):
        step(model, data[:1])


def test_a_site_with_no_gradient_is_named():
    def model(y):
        with pyro.plate("subjects", 6):
            x, lag = pyro.sample("x", NORMAL), pyro.sample("lag", NORMAL)
            pyro.sample("y", dist.Normal(x + 0 * lag, 1.0), obs=y)

    with pytest.warns(UserWarning, match=r"No gradient reaches \['lag'\]"):
        step(model, Y[:, 0])


def test_proportional_noise_on_zero_suggests_a_floor():
    def model(data):
        with pyro.plate("subjects", 6):
            mean = pyro.sample("x", dist.LogNormal(0.0, 1.0))[..., None] * data.times
            lw.observe("y", dist.Normal(mean, 0.1 * mean), data)

    with pytest.raises(ValueError, match=r"subject 0 at time 0 .* noise floor"):
        step(model, lw.Trajectories([0, 1, 2], Y[..., None] + 1))


def test_a_guide_refuses_another_model(fitted, data):
    def other(data):
        with pyro.plate("subjects", len(data)):
            a = pyro.sample("a", NORMAL)
            lw.observe("y", dist.Normal(a[..., None] * data.times, 1.0), data)

    with pytest.raises(ValueError, match=r"no site \['noise', 'b'\]"):
        lw.LocalW2Loss().loss(other, fitted.guide, data)
