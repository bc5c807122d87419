"""Run kernels on a device, with errors for mixed devices and memory that name the remedy."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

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


@cache
def has_kernels() -> bool:
    """Whether numba can compile for the GPU. If not, say once that the CPU does the work."""
    try:
        from numba import cuda

        cuda.compile_ptx_for_current_device(lambda: None, ())
    except Exception as error:  # each missing part of the toolkit has an error of its own
        warnings.warn(
            f"The tensors are on a GPU that numba cannot compile for ({error}), so transport and "
            'ODEs are solved on the CPU and copied back. Run pip install "pyro-localw2[gpu]", or '
            '"pyro-localw2[gpu-cu12]" if torch.version.cuda is 12.',
            stacklevel=2,
        )
        return False
    return True


def launch(kernel: Any, blocks: int, threads: int, tensors: Sequence[torch.Tensor]) -> None:
    """Run a ``numba.cuda`` kernel on tensors that are all on one device."""
    from numba import cuda

    device = tensors[0].device
    if device.type != "cuda":  # numba's simulator works on host memory
        kernel[blocks, threads](*(tensor.numpy() for tensor in tensors))
        return
    with torch.cuda.device(device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Grid size")  # a small study fills few blocks
        # On torch's stream, the kernel stays in order with the operations around it.
        stream = cuda.external_stream(torch.cuda.current_stream(device).cuda_stream)
        kernel[blocks, threads, stream](*(cuda.as_cuda_array(t, sync=False) for t in tensors))
