"""The compiled form of a model against SciPy, and against the model where it has none."""

import math
from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_localw2 as lw
from pyro_localw2.infer.refining.stage import joint_of
from pyro_localw2.likelihood.terms import Broad
from pyro_localw2.model.bound import bind
from pyro_localw2.model.subjects import Subjects
from pyro_localw2.population.learned import source_of


def study(subjects=6, times=4, **more):
    random = torch.Generator().manual_seed(0)
    clock = torch.rand(subjects, times, generator=random).cumsum(1)
    values = 0.3 + torch.rand(subjects, times, 1, generator=random)
    values[1, 2] = math.nan
    covariates = {"size": torch.linspace(0.5, 2, subjects), "arm": torch.arange(subjects) % 2.0}
    doses = lw.Doses(times=[0.0, 0.7], amounts=torch.arange(1.0, subjects + 1)[:, None] / 4)
    return lw.Trajectories(clock, values, covariates=covariates, doses=doses, **more)


def model_of(predict, noise=dist.Normal):
    def model(data):
        sd = pyro.sample("sd", dist.LogNormal(-1.0, 0.5))
        effect = pyro.param("effect", torch.tensor([0.1, -0.2]))
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.LogNormal(0.0, 0.5))
            lw.observe("y", noise(predict(data, k, effect), sd[..., None]), data)

    return model


def solved(data, k, effect):
    k = k * data.covariates["size"] ** effect[0] * effect[data.covariates["arm"].long()].exp()
    amount = lw.solve_ode(lambda t, y, k: -k * y, [0.0], data.times, args=(k,), doses=data.doses)
    return amount[..., 0]


def closed(data, k, effect):
    return torch.exp(effect.sum() - k[..., None] * data.times)


def joint_for(model, data):
    guide = lw.AutoSNN(model)
    guide(data)
    values = source_of([guide.population], data)
    return joint_of(
        bind(model, Subjects.among((data,)), {}, "subjects", *values), [guide.population]
    )


def readings(joint, units, described=True):
    """By whichever way the joint has chosen, and by running the model."""
    random = np.random.default_rng(1)
    points = 1.5 * random.standard_normal((len(units), 5, 1))
    shared = joint.shared.read() + random.standard_normal(3) / 3
    both = joint, replace(joint, kernels=[])
    found = [x.read(np.array(units), points, shared, described) for x in both]
    return [x | {"gap": x["gap"] * x["weight"]} if described else x for x in found]


def test_the_density_is_scipys():
    data = study(lower=0.5)
    joint = joint_for(model_of(solved), data)
    point = np.linspace(-1, 1, 6)[:, None, None]
    found = joint.density(np.arange(6), point, joint.shared.read())[:, 0]
    size, arm = (data.covariates[name].numpy() for name in ("size", "arm"))
    loc, scale = (
        x.double().numpy() for x in (joint.populations[0].loc, joint.populations[0].scale)
    )
    k = np.exp(loc[0] + scale[0] * point.ravel() + 0.1 - 0.3 * arm) * size**0.1
    since = data.times.numpy()[..., None] - [0.0, 0.7]
    level = (np.exp(-k[:, None, None] * since) * (since >= 0)).sum(2) * np.arange(1, 7)[:, None] / 4
    noise, values = stats.norm(level, math.exp(loc[1])), data.values[..., 0].numpy()
    terms = np.where(values <= 0.5, noise.logcdf(0.5), noise.logpdf(values))
    assert joint.route == "native code"
    np.testing.assert_allclose(found, np.where(data.mask[..., 0], terms, 0).sum(1), 1e-5)


def graded(x, sd):
    return dist.OrderedLogistic(x, torch.stack([sd, 2 * sd], -1))


def whole(data):
    return data.replace(values=(data.values > 0.7) * 1.0 + 0 * data.values)


def by_visit(data, k, effect):
    return k[..., None] + torch.cat([effect, 2 * effect])


def by_design(data, k, effect):
    design = torch.stack([data.covariates["size"], data.covariates["arm"]], -1)
    return closed(data, k * (design @ effect).exp(), effect)


