import itertools
import sys

import pytest
import torch
import tqdm

from pyro_localw2 import _kernels
from pyro_localw2.infer.training import Adam
from pyro_localw2.settings import SETTINGS


def test_our_adam_takes_the_steps_of_torchs_and_skips_a_weight_with_no_gradient():
    ours, theirs = ([torch.ones(3, requires_grad=True) for _ in range(2)] for _ in range(2))
    optim, reference = Adam(ours), torch.optim.Adam(theirs, 0.1, SETTINGS.betas)
    for step in range(6):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            pair[0].grad = pair[1].grad = None if index and step % 2 else torch.randn(3)
        optim.step(0.1)
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_the_progress_bar_does_not_flood_a_log(model, data, quick, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    clock = itertools.count()
    monkeypatch.setattr(tqdm.std, "time", lambda: next(clock))  # a step then takes a second
    quick(model, data, steps=40, progress=True)
    log = capsys.readouterr().err
    assert "40/40" in log and log.count("\r") <= 3


@pytest.mark.filterwarnings("ignore:The fitted population")
def test_a_fit_lends_torchs_threads_to_the_kernels_and_gives_them_back(model, data, quick):
    seen = []

    def watched(data):
        seen.append((torch.get_num_threads(), _kernels.thread_count()))
        model(data)

    alone = quick(watched, data, steps=6)
    torch.set_num_threads(2)
    try:
        assert quick(watched, data, steps=6).losses == alone.losses
        assert (1, 2) in seen and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
