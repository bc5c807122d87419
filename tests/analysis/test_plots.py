import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import pyro_localw2 as lw


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_names_stay_text(clinic):
    """Each name here is an error if it is parsed as mathtext."""
    check = lw.predictive_check(clinic.fit, clinic.data, 20, corrected=True)
    people = lw.individuals(clinic.fit, clinic.data[:2], draws=32)
    drawn = {
        "$k_{$": [lw.plot_marginals(clinic.fit)[1], lw.plot_pairs(clinic.fit)[1, 0]],
        "$p_{1$": [lw.plot_individuals(people, channel="$effect_{$")[1]],
        "$effect_{$": [lw.plot_predictive_check(check, channel="$effect_{$")],
    }
    for name, axes in drawn.items():
        for ax in axes:
            ax.figure.canvas.draw()
            assert name in ax.get_title() + ax.get_xlabel() + ax.get_ylabel()


def test_plots_draw_the_numbers_on_the_given_axes(lines):
    _, axes = plt.subplots(2, 4)
    assert lw.plot_losses(lines.fit, ax=axes[0, 0]) is axes[0, 0]
    assert axes[0, 0].lines[0].get_ydata().tolist() == lines.fit.losses

    assert lw.plot_marginals(lines.fit, "slope", axes=axes[0, 1])[0] is axes[0, 1]
    assert axes[0, 1].lines[0].get_xdata()[0] == pytest.approx(1, abs=0.1)

    assert (lw.plot_pairs(lines.fit, axes=axes[:, 2:]) == axes[:, 2:]).all()
    points = np.array(axes[1, 2].collections[0].get_offsets())
    assert points.mean(0) == pytest.approx([2, 1], abs=0.15)

    check = lw.predictive_check(lines.fit, lines.data, 20)
    assert lw.plot_predictive_check(check, ax=axes[1, 0]) is axes[1, 0]
    medians = np.median(lines.data.values[..., 0], axis=0)
    assert axes[1, 0].lines[1].get_ydata() == pytest.approx(medians)

    data = lines.data[5:8]
    fine = data.replace(times=torch.linspace(0, 3, 11), values=None)
    lw.plot_individuals(lw.individuals(lines.fit, data), [6], design=fine, axes=axes[1, 1])
    curve, measured = (line.get_ydata() for line in axes[1, 1].lines[:2])
    assert measured.tolist() == data.values[1, :, 0].tolist()
    assert curve[::2] == pytest.approx(measured, abs=0.3)
    assert len(plt.get_fignums()) == 1


def test_unknown_names_and_too_few_axes(lines):
    with pytest.raises(ValueError, match=r"'noise'.*choices are 'intercept', 'slope'"):
        lw.plot_marginals(lines.fit, ["noise"])
    with pytest.raises(ValueError, match="4 panels, but got 2"):
        lw.plot_pairs(lines.fit, axes=plt.subplots(2)[1])