MODELS = pytest.mark.parametrize(
    ("predict", "noise", "data"),
    [
        (solved, dist.Normal, study(lower=0.5)),
        (solved, lambda x, sd: dist.StudentT(4.0, x, sd / 9), study(5, 5, lower=0.5)),
        (closed, lambda x, sd: dist.LogNormal(x.log(), sd / 9), study()),
        (closed, lambda x, sd: dist.Bernoulli(logits=x - sd), whole(study())),
        (closed, graded, whole(study())),
        (by_visit, dist.Normal, study()),
        (by_design, dist.Normal, study()),
    ],
)


@pytest.mark.parametrize("broad", [Broad(), Broad(0.01, 4.0)])
@MODELS
def test_any_subjects_read_as_the_model_does(predict, noise, data, broad):
    joint = replace(joint_for(model_of(predict, noise), data), broad=broad)
    assert joint.route == "native code"
    for described in (False, True):
        torch.testing.assert_close(*readings(joint, [3, 1, 1, 0], described), rtol=1e-3, atol=1e-3)


@MODELS
def test_the_gradient_is_that_of_differences_and_of_autograd(predict, noise, data):
    joint, units, used = joint_for(model_of(predict, noise), data), np.arange(5), np.arange(3)
    given = units, np.random.default_rng(0).standard_normal((5, 2, 1)), joint.shared.read()
    exact, plain = (x.scored(*given, used)[1] for x in (joint, replace(joint, kernels=[])))
    np.testing.assert_allclose(exact, plain, rtol=5e-3, atol=5e-3 * abs(exact).mean())
    pulled = joint.runner.gradient(*given, Broad(), np.ones((5, 2)))
    np.testing.assert_allclose(exact.sum((0, 1)), pulled, rtol=2e-3, atol=1e-4)


def captured(data, k, effect):
    return lw.solve_ode(lambda t, y: -effect[0] * y, k[..., None], data.times, t0=0.0)[..., 0]


def written_into(data, k, effect):
    level = closed(data, k, effect)
    level[..., 0] = level[..., 0] * 2
    return level


@pytest.mark.parametrize(
    "predict",
    [
        written_into,
        lambda data, k, effect: closed(data, k, effect).cumsum(-1),
        lambda data, k, effect: closed(data, k, effect).flip(-1),
        lambda data, k, effect: closed(data, k, effect) / closed(data, k, effect)[..., :1],
        lambda data, k, effect: closed(data, k, effect) * (2 if effect[0] > 0.45 else 1),
        lambda data, k, effect: closed(data, k, effect) * math.exp(effect[0].item()),
        lambda data, k, effect: closed(data, k, effect).mT,
        lambda data, k, effect: closed(data, k, effect) * k[..., None, :],
        captured,
    ],
)
def test_what_has_no_compiled_form_is_run_as_it_is(predict):
    joint = joint_for(model_of(predict), data := study(5, 5))
    assert not joint.kernels and joint.route.startswith("torch, since the model cannot be recorded")
    points, population = np.linspace(-1, 1, 10).reshape(5, 2, 1), joint.populations[0]
    found = joint.density(np.arange(5), points, joint.shared.read())
    for own, point in zip(found.T, torch.tensor(points[..., 0].T).float(), strict=True):
        k = (population.loc[0] + population.scale[0] * point).exp()
        noise = stats.norm(predict(data, k, torch.tensor([0.1, -0.2])), population.loc[1].exp())
        np.testing.assert_allclose(own, np.nansum(noise.logpdf(data.values[..., 0]), 1), 1e-4)


def test_a_failed_solve_has_no_likelihood():
    def blowing_up(data, k, effect):
        return lw.solve_ode(lambda t, y, k: k * y * y, [0.2], data.times, args=(k,), t0=0.0)[..., 0]

    joint = joint_for(model_of(blowing_up), study())
    points = np.tile([[0.0], [9.0]], (6, 1, 1))
    found = joint.density(np.arange(6), points, joint.shared.read())
    assert joint.kernels and np.isfinite(found[:, 0]).all() and (found[:, 1] == -math.inf).all()
