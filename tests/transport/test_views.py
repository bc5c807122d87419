"""The axes that `Paths` learns."""

import pytest
import torch

from pyro_localw2.transport.views import Paths


@pytest.mark.parametrize("channels", [3, 300])
def test_paths_follow_a_weak_signal_in_quiet_channels(channels):
    signal, quiet = torch.randn(4, 100, 1, 1), torch.arange(channels) % 3 == 0
    noise = torch.randn(4, 100, 12, channels)
    residuals = torch.where(quiet, signal + 0.1 * noise, noise)
    view = Paths()
    view.update(residuals)
    points = view(residuals).flatten(0, 2)
    assert points.shape == (400, 16)
    assert points.var(0).sum().item() == pytest.approx(1, rel=0.1)
    assert points[:, -1].var() > 0.5
    assert torch.corrcoef(torch.stack([points[:, -1], signal.flatten()]))[0, 1].abs() > 0.99


@pytest.mark.parametrize("subjects", [1, 5])
def test_many_channels_of_few_subjects_without_spread(subjects):
    view, residuals = Paths(), torch.zeros(2, subjects, 9, 100)
    view.update(residuals)
    assert view(residuals + 1).isfinite().all()
