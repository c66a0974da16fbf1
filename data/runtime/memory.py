"""The memory limit of this process, and the check that a computation fits within it."""

import math
import os

import psutil

from nichelens.data.runtime.cgroups import read_memory_limits
from nichelens.data.runtime.errors import NichelensError

MEMORY_LIMIT_VARIABLE = "NICHELENS_MEMORY_GB"


def get_memory_limit_bytes() -> float:
    """Return the physical memory, or a lower cgroup limit from a container, systemd or Slurm.

    The environment variable NICHELENS_MEMORY_GB overrides both.
    """
    if not (limit_gb := os.environ.get(MEMORY_LIMIT_VARIABLE)):
        return min([psutil.virtual_memory().total, *read_memory_limits()])
    try:
        return float(limit_gb) * 1e9
    except ValueError:
        raise NichelensError(f"{MEMORY_LIMIT_VARIABLE} must be a number of gigabytes, not {limit_gb!r}.") from None


def check_memory(description: str, required_bytes: float, limit_bytes: float | None = None) -> None:
    """Raise NichelensError if a computation needs more memory than is available.

    Parameters
    ----------
    description
        The name of the computation, which starts the error message.
    required_bytes
        Its estimated peak memory.
    limit_bytes
        The available memory. The default is the limit of this process.
    """
    limit_bytes = limit_bytes or get_memory_limit_bytes()
    if required_bytes > limit_bytes:
        raise NichelensError(
            f"{description} needs about {format_bytes(required_bytes)} of memory, but the limit is "
            f"{format_bytes(limit_bytes)}. Use a subset of the data, a larger machine, or more memory on a cluster "
            "(nichelens slurm)."
        )


def format_bytes(n_bytes: float) -> str:
    """Return a size in decimal units, such as "1.5 GB"."""
    for unit, unit_bytes in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6):
        if n_bytes >= unit_bytes:
            return f"{n_bytes / unit_bytes:.1f} {unit}"
    return f"{math.ceil(n_bytes / 1e3)} kB"
