import math

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_localw2 as lw

pytestmark = pytest.mark.filterwarnings("ignore:The fitted population does not reproduce")


def normal_scores(n):
    return dist.Normal(0.0, 1.0).icdf((torch.arange(n) + 0.5) / n)


def sum_only(y, first, second):
    with pyro.plate("subjects", len(y)):
        pyro.sample("y", dist.Delta(pyro.sample("a", first) + pyro.sample("b", second)), obs=y)


def difference(quick, y, first, second, **options):
    guide = lw.AutoParticles(sum_only, particles=256, **options)
    draws = quick(
        sum_only,
        y,
        first,
        second,
        guide=guide,
        steps=None if options.get("entropy", 0) > 0.1 else 600,
    ).sample(20_000)
    assert lw.scaled_error(y, draws["a"] + draws["b"]) < 0.15
    return draws["a"] - draws["b"]


def test_a_second_moment_picks_the_least_norm_solution(quick):
    priors = dist.Normal(1.0, 1.0), dist.Normal(-1.0, 1.0)
    assert difference(quick, 1 + normal_scores(200), *priors, moment=0.15).abs().mean() < 0.1


def test_entropy_with_a_moment_gives_the_gibbs_law(quick):
    # The density is exp(-moment (a² + b²) / entropy), so a - b has variance entropy / moment.
    priors = dist.Normal(1.0, 1.0), dist.Normal(-1.0, 1.0)
    gap = difference(quick, 1 + normal_scores(200), *priors, moment=0.15, entropy=0.075)
    assert (float(gap.mean()), float(gap.std())) == pytest.approx((0, 0.5**0.5), abs=0.13)


def test_entropy_spreads_mass_evenly_over_equivalent_parameters(quick):
    y = 1 + 0.1 * normal_scores(200)
    gap = difference(quick, y, dist.Beta(5.0, 2.0), dist.Beta(2.0, 5.0), entropy=0.25)
    even = (1 - (y - 1).abs()).repeat(100) * (2 * torch.rand(20_000) - 1)
    assert lw.scaled_error(even, gap) < 0.08


@pytest.mark.parametrize(
    ("loss", "mean"),
    [
        (lw.LocalW2Loss, 0.5),
        (lambda: lw.LocalW2Loss.published(math.inf), 0.5),
        (lw.LocalKLLoss, 0.0),
    ],
    ids=["w2", "published", "kl"],
)
def test_out_of_reach_data_is_projected_by_w2_and_left_out_by_kl(loss, mean, quick):
    # The model reaches only the diagonal. Half the data lies on it, around 0, and half off it.
    on = 0.5 * normal_scores(100)[:, None].expand(-1, 2)
    y = torch.cat([on, on + torch.tensor([2.5, -0.5])])[:, None]

    def diagonal(y):
        with pyro.plate("subjects", len(y)):
            x = pyro.sample("x", dist.Normal(0.5, 1.0))
            pyro.sample("y", dist.Delta(torch.stack([x, x], -1)[..., None, :], event_dim=2), obs=y)

    draws = quick(diagonal, y, guide=lw.AutoParticles(diagonal), loss=loss(), steps=300).sample(
        9000
    )
    assert float(draws["x"].mean()) == pytest.approx(mean, abs=0.12)
    assert float(draws["x"].std()) == pytest.approx(math.hypot(0.5, mean), rel=0.15)


def test_reweighting_moves_mass_where_no_gradient_leads(quick):
    def plateaus(y):
        with pyro.plate("subjects", len(y)):
            x = pyro.sample("x", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(x.sign() + 1e-3 * x, 0.1), obs=y)

    y = torch.where(torch.arange(200) < 160, 1.0, -1.0) + 0.1 * torch.randn(200)
    guide = lw.AutoParticles(plateaus, step=0.0)
    share = (quick(plateaus, y, guide=guide).sample(9000)["x"] > 0).float().mean()
    assert float(share) == pytest.approx(0.8, abs=0.05)


def test_independent_runs_pool(quick):
    priors = dist.Normal(0.0, 1.0), dist.Normal(0.0, 0.01)
    runs = [
        quick(sum_only, 0.1 * normal_scores(50) + shift, *priors, guide=lw.AutoParticles(sum_only))
        for shift in (-1, 1)
    ]
    pooled = lw.AutoParticles.pool([run.guide for run in runs])
    assert pooled.quantiles([0.25, 0.75])["a"].tolist() == pytest.approx([-1, 1], abs=0.08)
    assert float(runs[0].guide.median()["a"]) == pytest.approx(-1, abs=0.08)
