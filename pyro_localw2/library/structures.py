"""What a library model is made of, and the equations that follow from it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..data import Trajectories

ABSORPTIONS = ("bolus", "infusion", "first-order", "zero-order", "transit")
ELIMINATIONS = {"linear": ("cl",), "saturable": ("vmax", "km"), "mixed": ("cl", "vmax", "km")}
NOISES = {
    "additive": ("additive",),
    "proportional": ("proportional",),
    "combined": ("additive", "proportional"),
    "log-normal": ("log_noise",),
    "power": ("proportional", "power"),
}
RESPONSES = {"direct": (), "effect-compartment": ("ke0",), "turnover": ("kout",)}
ACTIONS = ("inhibits", "stimulates", "inhibits loss", "stimulates loss")
MEANINGS = {
    "cl": ("clearance", "flow"),
    "vmax": ("greatest rate of elimination", "dose/time"),
    "km": ("concentration at half of vmax", "value"),
    "v": ("central volume", "volume"),
    "q": ("flow to the second compartment", "flow"),
    "v2": ("second volume", "volume"),
    "q2": ("flow to the third compartment", "flow"),
    "v3": ("third volume", "volume"),
    "ka": ("rate of absorption", "1/time"),
    "duration": ("duration of absorption", "time"),
    "mtt": ("mean transit time", "time"),
    "lag": ("lag", "time"),
    "f": ("bioavailability", ""),
    "e0": ("baseline response", "response"),
    "emax": ("greatest effect", "response"),
    "imax": ("greatest inhibition", ""),
    "smax": ("greatest stimulation", ""),
    "ec50": ("concentration at half of the greatest effect", "value"),
    "ke0": ("rate of equilibration", "1/time"),
    "kout": ("rate of turnover", "1/time"),
    "additive": ("additive noise", "value"),
    "proportional": ("proportional noise", ""),
    "log_noise": ("noise of the logarithm", ""),
    "power": ("power of the noise", ""),
    "response_noise": ("noise of the response", "response"),
}
"""Each site's meaning, and its dimension."""


class Effect(NamedTuple):
    """The site's logarithm is linear in a term: "power", "linear", "level" or "below"."""

    site: str
    covariate: str
    form: str
    reference: Any
    """Where the term is 0; or the level at which, or below which, it is 1."""
    unit: float = 1.0
    """Of a linear term."""

    @property
    def name(self) -> str:
        sign = {"level": "=", "below": "<"}.get(self.form)
        return f"{self.site}_{self.covariate}" + (f"{sign}{self.reference}" if sign else "")

    def term(self, data: Trajectories) -> Tensor:
        values = data.covariates[self.covariate].cpu().double()
        if self.form == "power":
            return (values / self.reference).log()
        if self.form == "linear":
            return (values - self.reference) / self.unit
        if self.form == "below":
            return (values < self.reference).double()
        levels = data.levels.get(self.covariate)
        return (values == (levels.index(self.reference) if levels else self.reference)).double()

    def factor(self, effect: str, values: str, level: str) -> str:
        """As a formula in those three."""
        if self.form == "power":
            return f"({values} / {self.reference:g}) ** {effect}"
        if self.form == "linear":
            return f"exp({effect} * ({values} - {self.reference:g}) / {self.unit:g})"
        return f"exp({effect} * ({values} {'<' if self.form == 'below' else '=='} {level}))"


class Allometry(NamedTuple):
    """Volumes are proportional to the covariate, and flows to this power of it."""

    covariate: str
    reference: float
    power: float


@dataclass(frozen=True)
class Structure:
    """The arguments of `pk`. It is ``mixed`` if some doses bypass absorption."""

    absorption: str = "bolus"
    compartments: int = 1
    elimination: str = "linear"
    lag: bool = False
    transits: int = 3
    mixed: bool = False
    noise: str = "combined"
    response: str | None = None
    action: str = "inhibits"
    shared: frozenset[str] = frozenset({"km", "f", "emax", "imax", "smax"})
    allometry: Allometry | None = None
    effects: tuple[Effect, ...] = ()
    occasions: tuple[str, ...] = ()

    @property
    def parameters(self) -> list[str]:
        """Those of the dynamics, which may vary between subjects."""
        names = [*ELIMINATIONS[self.elimination], "v"]
        names += ["q", "v2", "q2", "v3"][: 2 * self.compartments - 2]
        names += {"first-order": ["ka"], "zero-order": ["duration"], "transit": ["ka", "mtt"]}.get(
            self.absorption, []
        )
        names += ["lag"] * self.lag + ["f"] * self.mixed
        if self.response:
            names += ["e0", self._greatest, "ec50", *RESPONSES[self.response]]
        return names

    @property
    def varying(self) -> list[str]:
        return [name for name in self.parameters if name not in self.shared]

    @property
    def noises(self) -> list[str]:
        return [*NOISES[self.noise], *["response_noise"] * bool(self.response)]

    @property
    def _greatest(self) -> str:
        return f"{self.action[0]}max" if self.response == "turnover" else "emax"

    def power_of(self, site: str) -> float:
        """Of size, under allometry."""
        flow = self.allometry.power if self.allometry else 0.0
        powers = {"flow": flow, "dose/time": flow, "volume": float(bool(self.allometry))}
        return powers.get(MEANINGS[site][1], 0.0)

    @property
    def rates(self) -> dict[str, str]:
        """Of each state, with ``c = central / v``. Doses enter the first, or else the second."""
        losses = {"cl": "cl * c", "vmax": "vmax * c / (km + c)"}
        central = "".join(f" - {losses[x]}" for x in self.parameters if x in losses)
        rates = {}
        peripherals = ("second", "q", "v2"), ("third", "q2", "v3")
        for state, q, v in peripherals[: self.compartments - 1]:
            rates[state] = f"{q} * (c - {state} / {v})"
            central += f" - {rates[state]}"
        if "ka" not in self.parameters:
            rates = {"central": "-" + central[3:]} | rates
        else:
            chain = [f"transit{i + 1}" for i in range(self.transits)] * ("mtt" in self.parameters)
            flows = [f"{self.transits} / mtt * {state}" for state in chain] + ["ka * depot"]
            links = zip([*chain, "depot"], ["", *flows], flows, strict=False)
            first, *rest = [(k, f"{into} - {out}" if into else f"-{out}") for k, into, out in links]
            rates = dict([first, ("central", "ka * depot" + central), *rates.items(), *rest])
        if self.response == "effect-compartment":
            rates["ce"] = "ke0 * (c - ce)"
        if self.response == "turnover":
            drug = f"(1 {self._sign} {self._greatest} * c / (ec50 + c))"
            loss = self.action.endswith("loss")
            rates["response"] = "kout * " + (
                f"(e0 - {drug} * response)" if loss else f"(e0 * {drug} - response)"
            )
        return rates

    @property
    def direct_response(self) -> str:
        driver = "c" if self.response == "direct" else "ce"
        return f"e0 {self._sign} emax * {driver} / (ec50 + {driver})"

    @property
    def _sign(self) -> str:
        return "-" if self.action.startswith("inhibits") else "+"

    def __str__(self) -> str:
        route = "intravenous" if self.absorption == "bolus" else f"{self.absorption} absorption"
        parts = [
            ("one compartment", "two compartments", "three compartments")[self.compartments - 1],
            route + " with a lag" * self.lag,
            f"{self.elimination} elimination",
            f"{self.noise} noise",
        ]
        parts += [f"{self.response} response (the drug {self.action})"] * bool(self.response)
        return ", ".join(parts)
