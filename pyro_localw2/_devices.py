"""Errors for mixed devices and exhausted device memory that name the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def common_device(**tensors: torch.Tensor | None) -> torch.device:
    """The one device of the named tensors. ``None`` is skipped; no tensor at all means the CPU.

    >>> common_device(observed=torch.zeros(2), mask=None)
    device(type='cpu')
    """
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    distinct = set(devices.values())
    if len(distinct) <= 1:
        return distinct.pop() if distinct else torch.device("cpu")
    places = ", ".join(f"{name} is on {device}" for name, device in devices.items())
    target = next(device for device in devices.values() if device.type != "cpu")
    raise ValueError(
        f"The tensors are on different devices: {places}. "
        f'Move them all to one, for example with .to("{target}").'
    )


@contextmanager
def device_memory(task: str, remedy: str = "Use a smaller batch_size") -> Iterator[None]:
    """Say what ran out of device memory, and what to change."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(
            f"The device ran out of memory while {task}. "
            f'{remedy}, or move the tensors to the CPU with .to("cpu").'
        ) from error
