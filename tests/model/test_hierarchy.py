import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw

TIMES = torch.linspace(0.2, 2, 5)


@pytest.fixture(scope="module")
def study():
    random = torch.Generator().manual_seed(0)
    k = (0.4 + 0.25 * torch.randn(150, generator=random)).exp()
    return k, torch.exp(-k * TIMES[:, None]) + 0.005 * torch.randn(5, 150, generator=random)


def hierarchical(y, centred, covariate=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    tau = pyro.sample("tau", dist.HalfNormal(1.0))
    if covariate is not None:
        mu = mu + pyro.param("effect", torch.tensor(0.0)) * covariate
    with pyro.plate("subjects", y.shape[1], dim=-1):
        if centred:
            k = pyro.sample("k", dist.LogNormal(mu, tau))
        else:
            eta = pyro.sample("eta", dist.Normal(0.0, 1.0))
            k = pyro.deterministic("k", torch.exp(mu + tau * eta))
        with pyro.plate("time", len(TIMES), dim=-2):
            pyro.sample("y", dist.Normal(torch.exp(-k * TIMES[:, None]), 0.005), obs=y)


@pytest.mark.parametrize(
    ("centred", "keep_prior"), [(True, []), (True, ["k"]), (False, ["eta"])], ids=str
)
def test_hyperparameters_describe_the_population(study, quick, centred, keep_prior):
    k, y = study
    guide = lw.AutoSNN(hierarchical, keep_prior=keep_prior)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        draws = quick(hierarchical, y, centred, guide=guide, steps=300).sample(5000)
    assert lw.scaled_error(k, draws["k"]) < 0.03
    assert float(draws["mu"][0]) == pytest.approx(float(k.log().mean()), abs=0.03)
    assert float(draws["tau"][0]) == pytest.approx(float(k.log().std()), rel=0.12)


def test_a_model_can_mark_the_sites_that_keep_their_prior(study):
    marked = pyro.poutine.infer_config(
        hierarchical, lambda site: {"keep_prior": site["name"] == "eta"}
    )
    assert set(lw.AutoSNN(marked)(study[1], False)) == {"mu", "tau"}
    assert set(lw.AutoSNN(hierarchical)(study[1], False)) == {"mu", "tau", "eta"}


def test_a_non_centred_model_reports_what_is_identified(study, quick):
    k, y = study
    with pytest.warns(UserWarning, match=r"\['mu', 'tau'\] are not identified"):
        draws = quick(hierarchical, y, False, steps=300).sample(5000)
    assert lw.scaled_error(k, draws["k"]) < 0.03
    assert torch.allclose(draws["k"], torch.exp(draws["mu"] + draws["tau"] * draws["eta"]))


def test_a_prior_with_a_covariate_has_its_eta_learned_or_else_is_kept(study):
    guide = lw.AutoSNN(hierarchical)
    assert set(guide(study[1], True, torch.randn(150))) == {"mu", "tau", "k"}
    assert set(guide.median()) == {"mu", "tau", "eta(k)"}

    def model(x, y):
        with pyro.plate("subjects", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("k", dist.Gamma(2.0, x)), 1.0), obs=y)

    assert lw.AutoSNN(model)(1 + torch.rand(9), torch.rand(9)) == {}


def test_a_support_that_depends_on_a_site_is_refused():
    def model(y):
        top = pyro.sample("top", dist.LogNormal(0.0, 1.0))
        with pyro.plate("subjects", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("x", dist.Uniform(0.0, top)), 1.0), obs=y)

    with pytest.raises(ValueError, match="support of site 'x' depends"):
        lw.AutoSNN(model)(torch.rand(9))


def test_a_derived_site_that_holds_a_covariate_is_not_kept(quick):
    weight = 50 + 40 * torch.rand(30)

    def model(y):
        with pyro.plate("subjects", len(y)):
            x = pyro.sample("x", dist.LogNormal(0.0, 0.3))
            pyro.deterministic("half_life", 0.69 / x)
            pyro.sample("y", dist.Normal(pyro.deterministic("dose", x * weight), 1.0), obs=y)

    assert list(quick(model, weight * (0.3 * torch.randn(30)).exp(), steps=5).sample(1)) == [
        "x",
        "half_life",
    ]
