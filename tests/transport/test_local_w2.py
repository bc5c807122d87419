import math
from functools import partial

import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from pyro_localw2.transport.neighbourhoods import check_radius, find_neighbourhoods
from pyro_localw2.transport.published import local_w2
from pyro_localw2.transport.sinkhorn import Sinkhorn


def problem(subjects=12, times=3, channels=2):
    observed, simulated = torch.randn(2, subjects, times, channels, dtype=torch.float64)
    return observed, 0.7 * simulated + 0.5, torch.rand(subjects, 2, dtype=torch.float64)


def squared_distances(x, y):
    return (x[:, None] - y).square().sum(2)


def emd2(x, y):
    uniform = x.new_full((len(x),), 1 / len(x))
    return ot.emd2(uniform, uniform, squared_distances(x, y))


def loop(observed, simulated, context, radius, mask=None, distance=emd2):
    """The definition, one neighbourhood at a time."""
    mask = torch.ones_like(observed, dtype=torch.bool) if mask is None else mask
    near, means = torch.from_numpy(cdist(context, context) <= radius), []
    for x, y, measured in zip(observed.unbind(1), simulated.unbind(1), mask.unbind(1), strict=True):
        terms = []
        for j in measured.any(1).nonzero()[:, 0]:
            members = near[j] & (measured == measured[j]).all(1)
            terms.append(distance(x[members][:, measured[j]], y[members][:, measured[j]]))
        if terms:
            means.append(torch.stack(terms).mean())
    return torch.stack(means).mean()


def with_gradients(loss, observed, simulated, *args, **options):
    inputs = observed.clone().requires_grad_(), simulated.clone().requires_grad_()
    value = loss(*inputs, *args, **options)
    return value, *torch.autograd.grad(3 * value, inputs)


def assert_equals_loop(*args, **options):
    ours, theirs = (with_gradients(loss, *args, **options) for loss in (local_w2, loop))
    torch.testing.assert_close(ours, theirs, atol=1e-11, rtol=1e-11)


@pytest.mark.parametrize("channels", [1, 2, 5])
@pytest.mark.parametrize("radius", [0.0, 0.15, 0.45, 0.9, math.inf])
def test_value_and_gradients_equal_an_emd2_loop(radius, channels):
    assert_equals_loop(*problem(70, 1, channels), radius)


@given(st.integers(0, 999), st.integers(1, 30), st.integers(1, 3), st.floats(0, 1.5))
def test_any_masked_problem_equals_the_loop(seed, subjects, channels, radius):
    torch.manual_seed(seed)
    observed, simulated, context = problem(subjects, 2, channels)
    mask = torch.rand(observed.shape) < 0.9
    mask[0, 0] = True
    assert_equals_loop(observed, simulated, context.round(decimals=1), radius, mask=mask)


def test_warm_starts_survive_masks_and_ties():
    observed, simulated, context = problem(80, 2)
    assert_equals_loop(observed, simulated, context, 0.5, mask=torch.rand(80, 2, 2) < 0.9)
    tied = observed.round(), simulated.round(), context, 0.5
    torch.testing.assert_close(local_w2(*tied), loop(*tied), atol=1e-12, rtol=0)


def test_an_outlier_does_not_spoil_neighbourhoods_without_it():
    observed, simulated, context = problem(120, 4)
    context = torch.linspace(0, 1, 120, dtype=torch.float64)
    clean = with_gradients(local_w2, observed, simulated, context, 0.15)[2]
    simulated[[0, -1], :, 0] = 1e12
    spoiled = with_gradients(local_w2, observed, simulated, context, 0.15)[2]
    torch.testing.assert_close(spoiled[40:80], clean[40:80], atol=1e-12, rtol=0)


@pytest.mark.parametrize("scale", [3e-8, 1e-100, 1e100])
def test_the_loss_scales_with_the_square(scale):
    observed, simulated, context = problem(60, 2)
    scaled = local_w2(observed * scale, simulated * scale, context, 0.5) / scale**2
    assert scaled.item() == pytest.approx(local_w2(observed, simulated, context, 0.5).item(), 1e-12)


def test_float32_at_an_offset():
    observed, simulated, context = problem(40, 1)
    observed, simulated = observed.float() + 1e4, simulated.float() + 1e4
    ours = with_gradients(local_w2, observed, simulated, context, 0.5)
    exact = with_gradients(loop, observed.double(), simulated.double(), context, 0.5)
    torch.testing.assert_close(ours, tuple(result.float() for result in exact))


