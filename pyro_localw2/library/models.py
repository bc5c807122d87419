"""A library model is its own source: the text that a user reads is the code that runs."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from ..data import Trajectories
from ..infer import Fit
from .starts import Facts
from .structures import MEANINGS, Effect, Structure

PRIOR_SD = 0.5
_PREAMBLE = f"""\
import pyro
import pyro.distributions as dist
import torch

import pyro_localw2 as lw


def positive(name, median, sd_log={PRIOR_SD}):
    \"\"\"The prior gives the fit its start, and does not pull on the result.\"\"\"
    return pyro.sample(name, dist.LogNormal(math.log(median), sd_log))
"""
_SCALES = {
    "additive": "additive",
    "proportional": "proportional * c",
    "combined": "torch.hypot(additive, proportional * c)",
    "log-normal": "log_noise",
    "power": "proportional * c**power",
}


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What `pk` returns: a Pyro model, which takes `Trajectories`.

    Attributes:
        start: Each site's starting value, which is its prior's median.
    """

    structure: Structure
    facts: Facts
    start: Mapping[str, float]

    def __call__(self, data: Trajectories) -> Any:
        return _function(self.source)(data)

    def __repr__(self) -> str:
        return str(self.structure).capitalize()

    @cached_property
    def source(self) -> str:
        """Python text that defines this model as ``model(data)``, to save and edit."""
        rates = self.structure.rates
        body = [f"{', '.join(rates)} = state" if len(rates) > 1 else "central = state[0]"]
        body += ["c = central / v", "return [", *(f"    {x}," for x in rates.values()), "]"]
        return "\n".join(
            [
                "import dataclasses\n" * bool(self._rerouted) + "import math\n",
                _PREAMBLE + "\n",
                f"def rates(t, state, {', '.join(self._arguments)}):",
                *(f"    {line}" for line in body),
                "\n\ndef model(data):",
                *(f"    {line}" for line in self._body()),
                "",
            ]
        )

    @property
    def equations(self) -> list[str]:
        """The model in the notation of a report."""
        structure, lines = self.structure, []
        for site in structure.parameters:
            size = structure.allometry
            factors = [f"{site}_pop"]
            factors += self._size(site, f"({size.covariate} / {size.reference:g})") if size else []
            effects = (x for x in structure.effects if x.site == site)
            factors += [x.factor(f"β[{x.name}]", x.covariate, str(x.reference)) for x in effects]
            factors += [f"exp(η_{site})"] * (site in structure.varying)
            factors += [f"exp(κ_{site})"] * (site in structure.occasions)
            if site == "e0" and self.facts.signed:
                factors = ["e0_pop" + " + η_e0" * (site in structure.varying)]
            lines.append(f"{site} = {' * '.join(factors)}")
        rates = [f"d {state}/dt = {rate}" for state, rate in structure.rates.items()]
        dosing = f"A dose enters {next(iter(structure.rates))}" + " after lag" * structure.lag
        dosing += ", evenly over duration" * (structure.absorption == "zero-order")
        dosing += ", at the table's rate if it has one" * self.facts.infused
        dosing += ", times f. One with CMT 2 enters central" * structure.mixed
        scale = (_SCALES | {"combined": "√(additive² + (proportional * c)²)"})[structure.noise]
        scale = f"max({scale}, {self._floor:g})" if self._floor else scale
        noise = "c * exp(log_noise * ε)" if structure.noise == "log-normal" else f"c + {scale} * ε"
        rates += [dosing + ".", "c = central / v", f"measured c = {noise}"]
        if structure.response:
            direct = structure.response != "turnover"
            rates += [f"response = {structure.direct_response}" if direct else "response(0) = e0"]
            rates += ["measured response = response + response_noise * ε"]
        return [_notation(line) for line in lines + rates]

    @property
    def meanings(self) -> dict[str, tuple[str, str]]:
        """Each site's meaning in words, and its dimension."""
        structure = self.structure
        known = {name: MEANINGS[name] for name in structure.parameters + structure.noises}
        known |= {x.name: (f"effect of {x.covariate} on {x.site}", "") for x in structure.effects}
        return known | {
            f"{x}_occasion_sd": (f"SD of log {x} between occasions", "")
            for x in structure.occasions
        }

    def ratios(self, fit: Fit, data: Trajectories) -> list[tuple[str, float, float, float]]:
        """For a forest plot: what covariates multiply each site by, with its 95% interval."""
        structure, estimates, rows = self.structure, fit.estimates(0.95), []
        terms = [(x, estimates.loc[x.name, "value"].to_numpy()[:3]) for x in structure.effects]
        if size := structure.allometry:
            for power in dict.fromkeys((size.power, 1.0)):
                sites = " ".join(x for x in structure.parameters if structure.power_of(x) == power)
                terms.append((Effect(sites, size.covariate, "power", size.reference), [power] * 3))
        for effect, slopes in terms:
            order = data.covariates[effect.covariate].cpu().sort()
            ends = [round(x * (len(data) - 1)) for x in (0.05, 0.95)]
            places: dict[str, Any]
            places = {f"= {order.values[i]:.3g}": effect.term(data)[order.indices[i]] for i in ends}
            if effect.form in ("level", "below"):
                places = {f"{'=' if effect.form == 'level' else '<'} {effect.reference}": 1.0}
            for text, term in places.items():
                ratio, *interval = (math.exp(slope * term) for slope in slopes)
                text = f"{effect.site.replace(' ', ', ')}: {effect.covariate} {text}"
                rows.append((text, ratio, min(interval), max(interval)))
        return rows

    def _size(self, site: str, size: str) -> list[str]:
        power = self.structure.power_of(site)
        return [size if power == 1 else f"{size}**{power:g}"] if power else []

    @property
    def _arguments(self) -> list[str]:
        words = re.findall(r"\w+", " ".join(["v", *self.structure.rates.values()]))
        return [name for name in self.structure.parameters if name in words]

    @property
    def _rerouted(self) -> list[str]:
        """What the table's doses have to be told."""
        moved = self.facts.compartments != (0,) and not self.structure.mixed
        return ["compartment=0"] * moved + ["rate=-2"] * (self.structure.absorption == "zero-order")

    @property
    def _floor(self) -> float:
        """Of the noise. Without it, a 0 where 0 is predicted has an infinite likelihood."""
        noise, facts = self.structure.noise, self.facts
        vanishing = noise in ("proportional", "power") or (noise == "combined" and facts.zeros)
        return float(f"{facts.least / (10 if facts.zeros else 1000):.1g}") if vanishing else 0.0

    def _sample(self, site: str) -> str:
        value = self.start[site]
        if site == "imax":
            share = min(max(value, 0.2), 0.8)
            return f'pyro.sample("imax", dist.Beta({8 * share:.2g}, {8 - 8 * share:.2g}))'
        if site == "e0" and self.facts.signed:
            return f'pyro.sample("e0", dist.Normal({value:.3g}, {self.facts.swing / 4:.2g}))'
        return f'positive("{site}", {value:.3g}{", 1.0" * (site in self.structure.noises)})'

    def _body(self) -> Iterator[str]:
        structure, factors = self.structure, dict[str, list[str]]()
        yield f'"""{self!r}."""'
        yield from (f"{site} = {self._sample(site)}[..., None]" for site in structure.noises)
        if size := structure.allometry:
            yield f"size = data.covariates[{_quoted(size.covariate)}] / {size.reference:g}"
        for index, effect in enumerate(structure.effects, 1):
            name, start = effect.covariate, self.start.get(effect.name, 0.0)
            prior = f"dist.Normal({start:.3g}, {PRIOR_SD})"
            yield f"effect{index} = pyro.sample({_quoted(effect.name)}, {prior})"
            level = _quoted(effect.reference)
            if name in self.facts.texts:
                level = f"data.levels[{_quoted(name)}].index({level})"
            factor = effect.factor(f"effect{index}", f"data.covariates[{_quoted(name)}]", level)
            factors.setdefault(effect.site, []).append("torch." * (factor[0] == "e") + factor)

        def define(site: str) -> Iterator[str]:
            yield f"{site} = " + " * ".join([self._sample(site), *self._size(site, "size")])
            yield from (f"{site} = {site} * {factor}" for factor in factors.get(site, ()))

        for site in (x for x in structure.parameters if x in structure.shared):
            yield from define(site)
        if self._rerouted:
            yield f"doses = dataclasses.replace(data.doses, {', '.join(self._rerouted)})"
        yield 'with pyro.plate("subjects", len(data)):'
        lines = [line for site in structure.varying for line in define(site)]
        lines += [f'{x} = {x} * lw.by_occasion("{x}_occasion", data)' for x in structure.occasions]
        yield from (f"    {line}" for line in [*lines, *self._solve(), *self._observe()])

    def _solve(self) -> Iterator[str]:
        structure, states = self.structure, list(self.structure.rates)
        options = ["doses=doses" if self._rerouted else "doses=data.doses"]
        options += ["lag={0: lag}"] * structure.lag + ["bioavailability={0: f}"] * structure.mixed
        options += ["duration=duration"] * (structure.absorption == "zero-order")
        yield f"initial = torch.zeros(len(data), {len(states)})"
        if structure.response == "turnover":
            yield f"initial = initial + e0[..., None] * torch.eye({len(states)})[-1]"
        yield f"args = {', '.join(self._arguments)}"
        yield f"states = lw.solve_ode(rates, initial, data.times, args=args, {', '.join(options)})"
        yield f"c = states[..., {states.index('central')}] / v[..., None]"

    def _observe(self) -> Iterator[str]:
        structure, (level, *others) = self.structure, self.facts.channels
        scale = _SCALES[structure.noise]
        if structure.noise in ("log-normal", "power"):
            yield f"c = c.clamp(min={self.facts.least / 1000:.1g})"
        if self._floor:
            scale = scale if structure.noise == "combined" else f"({scale})"
            scale = f"{scale}.clamp(min={self._floor:g})"
        family = "LogNormal(c.log()" if structure.noise == "log-normal" else "Normal(c"
        yield f"noisy = dist.{family}, {scale})"
        channel = f", channel={_quoted(level)}" * bool(others)
        observe = f'lw.observe("concentration", noisy, data{channel})'
        if not structure.response:
            yield f"return {observe}"
            return
        yield f"level = {observe}"
        yield from ["ce = states[..., -1]"] * (structure.response == "effect-compartment")
        direct = re.sub(r"\b(e0|emax|ec50)\b", r"\1[..., None]", structure.direct_response)
        yield f"response = {'states[..., -1]' if structure.response == 'turnover' else direct}"
        yield "noisy = dist.Normal(response, response_noise)"
        yield f'return level, lw.observe("response", noisy, data, channel={_quoted(others[0])})'


def _quoted(word: Any) -> str:
    """The only way by which a user's text enters the source."""
    text = repr(word)
    return f'"{text[1:-1]}"' if text[0] == "'" and '"' not in text else text


def _notation(formula: str) -> str:
    formula = re.sub(r" ?\*\* ?", "^", formula).replace(" * ", " · ").replace(" == ", " is ")
    return re.sub(r"(?<= )-", "\N{MINUS SIGN}", formula)


@lru_cache(maxsize=128)
def _function(source: str) -> Callable[[Trajectories], Any]:
    names: dict[str, Any] = {}
    exec(compile(source, "<library model>", "exec"), names)
    return names["model"]
