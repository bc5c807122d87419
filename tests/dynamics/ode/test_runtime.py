"""The disk cache, lazy imports, and the CUDA kernel under numba's simulator."""

import math
import os
import subprocess
import sys

import llvmlite.binding as llvm
import pytest
import torch

from pyro_localw2.dynamics import solve_ode
from pyro_localw2.dynamics.ode import model
from pyro_localw2.dynamics.ode import solve as ode

SIMULATED = """
import sys, warnings
import numpy as np, pyro, pytest, torch
from pyro_localw2.dynamics import solve_ode
from pyro_localw2.dynamics.solution import collecting
assert not {"numba", "llvmlite", "torchdiffeq", "torchsde", "sympy"} & set(sys.modules)

from pyro_localw2.compiler import cuda_source
from pyro_localw2.dynamics.ode import compiled, cuda
# The simulator runs plain Python, where math raises on what a device turns into NaN.
cuda_source.FUNCTIONS.update(sqrt=np.sqrt, exp=np.exp, pow=np.power)
warnings.simplefilter("ignore", RuntimeWarning)
compiled.solve = lambda rates, stop, shared, wanted, problem, plan, settings: cuda.solve(
    compiled.find_model(rates, stop, len(plan.inputs), wanted, False),
    shared, problem, plan, settings,
)
cuda._MOST_THREADS = 2

def check(found, truth, *inputs):
    gradients = [torch.autograd.grad(y.sum(), inputs) for y in (found, truth)]
    torch.testing.assert_close((found, gradients[0]), (truth, gradients[1]), rtol=2e-4, atol=1e-6)

k = torch.tensor([0.2, 0.4, 900.0, float("nan")], requires_grad=True)
start, times = torch.ones(1, requires_grad=True), torch.tensor([0.0, 0.3, 0.3, 1.0])
with collecting() as solutions:
    found = solve_ode(lambda t, y, k: k * y * y, start, times, args=(k,), rtol=1e-5)[..., 0]
    assert solutions[0].failed.tolist() == [False, False, True, True]
assert found[2:].eq(1).all()
check(found[:2], start / (1 - k[:2, None] * start * times), k, start)

a = torch.tensor([0.5], requires_grad=True)  # stiff: y follows exp(-a t) at a rate of a million
found = solve_ode(
    lambda t, y, a: -1e6 * (y - torch.exp(-a * t)), torch.ones(1), times, args=(a,), max_steps=900
)
check(found[0, :, 0], torch.exp(-a * times), a)

def hill(t, y, n):  # of a state that starts at 0, below which the first stages dip
    return [-y[0], *(y[:4] - y[1:5]), y[4] ** n / (0.1**n + y[4] ** n)]
assert abs(solve_ode(hill, torch.eye(6)[0], [0.0, 9.0], args=(2.3,))[-1, -1] - 4.196) < 1e-3

dense = torch.ones(23, 23) / 23 - 2 * torch.eye(23)
with pytest.raises(cuda_source.Untraceable):  # and so it is left to the CPU
    solve_ode(lambda t, y: dense @ y, torch.eye(23)[0], [0.0, 1.0], stiff=True, max_steps=9)
"""


def test_the_cuda_kernel_under_the_simulator_and_lazy_imports():
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", SIMULATED], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def solve_afresh():
    model.find_model.cache_clear()
    found = solve_ode(lambda t, y: -y, torch.ones(1), [0.0, 1.0])
    assert found[1, 0].item() == pytest.approx(math.exp(-1), rel=1e-5)


def test_compiled_models_are_read_back_from_disk_unless_damaged(tmp_path, monkeypatch):
    emitted, emit = [], llvm.TargetMachine.emit_object
    monkeypatch.setenv("PYRO_LOCALW2_CACHE", str(tmp_path))
    solve_afresh()
    (file,) = tmp_path.glob("*.o")
    monkeypatch.setattr(llvm.TargetMachine, "emit_object", lambda *a: emitted.append(1) or emit(*a))
    solve_afresh()
    assert not emitted
    file.write_bytes(file.read_bytes()[:100])
    solve_afresh()
    assert emitted == [1]


def test_an_unwritable_cache_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYRO_LOCALW2_CACHE", str(tmp_path / "file" / "cache"))
    solve_afresh()


def test_running_out_of_device_memory_names_the_remedy(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(ode, "_solve", exhausted)
    with pytest.raises(torch.OutOfMemoryError, match="smaller batch_size"):
        solve_afresh()
