"""Convert NumPy's types and values to those of a torch device."""

from functools import cache
from typing import Any

import numpy as np
import torch

TORCH_DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
}
NUMPY_DTYPES = {torch_dtype: numpy_dtype for numpy_dtype, torch_dtype in TORCH_DTYPES.items()}
BYTES_PER_BLOCK_SCALE, MAX_BLOCK_SCALE = 12e9, 6


@cache
def get_block_scale(device: torch.device) -> int:
    """Return the factor on the CPU's block sizes. Larger blocks need fewer kernel launches, and more memory."""
    if device.type != "cuda":
        return 1
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    return int(np.clip(total_bytes // BYTES_PER_BLOCK_SCALE, 1, MAX_BLOCK_SCALE))


def get_torch_dtype(dtype: Any, device: torch.device) -> torch.dtype:
    """Return the type that represents NumPy's `dtype` on `device`. MPS has no float64."""
    torch_dtype = TORCH_DTYPES[np.dtype(dtype)]
    return torch.float32 if torch_dtype == torch.float64 and device.type == "mps" else torch_dtype


def convert_to_tensor(values: Any, device: torch.device, dtype: Any) -> torch.Tensor:
    """Return a tensor, a number or a host array as a tensor on `device`, with NumPy's `dtype`."""
    torch_dtype = get_torch_dtype(dtype, device)
    if isinstance(values, torch.Tensor):
        return values.to(device, torch_dtype)
    if np.isscalar(values):
        return torch.full((), np.dtype(dtype).type(values).item(), dtype=torch_dtype, device=device)
    values = np.asarray(values, NUMPY_DTYPES[torch_dtype], order="C")
    if device.type == "cuda" and values.flags.writeable:
        # The driver stages pageable memory before the call returns, so the host need not wait for queued kernels.
        return torch.from_numpy(values).to(device, non_blocking=True)
    return torch.tensor(values, device=device)
