"""Find out from the output of a Slurm job why it ended. This needs no accounting database."""

import re

SUBMITIT_LINE_PATTERN = re.compile(r"submitit (INFO|WARNING)\b")
ATTEMPT_START_PATTERN = re.compile(r"^submitit INFO .*Starting with", re.MULTILINE)
KILL_CAUSE_PATTERN = re.compile(r"^.*(?:DUE TO [A-Z]|oom[-_]kill|Out Of Memory|not requeued because).*$", re.MULTILINE)


def remove_submitit_lines(log: str) -> str:
    """Return `log` without submitit's routine messages."""
    return "".join(line for line in log.splitlines(keepends=True) if not SUBMITIT_LINE_PATTERN.match(line))


def find_kill_cause(log: str) -> str | None:
    """Return the line that says why Slurm killed the last attempt of the job, or None."""
    match = KILL_CAUSE_PATTERN.search(ATTEMPT_START_PATTERN.split(log)[-1])
    return match[0].strip() if match else None


def find_last_error(log: str) -> str | None:
    """Return the last line of `log`, or None. Errors of srun are a last resort, as most give only an exit code."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    other_lines = [line for line in lines if not line.startswith("srun:")]
    srun_errors = (line for line in lines if line.startswith(("srun: error", "srun: fatal")))
    return other_lines[-1] if other_lines else next(srun_errors, None)
