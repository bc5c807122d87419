"""The device code, on a GPU where there is one and under numba's simulator everywhere."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from pyro_localw2._devices import device_memory
from pyro_localw2.transport.assignment import assign
from pyro_localw2.transport.blocks import nearest_blocks
from pyro_localw2.transport.cuda import assign_on_device, solve_slices_on_device
from pyro_localw2.transport.neighbourhoods import find_neighbourhoods
from pyro_localw2.transport.published import local_w2
from pyro_localw2.transport.slices import measurement_patterns


def check_assignment(x, y):
    partners, potentials = assign_on_device(x, y)
    for a, b, partner, u in zip(
        x, y, partners.cpu().numpy(), potentials.cpu().numpy(), strict=True
    ):
        cost = cdist(a.cpu(), b.cpu(), "sqeuclidean")
        matched, rounding = cost[range(len(a)), partner], 1e-12 * cost.max()
        assert sorted(partner) == list(range(len(a)))
        assert matched.sum() <= cost[linear_sum_assignment(cost)].sum() + rounding
        assert (cost[:, partner] - u[:, None] - (matched - u)).min() >= -rounding


def check_slices(channels, device="cpu"):
    x, y = torch.randn(2, 2, 6, channels, dtype=torch.float64).requires_grad_()
    neighbourhoods = find_neighbourhoods(torch.tensor([0, 0, 1, 2, 3, 9]), 1)
    patterns = measurement_patterns(np.random.default_rng(0).random(x.shape) < 0.8)
    expected = x.new_zeros(2)
    for s, j in zip(*np.nonzero(patterns >= 0), strict=True):
        members = [k for k in neighbourhoods[j] if patterns[s, k] == patterns[s, j]]
        cost = (x[s, members][:, None] - y[s, members]).square().sum(2)
        expected[s] += cost[linear_sum_assignment(cost.detach())].mean()
    torch.testing.assert_close(
        solve_slices_on_device(x.to(device), y.to(device), neighbourhoods, patterns),
        (expected, *torch.autograd.grad(expected.sum(), (x, y))),
        check_device=False,
    )


def lend_the_simulator_a_warp():
    """It has no exchange between lanes. Four of them keep its Python threads quick."""
    from numba.cuda.simulator.kernelapi import FakeCUDAModule as Device

    from pyro_localw2.transport.kernels import cuda

    cuda.WARP, held = 4, [None] * 4

    def gather(device, value):
        held[device.threadIdx.x] = value
        device.syncthreads()
        values = list(held)
        device.syncthreads()
        return values

    Device.shfl_sync = lambda self, _, value, lane: gather(self, value)[lane]
    Device.shfl_xor_sync = lambda self, _, value, by: gather(self, value)[self.threadIdx.x ^ by]
    Device.ballot_sync = lambda self, _, vote: sum(
        1 << lane for lane, yes in enumerate(gather(self, vote)) if yes
    )


def simulate():
    lend_the_simulator_a_warp()
    torch.manual_seed(0)
    sys.setswitchinterval(1e-5)  # the simulator's threads wait for each other in busy loops
    for shape in [(2, 9, 2), (1, 1, 2), (2, 3, 4), (3, 9, 1)]:
        check_assignment(*torch.randn(2, *shape))
    check_assignment(*torch.randn(2, 1, 7, 2).round())
    check_assignment(*torch.randn(2, 1, 5, 2, dtype=torch.float64) * 1e-150)
    check_assignment(*torch.zeros(2, 1, 5, 2))
    check_slices(1)
    check_slices(2)


def test_the_kernel_matches_scipy_under_the_simulator():
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=300)


needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@needs_a_gpu
@pytest.mark.parametrize(("points", "channels"), [(1, 2), (31, 2), (100, 2), (128, 16), (300, 3)])
def test_the_kernel_matches_scipy_on_a_gpu(points, channels):
    x, y = torch.randn(2, 40, points, channels, dtype=torch.float64, device="cuda")
    before = x.clone()
    for pair in (x, y), (x.round(), y.round()), (0 * x, 0 * y), (1e-150 * x, 1e-150 * y):
        check_assignment(*pair)
    check_assignment(1e140 * x, 3e140 * (y + 5))
    check_assignment(x.float().mT.contiguous().mT, y.float())
    assert torch.equal(x, before)


@needs_a_gpu
@pytest.mark.parametrize("channels", [1, 2])
def test_masked_slices_on_a_gpu(channels):
    check_slices(channels, "cuda")


@needs_a_gpu
@pytest.mark.parametrize(("points", "channels"), [(300, 1), (300, 3), (100, 2), (600, 2)])
def test_a_gpu_agrees_with_the_cpu(points, channels):
    x, y = torch.randn(2, points, points, channels, dtype=torch.float64)
    (partner, potential), expected = assign(x[:50].cuda(), y[:50].cuda()), assign(x[:50], y[:50])
    assert partner.is_cuda and torch.equal(partner.cpu(), expected[0])
    assert torch.corrcoef(torch.stack([potential.cpu(), expected[1]]).flatten(1))[0, 1] > 0.9
    x, y, context, results = x[:, :4], y[:, :4].requires_grad_(), torch.rand(points, 2), []
    for device in ("cpu", "cuda"):
        loss = local_w2(x.to(device), y.to(device), context.to(device), 0.3)
        results.append((loss.cpu(), *torch.autograd.grad(loss, y)))
    torch.testing.assert_close(*results)


@needs_a_gpu
def test_distant_points_leave_the_matching_of_the_others_alone():
    x, y = torch.randn(2, 50, 100, 2, dtype=torch.float64)
    x[:25, :50] += 1e9
    y[:25, 50:] += 1e9
    y[25:, 7] *= 1e9
    assert torch.equal(assign(x.cuda(), y.cuda())[0].cpu(), assign(x, y)[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_a_gpu)])
def test_blocks_split_in_torch_are_those_of_the_kernel(device):
    context, found = torch.rand(1000, 3, dtype=torch.float64), []
    for given in context.numpy(), context.to(device):
        torch.manual_seed(0)
        found.append(np.sort(nearest_blocks(given, 1000, 32)))
    assert np.array_equal(*found)


def test_mixed_devices_are_named():
    here, there = torch.zeros(2, 3, 1), torch.zeros(2, 3, 1, device="meta")
    with pytest.raises(ValueError, match=r'x is on cpu, y is on meta.*\.to\("meta"\)'):
        assign(here, there)
    with pytest.raises(ValueError, match="observed is on meta, simulated is on cpu"):
        local_w2(there, here, None, 1.0)


def test_running_out_of_memory_names_the_remedy():
    message = "out of memory while matching. Use a smaller batch_size"
    with pytest.raises(torch.OutOfMemoryError, match=message), device_memory("matching"):
        raise torch.OutOfMemoryError("CUDA out of memory")


if __name__ == "__main__":
    simulate()