def test_batches_broadcast_and_match_finite_differences():
    observed, _, context = problem(5, 2)
    simulated = torch.randn(2, 1, 5, 2, 2, dtype=torch.float64)
    loss = partial(local_w2, context=context, radius=0.6)
    expected = torch.stack([loop(observed, s, context, 0.6) for s in simulated[:, 0]])
    torch.testing.assert_close(loss(observed, simulated), expected[:, None])
    assert torch.autograd.gradcheck(loss, (observed.requires_grad_(), simulated.requires_grad_()))


@pytest.mark.parametrize(
    ("times", "weights"),
    [
        (None, [0.25, 0.25, 0.25, 0.25]),
        ([1.0, 2.0, 5.0, 11.0], [0, 0.1, 0.3, 0.6]),
        ([[1.0, 2.0, 5.0, 11.0]] * 12, [0, 0.1, 0.3, 0.6]),
        ([0.0, 1.0, 1.0, 5.0], [0, 0.1, 0.1, 0.8]),
        ([2.0, 2.0, 2.0, 2.0], [0.25, 0.25, 0.25, 0.25]),
    ],
)
def test_each_time_weighs_as_its_share_of_the_span(times, weights):
    observed, simulated, context = problem(times=4)
    slices = [loop(observed[:, [t]], simulated[:, [t]], context, 0.5) for t in range(4)]
    loss = local_w2(observed, simulated, context, 0.5, times=times and torch.tensor(times))
    assert loss.item() == pytest.approx(np.dot(weights, slices), rel=1e-12)


@pytest.mark.parametrize("shape", [(12, 3), (12, 3, 2)])
@pytest.mark.parametrize("filler", [0.0, -100.0, 1e30, math.nan])
def test_values_under_the_mask_are_never_read(shape, filler):
    *pair, context = problem()
    mask = torch.rand(shape) < 0.7
    filled = [torch.where(mask.reshape(12, 3, -1), values, filler) for values in pair]
    before, after = (with_gradients(local_w2, *p, context, 0.6, mask=mask) for p in (pair, filled))
    assert all(map(torch.equal, before, after))


def test_masking_a_subject_or_a_time_is_leaving_it_out():
    observed, simulated, context = problem()
    mask = torch.ones(12, 3, dtype=torch.bool)
    mask[0] = mask[:, 0] = False
    torch.testing.assert_close(
        local_w2(observed, simulated, context, 0.5, mask=mask),
        local_w2(observed[1:, 1:], simulated[1:, 1:], context[1:], 0.5),
    )


def test_neither_subject_order_nor_threads_matter():
    observed, simulated, context = problem(80, 6)
    expected, order = (
        with_gradients(local_w2, observed, simulated, context, 0.5),
        torch.randperm(80),
    )
    shuffled = local_w2(observed[order], simulated[order], context[order], 0.5)
    torch.testing.assert_close(shuffled, expected[0], atol=1e-12, rtol=0)
    torch.set_num_threads(3)
    try:
        threaded = with_gradients(local_w2, observed, simulated, context, 0.5)
    finally:
        torch.set_num_threads(1)
    assert all(map(torch.equal, threaded, expected))


