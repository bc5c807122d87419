import numpy as np
import ot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import find_peaks
from scipy.stats import gaussian_kde

from pyro_localw2.transport.errors import count_modes, published_error, scaled_error


@given(st.integers(0, 999), st.integers(2, 30), st.sampled_from([1, 7, None]), st.integers(1, 3))
def test_errors_equal_pot(seed, n, m, parameters):
    rng = np.random.default_rng(seed)
    truth = rng.normal(3, [1, 10, 0.1], (n, 3))[:, :parameters]
    fitted = rng.normal(2, 1, (m or n, parameters))
    scaled = ot.emd2([], [], ot.dist(truth / truth.std(0), fitted / truth.std(0))) / parameters
    published = ot.emd2([], [], ot.dist(truth, fitted)) / np.square(truth).sum(1).mean()
    assert scaled_error(truth, torch.tensor(fitted, requires_grad=True)) == pytest.approx(scaled)
    assert published_error(truth * 1e-8, fitted * 1e-8) == pytest.approx(published)


@pytest.mark.parametrize("copies", [1, 50])
def test_a_point_mass_at_the_mean_scores_one(copies):
    truth = torch.randn(50, 3, dtype=torch.float64) * torch.tensor([1e-6, 1, 1e6])
    assert scaled_error(truth, truth.mean(0).expand(copies, 3)) == pytest.approx(1)


def test_many_sorted_draws_are_thinned_fairly_and_repeatably():
    truth, fitted = torch.randn(20_000, 2), torch.randn(5_000, 2) + torch.tensor([1.0, 0.0])
    truth = truth[truth[:, 0].argsort()]
    assert (
        scaled_error(truth, fitted) == scaled_error(truth, fitted) == pytest.approx(0.5, abs=0.07)
    )


@pytest.mark.parametrize(
    ("centres", "counts", "modes"),
    [
        ([0], [2000], 1),
        ([0, 10], [800, 1200], 2),
        ([0, 10, 20], [700] * 3, 3),
        ([0, 9], [2000, 20], 1),
    ],
)
def test_modes_are_those_of_a_kernel_density(centres, counts, modes):
    draws = np.random.default_rng(0).normal(np.repeat(centres, counts))
    density = gaussian_kde(draws, 0.2)(np.linspace(-15, 35, 1000))
    assert len(find_peaks(density, prominence=0.05 * density.max())[0]) == modes
    assert count_modes(draws) == count_modes(torch.tensor(draws)[:, None] * 1e-9) == modes


def test_modes_at_the_edges_and_of_a_point_mass():
    assert count_modes([0, 0, 1, 1]) == 2
    assert count_modes([3, 3]) == 1


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (scaled_error, ([[1, 2], [3, 2]], [[0, 0]]), "Parameter 1 of truth does not vary"),
        (scaled_error, ([[1, 2], [3, 4]], [0]), "truth has 2 parameters and fitted has 1"),
        (scaled_error, ([1, 2], [0, np.nan]), "Draw 1 of fitted is not finite"),
        (published_error, ([], [1]), r"truth has shape \(0,\)"),
        (published_error, ([0], [1]), "truth is zero"),
        (count_modes, ([[1, 2]],), "Pass one"),
    ],
)
def test_bad_draws_are_refused(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
