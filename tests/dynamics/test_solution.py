"""A solver's status belongs to its own call."""

from concurrent.futures import ThreadPoolExecutor

import pyro
import pytest
import torch

from pyro_localw2.dynamics import solve_ode
from pyro_localw2.dynamics.solution import collecting, solutions_so_far


def blow_up():
    return solve_ode(lambda t, y: y * y, torch.ones(2, 1), [0.0, 2.0])


@pytest.mark.parametrize("run", [collecting, pyro.poutine.trace])
def test_a_failure_on_another_thread_is_that_threads(run):
    with run(), ThreadPoolExecutor(1) as pool, pytest.warns(RuntimeWarning, match="solver failed"):
        pool.submit(blow_up).result()
        assert solutions_so_far() == []


def test_a_failure_under_one_of_pyros_algorithms_is_said_and_stays_with_its_run():
    with pyro.poutine.trace(), pytest.warns(RuntimeWarning, match="some subjects"):
        blow_up()
        assert solutions_so_far()[0].failed.tolist() == [True, True]
    with pyro.poutine.trace():
        assert solutions_so_far() == []
