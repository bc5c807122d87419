"""The prediction for the typical subject of each design."""

from contextlib import suppress

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ...model.observations import unwrapped
from ...model.plates import Message
from ...model.run import Run, Values, is_parameter
from ..running import Fitted

_DRAWS, _PATHS = (201, 4001), 201


def typical_predictions(fitted: Fitted) -> Tensor:
    """``(N, T, D)`` at every site's median, so that subjects of one design have the same."""
    table, count = fitted.bound.subjects.table, len(fitted.bound)
    given = [x.encoding.of_values(table, count) for x in fitted.fit.learned.populations]
    inputs = torch.cat([torch.zeros(count, 1), *(x.cpu() for x in given if x is not None)], 1)
    distinct, kind = inputs.unique(dim=0, return_inverse=True)
    rows = torch.empty(len(distinct), dtype=torch.long).scatter_(0, kind, torch.arange(count))
    draws = min(max(2**19 // len(rows), _DRAWS[0]), _DRAWS[1])
    copies = _PATHS if fitted.bound.plain.stochastic else 1
    medians = {
        name: x.unflatten(0, (draws, -1)).median(0).values[kind].expand(copies, count, *x.shape[1:])
        for name, x in fitted.own(rows, draws).values.items()
    }

    def read(run: Run) -> Values:
        return {"": run.moment("mean").masked_fill(run.failed()[..., None, None], torch.nan)}

    with _Medians():
        return fitted.map(read, copies, medians)[""].nanmedian(0).values


class _Medians(Messenger):
    """Of the sites that the model draws itself."""

    def _pyro_sample(self, msg: Message) -> None:
        if msg["value"] is None and is_parameter(msg):
            fn = unwrapped(msg["fn"])
            with suppress(NotImplementedError):
                msg["value"] = fn.mode
            with suppress(NotImplementedError):
                msg["value"] = fn.icdf(torch.full_like(fn.sample(), 0.5))