def test_many_subjects_need_no_table_of_pairs():
    observed, simulated, _ = problem(100_000, 1, 1)
    pooled = (observed.sort(0)[0] - simulated.sort(0)[0]).square().mean()
    torch.testing.assert_close(local_w2(observed, simulated, None, 0.1), pooled)
    apart = local_w2(observed, simulated, torch.arange(100_000), 0.5)
    torch.testing.assert_close(apart, (observed - simulated).square().mean())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"simulated": torch.zeros(12, 3, 1)}, r"simulated \(12, 3, 1\)"),
        ({"observed": torch.zeros(12, 3), "simulated": torch.zeros(12, 3)}, r"\[\.\.\., None\]"),
        ({"observed": torch.zeros(2, 12, 3, 2), "simulated": torch.zeros(3, 12, 3, 2)}, "batch"),
        ({"observed": torch.full((12, 3, 2), math.nan)}, "observed is nan for subject 0"),
        ({"simulated": torch.full((12, 3, 2), math.inf)}, "simulated is inf for subject 0"),
        ({"context": torch.zeros(11, 2)}, r"context has shape \(11, 2\)"),
        ({"context": 1 / (torch.arange(12) - 4)}, "context is not finite for subject 4"),
        ({"radius": -1}, "radius=-1"),
        ({"radius": math.nan}, "radius=nan"),
        ({"times": torch.tensor([0.0, 2.0, 1.0])}, r"times\[1\] = 2 is followed by 1"),
        ({"times": torch.tensor([0.0, 1.0])}, r"times has shape \(2,\)"),
        ({"times": torch.tensor([0.0, 1.0, math.nan])}, "not finite"),
        ({"times": torch.arange(36.0).reshape(12, 3)}, "Subjects 0 and 1 have different times"),
        ({"mask": torch.ones(3, dtype=torch.bool)}, r"Use \(12, 3\) or \(12, 3, 2\)"),
        ({"mask": torch.zeros(12, 3, dtype=torch.bool)}, "nothing to compare"),
        ({"mask": torch.ones(12, 3)}, "boolean mask"),
        ({"transport": "sliced"}, "transport='sliced'"),
    ],
)
def test_bad_input_is_refused(change, message):
    arguments = dict(zip(["observed", "simulated", "context"], problem(), strict=True), radius=0.5)
    with pytest.raises((ValueError, TypeError), match=message):
        local_w2(**arguments | change)


@pytest.mark.parametrize("radius", [0, 1, math.sqrt(2), math.sqrt(13), 5, math.inf])
def test_neighbourhoods_include_the_boundary_and_are_kept_once(radius):
    context = torch.randint(5, (60, 2))
    expected = [tuple(np.flatnonzero(row <= radius)) for row in cdist(context, context)]
    found = find_neighbourhoods(context, radius)
    assert [tuple(members) for members in found] == expected
    assert found.sizes.tolist() == [len(members) for members in expected]
    assert len(found.centres) == len(set(expected))


def test_a_radius_that_isolates_most_subjects_is_named_with_a_better_one():
    context = torch.rand(200, 2)
    alone = ((cdist(context, context) <= 0.01).sum(1) == 1).sum()
    with pytest.raises(ValueError, match=f"radius=0.01 leaves {alone} of 200 subjects") as caught:
        check_radius(context, 0.01)
    suggested = float(str(caught.value).split(">= ")[1].split(",")[0])
    assert 16 <= np.median(find_neighbourhoods(context, suggested).sizes) <= 20
    check_radius(context, suggested)
    check_radius(context.round(), 0)
    with pytest.raises(ValueError, match="one subject"):
        check_radius(context[:1], 1.0)


def entropic_cost(x, y, epsilon):
    """The dual value after log-domain iterations, differentiated through the last one."""
    cost = squared_distances(x, y)

    def soften(values, dim):
        return -epsilon * ((-values / epsilon).logsumexp(dim) - math.log(len(x)))

    f = g = x.new_zeros(len(x))
    with torch.no_grad():
        for _ in range(400):
            f, g = (f + soften(cost - g, 1)) / 2, (g + soften(cost - f[:, None], 0)) / 2
    return soften(cost - g, 1).mean() + g.mean()


def divergence(x, y):
    return entropic_cost(x, y, 1.0) - (entropic_cost(x, x, 1.0) + entropic_cost(y, y, 1.0)) / 2


def test_sinkhorn_equals_an_independent_divergence():
    arguments, mask = (*problem(7, 1), 0.6), torch.ones(7, 1, 2, dtype=torch.bool)
    mask[:2, :, 0] = False
    ours = with_gradients(local_w2, *arguments, mask=mask, transport=Sinkhorn(1.0, 1e-10))
    theirs = with_gradients(loop, *arguments, mask=mask, distance=divergence)
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


def test_sinkhorn_is_debiased_and_tends_to_the_exact_loss():
    observed, simulated, _ = problem(20, 2)
    assert abs(local_w2(observed, observed, None, 1, transport="sinkhorn")) < 1e-5
    nearly = local_w2(observed, simulated + 1e4, None, 1, transport=Sinkhorn(1e-3))
    assert abs(nearly - local_w2(observed, simulated + 1e4, None, 1)) < 3e-3


def test_sinkhorn_never_returns_an_unconverged_value():
    with pytest.raises(RuntimeError, match="Raise epsilon or max_iterations"):
        local_w2(*problem(), 2.0, transport=Sinkhorn(1e-4, max_iterations=1))
    with pytest.raises(ValueError, match="epsilon=0"):
        Sinkhorn(0)
