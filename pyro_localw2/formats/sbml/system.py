"""An SBML model that can be solved."""

import difflib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from pyro.distributions import Distribution
from torch import Tensor

from ..._devices import common_device
from ..formulas import TIME, Formulas, name_of
from .equations import Equations
from .network import Network, given
from .population import PopulationModel

Names = Sequence[str] | Mapping[str, Distribution]


class System:
    """The equations of an SBML model. Get one from `read_sbml`."""

    def __init__(self, network: Network, rtol: float | None, atol: float | None) -> None:
        if rtol is None:
            # The worst state sets each step. This allows it what CVODE's mean square does at 1e-6.
            rtol = 1e-6 * size**0.5 if (size := len(network.rates)) > 20 else 2e-6
        self._network, self._tolerances = network, (rtol, atol)
        self._equations: dict[frozenset[str], Equations] = {}

    @property
    def parameters(self) -> dict[str, float]:
        """Each number that the file states: parameters, sizes and initial values."""
        return dict(self._network.defaults)

    @property
    def outputs(self) -> list[str]:
        """The ids that `solve` gives."""
        return list(self._network.outputs)

    def solve(self, times: Any, **values: Any) -> Mapping[str, Tensor]:
        """Each id at ``times``, ``(..., N, T)``, from the initial state at time 0.

        Args:
            times: ``(T,)`` or ``(N, T)``, in order.
            values: In place of the file's numbers or initial assignments. Each broadcasts against
                ``(..., N)``. A species is its amount, and ``"[id]"`` its concentration.
        """
        _check_names(values, self._network.settable, "can be set")
        if (key := frozenset(values)) not in self._equations:
            self._equations[key] = Equations(self._network, key, *self._tolerances)
        equations = self._equations[key]
        tensors = {k: x for k, x in (values | {"times": times}).items() if torch.is_tensor(x)}
        device = common_device(**tensors) if tensors else None
        with torch.device(device or torch.get_default_device()):
            inputs = {given(k): torch.as_tensor(x, dtype=torch.float64) for k, x in values.items()}
            grid = torch.as_tensor(times, dtype=torch.float64) + 0  # without a study's start
        if grid.dim() == 0 or not grid.numel() or not (grid >= 0).all():
            raise ValueError("times must be (T,) or (N, T), from 0 on: SBML's clock starts at 0.")
        shapes = {name_of(leaf): tuple(x.shape) for leaf, x in inputs.items()}
        try:
            batch = torch.broadcast_shapes(grid.shape[:-1], *shapes.values())
        except RuntimeError:
            raise ValueError(
                f"The subject dimensions of {shapes} and of times {tuple(grid.shape)} do not "
                "broadcast. Each value must broadcast against (..., N)."
            ) from None
        single = torch.is_tensor(times) and times.dtype == torch.float32
        path, history = equations.solve(grid, inputs, 2.0**-22 if single else 2.0**-50)
        known = {leaf: x[..., None] for leaf, x in inputs.items()} | {TIME: grid}
        known |= zip(equations.states, path.unbind(-1), strict=True)
        evaluate = partial(history.evaluate, known=known, axis=True)
        for label, formula in equations.constraints.items():
            if not evaluate(formula)[0].all():
                warnings.warn(f"The model's {label} does not hold at some times.", stacklevel=2)
        like = grid.new_empty((), dtype=_dtype(values.values(), times))
        return _Outputs(equations, evaluate, like.expand(*batch, grid.shape[-1]))

    def population(
        self,
        vary: Names,
        observe: Sequence[str] | Mapping[str, str],
        *,
        shared: Names = (),
        covariates: Sequence[str] = (),
        noise: str = "combined",
    ) -> PopulationModel:
        """A Pyro model of `Trajectories`, for `fit`.

        Args:
            vary: The values that differ between subjects. Each has a log-normal prior around the
                file's number; or map the names to priors.
            observe: The outputs, in the order of the data's channels; or map channels to outputs.
            shared: Values to estimate that are the same for all, given like ``vary``.
            covariates: Values that ``data.covariates`` holds for each subject.
            noise: ``"additive"``, ``"proportional"`` or ``"combined"``, estimated for each output.
        """
        for argument in (x for x in (vary, observe, shared, covariates) if isinstance(x, str)):
            raise TypeError(f"Give the names as a list, as in [{argument!r}].")
        _check_names([*vary, *shared, *covariates], self._network.settable, "can be set")
        outputs = observe.values() if isinstance(observe, Mapping) else observe
        _check_names(outputs, self._network.outputs, "the model gives")
        return PopulationModel(
            self.solve, self.parameters, vary, shared, covariates, observe, noise
        )

    def __repr__(self) -> str:
        network = self._network
        return f"System({len(network.rates)} states, {len(network.defaults)} parameters)"


def _check_names(names: Iterable[str], known: Mapping[str, Any], verb: str) -> None:
    for name in (x for x in names if x not in known):
        close = [x for x in known if x.endswith(f".{name}")]
        close = close or difflib.get_close_matches(name, known, 5, 0.4)
        raise ValueError(
            f"{name!r} is not among the names that {verb}. The closest are {close}. What an "
            "assignment rule computes cannot be set."
        )


def _dtype(values: Iterable[Any], times: Any) -> torch.dtype:
    for group in (values, [times]):
        if dtypes := {x.dtype for x in group if torch.is_tensor(x) and x.is_floating_point()}:
            return max(dtypes, key=lambda dtype: dtype.itemsize)
    return torch.float64


class _Outputs(Mapping[str, Tensor]):
    """Each id is worked out when it is asked for, since few of a large model's are."""

    def __init__(
        self, equations: Equations, evaluate: Callable[[Formulas], list[Tensor]], like: Tensor
    ) -> None:
        self.equations, self.evaluate, self.like = equations, evaluate, like

    def __getitem__(self, name: str) -> Tensor:
        equations = self.equations
        if name not in equations.outputs:
            equations.outputs[name] = equations.formulas([equations.network.outputs[name]])
        (value,) = self.evaluate(equations.outputs[name])
        return value.to(self.like).expand_as(self.like)

    def __iter__(self) -> Iterator[str]:
        return iter(self.equations.network.outputs)

    def __len__(self) -> int:
        return len(self.equations.network.outputs)

    def __repr__(self) -> str:
        return f"Outputs of shape {tuple(self.like.shape)}: {', '.join(self)}"
