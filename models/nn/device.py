"""Device selection with a fall-back to the CPU, transfers to the device, seeding and thread limits."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse

from nichelens.data.core.outputs import Output
from nichelens.data.runtime.progress import Progress
from nichelens.models.nn.arrays.dense import DeviceArray
from nichelens.models.nn.arrays.sparse import DeviceCsr
from nichelens.models.nn.arrays.tensors import convert_to_tensor
from nichelens.models.stats.arrays import is_on_device

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
MAX_REASON_LENGTH = 200  # characters of torch's error message in a note

_current_device = CPU  # global like torch's seed and thread count, so that worker threads see it


def get_device() -> torch.device:
    """Return the device of the innermost `use_device` block, or the CPU."""
    return _current_device


@contextmanager
def use_device(device: torch.device) -> Iterator[None]:
    """Make `device` the target of `to_device` and of new networks inside the block.

    Every device other than `CPU` gets `DeviceArray`s. That includes "cpu:0", which runs the GPU's code without a GPU.
    """
    global _current_device
    previous_device, _current_device = _current_device, device
    try:
        yield
    finally:
        _current_device = previous_device


def find_accelerator(name: str) -> torch.device | None:
    """Return the device that `name` selects, or None if that is the CPU or is unavailable. "auto" selects only CUDA."""
    if name in ("auto", "cuda") and torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps") if name == "mps" and torch.backends.mps.is_available() else None


def run_on_device[OutputT: Output](name: str, compute_output: Callable[[], OutputT], progress: Progress) -> OutputT:
    """Call `compute_output` on the device `name`, and record that device in the output.

    If the device is unavailable, fails or is out of memory, the call is repeated on the CPU, where it resumes from its
    checkpoints, and the output gets a note.
    """
    if device := find_accelerator(name):
        try:
            with use_device(device):
                return replace(compute_output(), computed_on=_describe_device(device))
        except torch.OutOfMemoryError:
            problem = "The GPU ran out of memory"
        except (RuntimeError, TypeError) as error:  # torch's errors for drivers, missing kernels and unsupported types
            log.warning("The computation on %s failed.", device, exc_info=True)
            problem = f"The GPU failed ({str(error).partition('\n')[0][:MAX_REASON_LENGTH].rstrip('.')})"
        finally:
            _release_memory(device)
    elif name in ("auto", "cpu"):
        return compute_output()
    else:
        problem = f"PyTorch found no {name.upper()} device"
    note = f"{problem}, so the CPU was used instead."
    progress.log_message(note)
    output = compute_output()
    return replace(output, notes=[*output.notes, note])


def _describe_device(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def _release_memory(device: torch.device) -> None:
    """Return cached memory to the driver, because a notebook's process outlives its fits."""
    if device.type == "cuda":
        gc.collect()
        with suppress(RuntimeError):  # after some errors, every CUDA call fails
            torch.cuda.empty_cache()


def to_device(array: Any) -> Any:
    """Copy a dense or CSR array to the current device. On the CPU, return `array` itself."""
    if _current_device == CPU or is_on_device(array):
        return array
    if sparse.issparse(array):
        return DeviceCsr((to_device(array.data), to_device(array.indices), to_device(array.indptr)), array.shape)
    return DeviceArray(convert_to_tensor(array, _current_device, array.dtype))


def view_as_tensor(array: Any) -> torch.Tensor:
    """Return a tensor that shares the memory of a NumPy array or a `DeviceArray`."""
    return array.tensor if isinstance(array, DeviceArray) else torch.from_numpy(array)


def to_array(tensor: torch.Tensor, like: Any) -> Any:
    """Return `tensor` as a `DeviceArray` if the array `like` is on a device, and otherwise as a NumPy array."""
    return DeviceArray(tensor.detach()) if is_on_device(like) else tensor.detach().cpu().numpy()


def to_tensor(values: Any, dtype: Any = np.float32, device: torch.device | None = None) -> torch.Tensor:
    """Convert `values` to a tensor on `device`, by default the current one, without a copy where possible."""
    device = device or _current_device
    if isinstance(values, DeviceArray):
        return convert_to_tensor(values.tensor, device, dtype)
    if device.type == "cpu":
        return torch.from_numpy(np.require(values, dtype, "W"))
    return convert_to_tensor(values, device, dtype)


@contextmanager
def fixed_seed(seed: int) -> Iterator[None]:
    """Seed the CPU and the current device inside the block, and restore their random states afterwards."""
    # `torch.manual_seed` would also seed all other GPUs, whose state cannot be saved without allocating memory on them.
    gpus = [_current_device] if _current_device.type in ("cuda", "mps") else []
    with torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cuda"):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.get_device_module(gpu).manual_seed(seed)
        yield


@contextmanager
def single_thread() -> Iterator[None]:
    """Limit torch to one thread inside the block.

    Small tensors gain nothing from more threads, and on a busy machine the threads block each other at every step.
    """
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous_thread_count)
