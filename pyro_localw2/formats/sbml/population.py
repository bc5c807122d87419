"""A Pyro model in which some values of a system vary between subjects."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ...data import Trajectories
from ...model.observe import observe

_NOISES = {
    "additive": ("additive",),
    "proportional": ("proportional",),
    "combined": ("additive", "proportional"),
}
_SPREAD = 0.5
"""Of the logarithm, in a prior that is not given. It sets where a fit starts and its step."""


class PopulationModel:
    """See `System.population`. The noise of output ``x`` has the sites ``x_additive`` and so on."""

    def __init__(
        self,
        solve: Callable[..., Mapping[str, Tensor]],
        defaults: Mapping[str, float],
        vary: Sequence[str] | Mapping[str, dist.Distribution],
        shared: Sequence[str] | Mapping[str, dist.Distribution],
        covariates: Sequence[str],
        observed: Sequence[str] | Mapping[str, str],
        noise: str,
    ) -> None:
        if noise not in _NOISES:
            raise ValueError(f"noise={noise!r} is not one of {list(_NOISES)}.")
        if not (vary and observed):
            raise ValueError("A population needs a value in vary, and an output in observe.")
        if twice := [k for k, count in Counter([*vary, *shared, *covariates]).items() if count > 1]:
            raise ValueError(f"Name each of {twice} once: in vary, shared or covariates.")
        self.solve, self.covariates, self.observed = solve, list(covariates), observed
        self.vary, self.shared = _priors(vary, defaults), _priors(shared, defaults)
        self.noise = _NOISES[noise]

    def __call__(self, data: Trajectories) -> None:
        if missing := [name for name in self.covariates if name not in data.covariates]:
            raise ValueError(f"The data has no covariates {missing}. Pass them to read_table.")
        outputs = self._channels(data)
        like = data.times if data.values is None else data.values
        values = {name: data.covariates[name] for name in self.covariates}
        values |= {name: _sample(name, prior, like) for name, prior in self.shared.items()}
        noises = {
            (channel, kind): _sample(f"{label}_{kind}", _start(data, channel, kind), like)
            for channel, (label, _) in outputs.items()
            for kind in self.noise
        }
        with pyro.plate("subjects", len(data)):
            values |= {name: _sample(name, prior, like) for name, prior in self.vary.items()}
            solved = self.solve(data.times, **values)
            for channel, (label, output) in outputs.items():
                level = solved[output]
                sizes = {"additive": level.new_ones(()), "proportional": level}
                squares = [(noises[channel, x][..., None] * sizes[x]) ** 2 for x in self.noise]
                scale = sum(squares, level.new_tensor(torch.finfo(level.dtype).tiny)).sqrt()
                observe(f"{label}_measured", dist.Normal(level, scale), data, channel=channel)

    def _channels(self, data: Trajectories) -> dict[str, tuple[str, str]]:
        """For each channel, the label of its sites and its output."""
        if isinstance(self.observed, Mapping):
            outputs = {channel: (channel, x) for channel, x in self.observed.items()}
        else:
            named = not data.channels or set(data.channels) == set(self.observed)
            channels = self.observed if named else data.channels
            if len(channels) != len(self.observed):
                raise ValueError(
                    f"The data has the channels {data.channels}, but the outputs are "
                    f"{self.observed}. Map each channel to its output, as in observe={{'y': 'S1'}}."
                )
            outputs = {channel: (x, x) for channel, x in zip(channels, self.observed, strict=True)}
        return outputs


def _priors(
    names: Sequence[str] | Mapping[str, dist.Distribution], defaults: Mapping[str, float]
) -> dict[str, dist.Distribution | float]:
    if isinstance(names, Mapping):
        return dict(names)
    for name in (x for x in names if not 0 < defaults.get(x, 0) < math.inf):
        others = [x for x in (f"[{name}]", name.strip("[]")) if x != name and x in defaults]
        raise ValueError(
            f"The file states no positive number for {name!r} to centre a prior on. "
            + (f"It states {others[0]!r}. " if others else "")
            + f"Give it a prior, as in {{{name!r}: dist.LogNormal(0.0, 1.0)}}."
        )
    return {name: defaults[name] for name in names}


def _sample(name: str, prior: dist.Distribution | float, like: Tensor) -> Tensor:
    if isinstance(prior, float):
        prior = dist.LogNormal(like.new_tensor(math.log(prior)), _SPREAD)
    return pyro.sample(name, prior)  # type: ignore[arg-type]


def _start(data: Trajectories, channel: str, kind: str) -> float:
    """A tenth of the measurements' size."""
    if kind == "proportional" or data.values is None or channel not in data.channels:
        return 0.1
    size = float(data.values[..., data.channels.index(channel)].abs().nanmean())
    return 0.1 * size if size > 0 else 0.1
