"""When each of a subject's occasions begins."""

import torch
from torch import Tensor

from .doses import Doses, dosing_span
from .stepwise import Stepwise


def count_occasions(column: Stepwise | None, doses: Doses | None, start: Tensor) -> Stepwise | None:
    """Each subject's occasion from 0, by the changes of a column or else by its resets.

    There is one step for each occasion of the subject with most. None if nobody has two.
    """
    if column is not None:
        times, fresh = column.times[..., 1:].double(), column.values.diff() != 0
        if column.hold == "next":
            times = column.times[..., :-1].nextafter(column.times.new_tensor(torch.inf)).double()
    elif doses is not None and doses.reset.any():
        times = doses.times.masked_fill(~doses.reset, torch.inf).sort().values
        before = torch.nn.functional.pad(times, (1, -1), value=-torch.inf)
        first = torch.minimum(start.to(times), dosing_span(doses)[0].squeeze(0))
        fresh = times.isfinite() & (times > before) & (times > first[..., None])
    else:
        return None
    if not fresh.any():
        return None
    later = torch.where(fresh, times, torch.inf).sort().values[..., : int(fresh.sum(-1).max())]
    counts = torch.nn.functional.pad(later.isfinite().cumsum(-1), (1, 0))
    begins = torch.nn.functional.pad(later, (1, 0), value=float(later.min()) - 1)
    return Stepwise(begins.gather(-1, counts), counts.float())
