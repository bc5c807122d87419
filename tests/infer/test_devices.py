"""Fit on a stand-in for a GPU, which computes on the CPU but refuses to mix with CPU tensors."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

import pyro_localw2 as lw

DEVICE = torch.device("meta")
# On CUDA too, a CPU tensor may be copied from, or be an index.
MAY_MIX = ("copy_", "index", "index_put", "index_put_", "_index_put_impl_")


class Remote(torch.Tensor):
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        self.held = held
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})

    def tolist(self):
        return self.held.tolist()

    def numpy(self, force=False):
        assert force, "a device's tensor has to be copied to the CPU first"
        return self.held.numpy(force=True).copy()


def dispatch(func, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    remote, name = any(isinstance(x, Remote) for x in tensors), func._schema.name[6:]
    allowed = name in MAY_MIX and (name == "copy_" or isinstance(args[0], Remote))
    if remote and not allowed and any(x.is_cpu and x.dim() for x in tensors):
        raise RuntimeError(f"{name} mixes devices")
    plain_args, plain = tree_map_only(Remote, lambda x: x.held, (args, kwargs))
    if plain.get("device") is not None:
        remote, plain = plain["device"] == DEVICE, plain | {"device": torch.device("cpu")}
    result = func(*plain_args, **plain)
    if not remote:
        return result
    return return_and_correct_aliasing(
        func, args, kwargs, tree_map_only(torch.Tensor, Remote, result)
    )


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


class Constructors(TorchFunctionMode):
    """These three never reach the dispatcher with their numbers."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return args[0].held.new_tensor(*args[1:], **kwargs).to(DEVICE)
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return func(*args, **kwargs | {"device": None}).to(DEVICE)
        return func(*args, **kwargs)


@pytest.fixture
def on_device(monkeypatch):
    adam = torch.optim.Adam
    monkeypatch.setattr(torch.optim, "Adam", lambda *x, **k: adam(*x, **k | {"fused": False}))
    with Constructors(), Operations():
        yield


def decay(data):
    zero = data.times.new_zeros(())
    noise = pyro.sample("noise", dist.LogNormal(zero - 2, zero + 1))
    with pyro.plate("subjects", len(data)):
        k = pyro.sample("k", dist.LogNormal(zero, zero + 0.5))
        start = pyro.sample("start", dist.Uniform(zero, zero + 4))
        level = lw.solve_ode(
            lambda t, y, k: -k * y, start[..., None], data.times, args=(k,), t0=0.0
        )
        lw.observe("level", dist.Normal(level, noise[..., None, None]), data)


def study(ragged=False):
    times = torch.rand(40, 10).cumsum(1) / 2 if ragged else torch.linspace(0.2, 3, 10)
    values = 2 * torch.exp(-(0.4 + 0.2 * torch.rand(40, 1)) * times) + 0.05 * torch.randn(40, 10)
    values[3, 4], values[5, 5] = torch.nan, 1000.0
    covariates = {"weight": torch.rand(40), "sex": ["f", "m"] * 20}
    return lw.Trajectories(times, values[..., None], covariates=covariates, lower=0.3).to(DEVICE)


def test_the_stand_in_refuses_to_mix(on_device):
    with pytest.raises(RuntimeError, match="mixes devices"):
        torch.ones(2).to(DEVICE) + torch.ones(2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("ragged", "options"),
    [
        (False, lambda: {"steps": 52}),
        (True, lambda: {"guide": lw.AutoSNN(decay, covariates=["weight", "sex"])}),
        (False, lambda: {"guide": lw.AutoParticles(decay), "batch_size": 20}),
        (False, lambda: {"loss": lw.LocalW2Loss.published(2.0)}),
        (False, lambda: {"loss": lw.LocalW2Loss(radius=2.0, prior_weight=1.0)}),
    ],
    ids=["default", "conditional", "particles", "published", "radius"],
)
def test_a_fit_stays_on_its_device(on_device, quick, ragged, options, tmp_path):
    result = quick(decay, study(ragged), **{"steps": 6} | options())
    given = {"weight": 0.5, "sex": "f"} if ragged else None
    assert result.sample(5, covariates=given)["k"].device == DEVICE
    assert 0.2 < result.summary().loc["k", "median"] < 2
    result.save(tmp_path / "fit")
    assert lw.load(tmp_path / "fit").sample(5, covariates=given)["k"].is_cpu


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_default_device_serves_a_model_written_for_the_cpu(on_device, model, data, quick):
    with DEVICE:
        result = quick(model, data.to(DEVICE), steps=6, batch_size=6)
        assert result.sample(5)["a"].device == DEVICE
        assert 0 < result.summary().loc["b", "median"] < 3


def test_priors_on_another_device_than_the_data_are_named(on_device, data, quick):
    def model(data):
        with pyro.plate("subjects", len(data)):
            k = pyro.sample("k", dist.LogNormal(0.0, 0.5))
            level = lw.solve_ode(lambda t, y, k: -k * y, [1.0], data.times, args=(k,))
            lw.observe("level", dist.Normal(level, 0.1), data)

    with pytest.raises(ValueError, match=r"args\[0\] is on cpu. Move them all"):
        quick(model, data.to(DEVICE))
