import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from pyro_localw2.transport.assignment import assign


def clouds(problems, n, channels):
    return torch.randn(2, problems, n, channels, dtype=torch.float64)


def scipy_partners(x, y):
    return np.array(
        [linear_sum_assignment(cdist(a, b, "sqeuclidean"))[1] for a, b in zip(x, y, strict=True)]
    )


def assert_optimal(x, y):
    """The cost is SciPy's, and the potentials are duals that prove it."""
    partners, potentials = assign(x, y)
    for a, b, partner, u in zip(x, y, partners.numpy(), potentials.numpy(), strict=True):
        cost = cdist(a, b, "sqeuclidean")
        matched, rounding = cost[range(len(a)), partner], 1e-11 * cost.max() + 1e-300
        assert sorted(partner) == list(range(len(a)))
        assert matched.mean() <= cost[linear_sum_assignment(cost)].mean() + rounding
        assert (cost[:, partner] - u[:, None] - (matched - u)).min() >= -rounding
        assert abs(u.mean()) <= rounding


@pytest.mark.parametrize("channels", [1, 2, 3, 17])
@pytest.mark.parametrize("n", [1, 2, 3, 7, 8, 9, 33, 100, 520])
def test_matches_scipy(n, channels):
    x, y = clouds(3 if n < 500 else 1, n, channels)
    assert_optimal(x, 0.3 * y.exp() + 2)


@given(st.data(), st.integers(1, 40), st.integers(1, 3), st.booleans())
def test_any_clouds_are_matched_optimally(data, n, channels, ties):
    values = st.integers(0, 2).map(float) if ties else st.floats(-1e6, 1e6)
    points = data.draw(arrays(np.float64, (2, 1, n, channels), elements=values, fill=st.nothing()))
    assert_optimal(*torch.from_numpy(points))


@pytest.mark.parametrize("channels", [1, 2, 5])
def test_ties_and_constant_or_collinear_clouds(channels):
    x, y = clouds(4, 70, channels)
    line, constant = torch.linspace(1, 2, channels), torch.full_like(x, 0.1)
    for pair in [
        (x.round(), y.round()), (x.sign(), y), (constant, y), (x, constant), (constant, constant),
        (x, x), (x[..., :1] * line, y[..., :1] * line), (x[..., :1] * line, y),
    ]:  # fmt: skip
        assert_optimal(*pair)


@pytest.mark.parametrize(
    ("x_scale", "y_scale"), [(3e-8, 3e-8), (1e-200, 1e-200), (1e200, 1e200), (1.0, 1e-15)]
)
def test_scale_does_not_change_the_matching(x_scale, y_scale):
    x, y = clouds(5, 40, 2)
    assert np.array_equal(assign(x * x_scale, y * y_scale)[0], scipy_partners(x, y))


def test_potentials_scale_with_the_square():
    x, y = clouds(2, 20, 2)
    torch.testing.assert_close(assign(x * 2.0**300, y * 2.0**300)[1] / 2.0**600, assign(x, y)[1])


@pytest.mark.parametrize("y_offset", [1e4, 0.0])
def test_float32_at_an_offset(y_offset):
    x, y = clouds(5, 40, 3).float()
    x, y = x + 1e4, y + y_offset
    partner, potential = assign(x, y)
    assert np.array_equal(partner, scipy_partners(x - 1e4, y - y_offset))
    assert (partner.dtype, potential.dtype) == (torch.int64, torch.float32)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("position", [0, 17, 39])
def test_one_huge_value_leaves_the_other_pairs_exact(side, position):
    pair = clouds(10, 40, 2)
    pair[side, :, position, 0] = 1e8
    partner = assign(*pair)[0]
    # At 1e5 the outlier takes the same partner, and SciPy's costs still have digits to spare.
    pair[side, :, position, 0] = 1e5
    assert np.array_equal(partner, scipy_partners(*pair))


@pytest.mark.parametrize("far", [slice(20, None), slice(None, None, 2), slice(1)])
def test_distant_clusters_are_each_exact(far):
    pair = clouds(10, 40, 2)
    pair[:, :, far] += 1e8
    assert np.array_equal(assign(*pair)[0], scipy_partners(*pair))


@pytest.mark.parametrize("channels", [1, 2])
def test_potential_of_a_shift_is_linear(channels):
    x = clouds(1, 200, channels)[0]
    expected = -6 * (x - x.mean(1)).sum(2)
    torch.testing.assert_close(assign(x, x + 3)[1], expected, atol=0.3 * channels - 0.29, rtol=0)


def test_strided_inputs_that_need_gradients_are_left_unchanged():
    x, y = torch.randn(2, 3, 20, 4, dtype=torch.float64, requires_grad=True).transpose(1, 3)
    before = x.detach().clone()
    partner, potential = assign(x, y)
    assert np.array_equal(partner, scipy_partners(before, y.detach()))
    assert torch.equal(x, before) and not potential.requires_grad


@pytest.mark.parametrize("shape", [(0, 4, 2), (3, 0, 2)])
def test_empty_batches(shape):
    assert [r.shape for r in assign(torch.zeros(shape), torch.zeros(shape))] == [shape[:2]] * 2


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("side", [0, 1])
def test_values_that_are_not_finite_are_refused(value, channels, side):
    pair = clouds(4, 9, channels)
    pair[side, 2, 8, -1] = value
    with pytest.raises(ValueError, match="Problem 2 has a value that is not finite"):
        assign(*pair)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match=r"\(1, 6, 1\) and y has shape \(1, 6\)"):
        assign(torch.zeros(1, 6, 1), torch.zeros(1, 6))
    with pytest.raises(TypeError, match=r"\.float\(\)"):
        assign(torch.zeros(1, 6, 1, dtype=torch.int64), torch.zeros(1, 6, 1))
    with pytest.raises(ValueError, match="fewer subjects"):
        assign(*clouds(1, 100_000, 2))


@pytest.fixture
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


def test_threads_change_nothing(three_threads):
    x, y = clouds(60, 64, 2)
    threaded = assign(x, y)
    assert torch.get_num_threads() == 3
    torch.set_num_threads(1)
    assert all(map(torch.equal, threaded, assign(x, y)))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_can_use_threads(three_threads):
    x, y = clouds(60, 64, 2)
    expected = assign(x, y)[0].numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not np.array_equal(assign(x, y)[0], expected)), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_importing_loads_no_heavy_dependency():
    script = (
        "import sys, pyro_localw2.transport.published, pyro_localw2.transport.errors\n"
        "assert not {'numba', 'ot', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
