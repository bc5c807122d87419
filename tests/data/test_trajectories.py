import pickle
import subprocess
import sys
from math import inf, nan

import numpy as np
import pandas as pd
import pytest
import torch

from pyro_localw2.data import Doses, Stepwise, Trajectories


@pytest.fixture
def data():
    """Every field of subject i holds i + 1, so that a misaligned one shows."""
    column = torch.arange(1.0, 5.0)[:, None]
    return Trajectories(
        column.expand(4, 2),
        column[..., None].expand(4, 2, 1),
        initial=column,
        covariates={"weight": column[:, 0], "arm": list("bcde")},
        levels={"arm": list("abcde")},
        doses=Doses([0.0], column),
        varying={"age": Stepwise([0.0], column)},
        lower=column[..., None] - 10,
        upper=column[..., None] + 10,
    )


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (2, [2]),
        (-1, [3]),
        (np.int64(1), [1]),
        (slice(1, 3), [1, 2]),
        (torch.tensor([3, 0, 3]), [3, 0, 3]),
        (torch.tensor([1]), [1]),
        (np.arange(4)[::-1], [3, 2, 1, 0]),
        ([False, True, False, True], [1, 3]),
    ],
)
def test_indexing_keeps_every_field_aligned(data, index, rows):
    part = data[index]
    assert len(part) == len(rows)
    assert part.ids.tolist() == rows
    fields = [part.times, part.values, part.initial, *part.covariates.values(), part.doses.amounts]
    for field in [*fields, part.varying["age"].values, part.lower + 10, part.upper - 10]:
        assert field.reshape(len(rows), -1)[:, 0].tolist() == [row + 1 for row in rows]


def test_only_subjects_are_indexed(data):
    with pytest.raises(TypeError, match="Only subjects"):
        data[:, 0]
    with pytest.raises(IndexError):
        data[4]
    assert [part.ids.item() for part in data] == [0, 1, 2, 3]


def test_messages_name_the_original_subject(data):
    with pytest.raises(ValueError, match="subject 3"):
        data[2:].replace(initial=[[0.0], [nan]])


def test_precision_is_kept_where_it_was_given_or_is_needed():
    assert Trajectories([0, 1], np.ones((1, 2, 1))).values.dtype == torch.float64
    assert Trajectories([0, 0.1], [[[1], [2]]]).times.dtype == torch.float32
    epoch = Trajectories([1_700_000_000, 1_700_000_001], np.ones((1, 2, 1))).to(torch.float32)
    assert epoch.times.diff().item() == 1
    assert epoch.values.dtype == torch.float32


def test_to_and_pickle_carry_every_field(data):
    moved = pickle.loads(pickle.dumps(data.to(torch.float64)))
    floats = [moved.times, moved.initial, moved.lower, moved.varying["age"].values]
    assert {field.dtype for field in floats} == {torch.float64}
    assert moved.covariates["arm"].dtype == torch.int64
    meta = data.to("meta")
    assert meta.doses.times.is_meta and meta.covariates["arm"].is_meta


def test_covariates_are_floats_or_codes():
    covariates = {"n": [1, 2], "sex": pd.Series(["m", "f"]), "site": pd.Categorical([7, 3])}
    data = Trajectories([0], covariates=covariates)
    assert data.covariates["n"].is_floating_point()
    assert data.covariates["sex"].tolist() == data.covariates["site"].tolist() == [1, 0]
    assert data.levels == {"sex": ("f", "m"), "site": (3, 7)}
    assert data.replace(covariates={"sex": ["m", "m"]}).covariates["sex"].tolist() == [1, 1]


def test_censored_values_sit_at_their_limit_and_stay_measured():
    data = Trajectories([0, 1, 2, 3], [[[0.0], [2.0], [nan], [9.0]]], lower=1, upper=5)
    assert data.values.nan_to_num(-1).flatten().tolist() == [1, 2, -1, 5]
    assert data.mask.flatten().tolist() == [True, True, False, True]
    assert data.replace(times=[0, 1], values=None).lower.tolist() == [[[1], [1]]]


def test_a_design_takes_its_length_from_any_field():
    assert len(Trajectories([0, 1], doses=Doses([0], [[1], [2], [3]]))) == 3
    design = Trajectories([0, 1], subjects=5)
    assert len(design) == 5 and not design.mask.any()
    assert design.replace(values=torch.ones(5, 2, 2)).channels == ("y0", "y1")
    with pytest.raises(ValueError, match="subjects=N"):
        Trajectories([0, 1])


def test_attributes_cannot_be_set(data):
    with pytest.raises(AttributeError):
        data.values = None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"values": torch.ones(2, 2)}, r"values\[..., None\]"),
        ({"values": torch.ones(2, 3, 1)}, "there are 2 times"),
        ({"values": [[[1], [1]], [[1], [inf]]]}, "inf for subject b, channel 'y', at time 1"),
        ({"times": [[0, 1], [1, 0]]}, "subject b are out of order"),
        ({"times": [0, nan]}, "must be finite"),
        ({"initial": torch.ones(3, 1)}, "initial has 3 subjects, but values has 2"),
        ({"initial": torch.ones(2)}, r"initial must have shape \(subjects, states\)"),
        ({"covariates": {"w": [1, nan]}}, r"\['w'\] is nan for subject b"),
        ({"covariates": {"w": ["x", None]}}, "none of its levels"),
        ({"covariates": {"w": torch.ones(2, 2)}}, "varying="),
        ({"doses": Doses([0], [[1], [1], [1]])}, "doses has 3 subjects"),
        ({"channels": ["a", "b"]}, "2 names"),
        ({"lower": [1, 2, 3]}, "does not broadcast"),
        ({"lower": 2, "upper": 1}, "not below"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        Trajectories(
            **{"times": [0, 1], "values": torch.ones(2, 2, 1), "ids": ["a", "b"]} | changes
        )


def test_importing_does_not_import_pandas():
    code = "import sys, pyro_localw2.data; sys.exit('pandas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
