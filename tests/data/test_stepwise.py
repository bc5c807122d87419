import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_localw2.data import Stepwise


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6).map(sorted))
def test_the_last_value_is_carried_forward(knots):
    found = Stepwise(knots, list(range(len(knots)))).at(list(range(-1, 11)))
    passed = [[k for k, knot in enumerate(knots) if knot <= t] for t in range(-1, 11)]
    assert found.tolist() == [max(steps, default=0) for steps in passed]


def test_each_subject_has_its_own_steps_and_times():
    weight = Stepwise([[0, 1], [0, 5]], [[1.0, 2.0], [3.0, 4.0]])
    assert weight.at([[0, 1], [1, 5]]).tolist() == [[1, 2], [3, 4]]
    assert weight[1].at([2]).tolist() == [[3]]
    with pytest.raises(ValueError, match="same subjects"):
        weight.at(torch.zeros(3, 2))


def test_a_step_is_met_in_either_precision():
    step = Stepwise(torch.tensor([0, 0.7], dtype=torch.float64), [1.0, 2.0])
    assert step.at(torch.tensor([0.7])).tolist() == [2]


@pytest.mark.parametrize(
    ("times", "values", "message"),
    [
        ([[0, 1], [2, 1]], [1, 2], "subject 1 are out of order"),
        ([0, 1], [[1, 2], [1, float("nan")]], "subject 1 hold nan"),
        ([0, 1], [1, 2, 3], "one value for each time"),
    ],
)
def test_bad_steps_are_refused(times, values, message):
    with pytest.raises(ValueError, match=message):
        Stepwise(times, values)
