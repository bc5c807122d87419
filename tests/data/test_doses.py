import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_localw2.data import Doses

dose = st.tuples(st.integers(0, 9), st.integers(0, 3), st.integers(0, 3), st.integers(1, 4))


@given(st.lists(st.lists(dose, min_size=3, max_size=3), min_size=1, max_size=4))
def test_events_match_a_plain_loop(subjects):
    times, amounts, additional, interval = torch.tensor(subjects).unbind(-1)
    events = Doses(times, amounts, additional=additional, interval=interval).events
    for row, doses in enumerate(subjects):
        unrolled = [(t + k * ii, a) for t, a, addl, ii in doses if a for k in range(addl + 1)]
        count = events.count[row]
        found = zip(events.times[row].tolist(), events.amounts[row].tolist(), strict=True)
        assert list(found)[:count] == sorted(unrolled, key=lambda event: event[0])
        assert events.times[row, count:].isinf().all()


def test_only_the_first_of_a_series_resets_or_is_at_steady_state():
    doses = Doses(0, 5, additional=1, interval=8, steady_state=True, reset=True, rate=2.0)
    assert doses.events.reset.tolist() == doses.events.steady_state.tolist() == [[True, False]]
    assert doses.events.interval.tolist() == [[8, 0]]
    assert doses.events.rate.tolist() == [[2, 2]]


def test_a_reset_needs_no_amount_and_a_schedule_may_be_empty():
    assert Doses([1, 2], 0, reset=[False, True]).events.times.tolist() == [[2]]
    assert Doses([], []).events.count.tolist() == [0]


def test_indexing_picks_subjects_and_keeps_a_shared_schedule():
    doses = Doses([0, 12], [[1.0], [2.0], [3.0]])
    assert doses[torch.tensor([2, 2, 0])].events.amounts.tolist() == [[3, 3], [3, 3], [1, 1]]
    assert doses[1].subjects == 1
    shared = Doses([0, 12], 1.0)
    assert shared[5:9] is shared
    with pytest.raises(TypeError):
        list(shared)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"amounts": [[1, 1], [1, -5]]}, "Dose 1 of subject 1 has amounts=-5"),
        ({"times": [0, float("nan")]}, "times=nan"),
        ({"compartment": 0.5}, "whole number"),
        ({"additional": 2}, "needs the time between doses"),
        ({"steady_state": 99}, "True or False"),
        ({"additional": 10**9, "interval": 1}, "at most"),
        ({"amounts": [1, 2, 3]}, r"times \(2,\), amounts \(3,\)"),
        ({"times": [[0, 1], [0]]}, "rows of equal length"),
        ({"amounts": torch.ones(2, requires_grad=True)}, "bioavailability"),
    ],
)
def test_bad_schedules_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        Doses(**{"times": [0, 1], "amounts": 1.0} | changes)
