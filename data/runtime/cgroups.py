"""Read the resource limits that a container, systemd or Slurm sets through Linux control groups."""

import os
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


def read_memory_limits() -> list[int]:
    """Return the memory limits, in bytes, of this process's cgroups and of all their ancestors."""
    return [
        limit
        for directory in _list_directories("memory")
        for limit in _read_integers(directory, "memory.max", "memory.limit_in_bytes")  # cgroup v2 and v1
    ]


def read_cpu_quotas() -> list[float]:
    """Return the CPU quotas, in CPUs, of this process's cgroups and of all their ancestors."""
    file_names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # cgroup v2 has both numbers in the first file
    pairs = (_read_integers(directory, *file_names) for directory in _list_directories("cpu"))
    return [pair[0] / pair[1] for pair in pairs if len(pair) == 2]


def _list_directories(controller: str) -> list[Path]:
    if not os.access(CGROUP_MEMBERSHIP_FILE, os.R_OK):
        return []
    directories = []
    for line in os.fsdecode(CGROUP_MEMBERSHIP_FILE.read_bytes()).splitlines():
        _, controllers, cgroup = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2 names no controller
            path = Path(cgroup.lstrip("/"))
            directories += [CGROUP_ROOT / controllers / directory for directory in (path, *path.parents)]
    return directories


def _read_integers(directory: Path, *file_names: str) -> list[int]:
    """Return the integers in those files that exist, without "max" and -1, which mean that there is no limit."""
    paths = [directory / name for name in file_names if os.access(directory / name, os.R_OK)]
    return [int(field) for path in paths for field in path.read_bytes().split() if field.isdigit()]
