import json
import os
import random
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch

import pyro_localw2 as lw
from pyro_localw2.infer import storage

SAVED = Path(__file__).parent / "saved"


@pytest.fixture
def path(fitted, tmp_path):
    fitted.save(tmp_path / "line.fit")
    return tmp_path / "line.fit"


def test_a_loaded_fit_is_the_same_and_holds_no_data(fitted, path, data, model, quick):
    loaded = lw.load(path)
    assert loaded.summary().equals(fitted.summary())
    assert (loaded.losses, loaded.converged, loaded.subjects) == (fitted.losses, True, 120)
    assert data.values[5, :2].numpy().tobytes() not in path.read_bytes()
    assert quick(model, data, guide=lw.load(path, model).guide, steps=10).losses[0] < 0.5


@pytest.mark.parametrize("file", sorted(SAVED.glob("*.fit")), ids=lambda file: file.stem)
def test_files_of_every_format_version_open_with_the_population_that_was_saved(file):
    expected = json.loads(file.with_suffix(".json").read_text())
    fit = lw.load(file)
    if "likelihood" in expected:
        assert fit.likelihood.value == pytest.approx(expected["likelihood"], abs=1e-3)
    if "standard errors" in expected:
        assert list(fit.estimates()["se"]) == pytest.approx(expected["standard errors"], abs=1e-5)
    if "covariance" in expected:
        assert list(fit.covariance().iloc[-1]) == pytest.approx(expected["covariance"], abs=1e-7)
    draws = fit.sample(100_000, covariates=expected["covariates"], seed=0)
    assert list(draws) == list(expected["moments"])
    for name, (mean, sd) in expected["moments"].items():
        assert float(draws[name].double().mean()) == pytest.approx(mean, abs=0.02 * sd + 1e-6)
        assert float(draws[name].double().std()) == pytest.approx(sd, rel=0.03, abs=1e-6)


def test_the_current_format_has_fixtures():
    assert list(SAVED.glob(f"format{storage.FORMAT}-*.fit"))


def test_damaged_and_foreign_files_get_a_clear_error(path):
    whole, chance = path.read_bytes(), random.Random(0)
    files = [b"", b"ID,TIME\n", whole[:-1], safetensors.torch.save({"x": torch.ones(1)})]
    files += [whole[: chance.randrange(len(whole))] for _ in range(30)]
    for at in chance.sample(range(len(whole)), 150):
        files.append(whole[:at] + bytes([whole[at] ^ 1 << chance.randrange(8)]) + whole[at + 1 :])
    for content in files:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"line\.fit (is|has) "):
            lw.load(path)


def test_a_newer_file_asks_for_an_upgrade(fitted, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", 99)
        fitted.save(path)
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        lw.load(path)


def test_another_model_is_refused(path):
    def other(data):
        pyro.sample("a", dist.Normal(0.0, 1.0))

    with pytest.raises(ValueError, match=r"another model.*\['b', 'noise'\]"):
        lw.load(path, other)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_process_killed_while_saving_leaves_the_old_file_whole(fitted, path):
    before, loaded = path.read_bytes(), lw.load(path)
    if (child := os.fork()) == 0:
        os.fsync = lambda descriptor: os._exit(9)
        loaded.losses = []
        try:
            loaded.save(path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert path.read_bytes() == before
