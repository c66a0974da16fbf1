"""Parse the additional sbatch options of the Slurm settings."""

import re
from collections.abc import Iterable

from nichelens.data.runtime.errors import NichelensError

OPTION_PATTERN = re.compile(r"(?P<name>[a-z][a-z0-9-]*)(=(?P<value>.+))?", re.DOTALL)
# The flag of `nichelens slurm` for each sbatch option that has one.
DEDICATED_FLAGS = {
    "account": "--account",
    "constraint": "--constraint",
    "cpus-per-task": "--cpus",
    "mem": "--memory",
    "partition": "--partition",
    "qos": "--qos",
    "time": "--hours",
}
# With another value of one of these, the job could not be found, monitored or requeued, or would run several times.
RESERVED_NAMES = (
    *("array", "chdir", "clusters", "error", "job-name", "no-requeue", "nodes", "ntasks", "ntasks-per-node"),
    *("open-mode", "output", "parsable", "quiet", "signal", "test-only", "wait", "wrap"),
)


def parse_sbatch_options(options: Iterable[str]) -> dict[str, str | bool]:
    """Return the value of each option by name, or True if it has none. An option is NAME or NAME=VALUE."""
    values: dict[str, str | bool] = {}
    for option in options:
        if not (match := OPTION_PATTERN.fullmatch(option)):
            raise NichelensError(f"The sbatch option {option!r} must be NAME or NAME=VALUE, with the long name.")
        name = match["name"]
        if name in DEDICATED_FLAGS:
            raise NichelensError(f"The sbatch option {name!r} has its own setting. Use {DEDICATED_FLAGS[name]}.")
        if name in RESERVED_NAMES:
            raise NichelensError(f"The sbatch option {name!r} cannot be set, because Nichelens depends on its value.")
        values[name] = match["value"] or True
    return values
