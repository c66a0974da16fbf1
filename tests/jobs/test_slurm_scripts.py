"""The batch script and the reported state of a Slurm job, with stand-ins for Slurm's commands."""

import errno
import fcntl
import os
import subprocess
from contextlib import nullcontext

import pytest

from nichelens.dashboard.components.job_status import render_job_progress
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.jobs.job import KILLED_MESSAGE
from nichelens.models.jobs.launchers import slurm
from nichelens.models.jobs.launchers.slurm import SlurmSettings
from nichelens.models.jobs.queue import find_task_job, submit_task, validate_resources
from nichelens.models.jobs.records import JobStatus
from nichelens.models.tasks.denoise import Denoise
from tests.jobs.probes import ProbeTask
from tests.server.clients import run_command


@pytest.fixture
def set_command(library, tissue, tmp_path, monkeypatch):
    """Enable Slurm. `set_command(name, script)` replaces one of its commands with a shell script."""
    (directory := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "SQUEUE_INTERVAL_S", 0)

    def write_command(name, script):
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)

    for name in "srun", "squeue", "scancel", "scontrol":
        write_command(name, "")
    write_command("sbatch", "echo Submitted batch job 7")
    SlurmSettings(n_cpus=3).save(library)
    return write_command


def submit_and_read_directives(tissue, tag="a"):
    script = (submit_task(ProbeTask(tag=tag), tissue).directory / "slurm" / "7_submission.sh").read_text()
    return [line.removeprefix("#SBATCH --") for line in script.splitlines() if line.startswith("#SBATCH")]


@pytest.mark.usefixtures("set_command")
def test_options_reach_the_script_and_can_be_removed(library, tissue):
    assert not [line for line in submit_and_read_directives(tissue) if "wckey" in line]
    options = "--sbatch-option=--exclusive --sbatch-option gres=gpu:a100:1 --sbatch-option mem-per-cpu=2G"
    output = run_command(library, f"slurm --gpus 1 --qos long --constraint a100|h100 {options}").output
    assert "qos long, constraint a100|h100, sbatch options --exclusive --gres=gpu:a100:1 --mem-per-cpu=2G" in output
    directives = submit_and_read_directives(tissue, "b")
    assert {"qos=long", "constraint='a100|h100'", "exclusive"} <= set(directives)
    assert [line for line in directives if line.startswith(("gres", "mem"))] == ["gres=gpu:a100:1", "mem-per-cpu=2G"]
    run_command(library, "slurm --qos= --constraint= --sbatch-option=")
    assert SlurmSettings.from_library(library) == SlurmSettings(n_cpus=3, n_gpus=1)


@pytest.mark.usefixtures("set_command")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sbatch_options": ("output=job.log",)}, "Nichelens depends on"),
        ({"sbatch_options": ("time=5",)}, "Use --hours"),
        ({"sbatch_options": ("-p gpu",)}, "NAME or NAME=VALUE"),
        ({"sbatch_options": ("comment=two\nlines",)}, "line break"),
        ({"qos": "two\nlines"}, "line break"),
    ],
)
def test_invalid_option_is_refused(library, settings, message):
    with pytest.raises(NichelensError, match=message):
        SlurmSettings(**settings).save(library)
    assert SlurmSettings.from_library(library) == SlurmSettings(n_cpus=3)


@pytest.mark.usefixtures("set_command")
@pytest.mark.parametrize(
    ("n_gpus", "option", "has_gpu"),
    [
        (0, "exclusive", False),
        (1, "exclusive", True),
        (0, "gres=gpu:a100:1", True),
        (0, "gpus-per-node=1", True),
        (1, "gres=scratch:10G", False),
    ],
)
def test_cuda_is_refused_if_the_job_would_have_no_gpu(library, tissue, n_gpus, option, has_gpu):
    SlurmSettings(n_gpus=n_gpus, sbatch_options=(option,)).save(library)
    validate_resources(Denoise(), tissue)
    with nullcontext() if has_gpu else pytest.raises(NichelensError, match="nichelens slurm --gpus 1"):
        submit_task(Denoise(device="cuda"), tissue)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("JobHeldAdmin", "Waiting in the queue (Slurm: JobHeldAdmin)"),
        ("launch failed requeued held", "Waiting in the queue (Slurm: launch failed requeued held)"),
        ("None", "Waiting in the queue"),
    ],
)
def test_pending_job_shows_reason(tissue, set_command, reason, expected):
    set_command("squeue", f"echo '6 Priority'; echo '7 {reason}'")
    assert render_job_progress("job", submit_task(ProbeTask(), tissue).get_status()).text == expected


@pytest.mark.parametrize(
    "cause",
    ["slurmstepd: error: execve(): /env/bin/python: No such file or directory", "ImportError: libm.so.6: not found"],
)
@pytest.mark.usefixtures("set_command")
def test_failure_before_runner_reports_cause_and_log(tissue, cause):
    job = submit_task(ProbeTask(), tissue)
    assert "left no log" in job.get_status().error
    lines = ["submitit INFO (10:00) - Loading pickle", cause, "srun: error: node1: task 0: Exited with exit code 2"]
    (job.directory / "slurm" / "7_0_log.out").write_text("\n".join(lines))
    status = job.get_status()
    assert (status.state, cause in status.error, "memory" in status.error) == ("failed", True, False)
    assert job.read_log().splitlines() == lines[1:]


@pytest.mark.usefixtures("set_command")
def test_killed_job_reports_only_the_cause_of_its_last_attempt(tissue):
    job = submit_task(ProbeTask(), tissue)
    job.write_status(JobStatus("running"))
    log_path = job.directory / "slurm" / "7_0_log.out"
    earlier_attempt = "slurmstepd: error: *** STEP 7.0 CANCELLED DUE TO PREEMPTION ***\nsubmitit INFO - Starting with\n"
    log_path.write_text(earlier_attempt)
    assert job.get_status().error == KILLED_MESSAGE
    log_path.write_text(earlier_attempt + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n")
    assert "Detected 1 oom_kill event" in job.get_status().error


def test_unparsable_sbatch_output_fails_the_job_with_that_output(tissue, set_command):
    set_command("sbatch", "echo Your allocation has expired")
    with pytest.raises(NichelensError, match="Your allocation has expired"):
        submit_task(ProbeTask(), tissue)
    assert "allocation has expired" in find_task_job(ProbeTask(), tissue).get_status().error


@pytest.mark.parametrize(
    ("exit_code", "preempt_time", "is_requeued"), [(143, "2027-01-08T10:00", True), (143, None, False), (0, "2", False)]
)
def test_script_limits_threads_and_requeues_only_after_preemption(
    tissue, set_command, exit_code, preempt_time, is_requeued
):
    set_command("srun", f'echo "threads $OMP_NUM_THREADS $OPENBLAS_NUM_THREADS"; exit {exit_code}')
    set_command(
        "scontrol", f'[ "$1" = show ] && echo "PreemptEligibleTime=2027 PreemptTime={preempt_time}" || echo "$@"'
    )
    script_path = submit_task(ProbeTask(), tissue).directory / "slurm" / "7_submission.sh"
    environment = os.environ | {"SLURM_JOB_ID": "7", "OMP_NUM_THREADS": "64"}
    process = subprocess.run(["bash", script_path], env=environment, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stdout) == (exit_code, "threads 3 3\n" + "requeue 7\n" * is_requeued)


@pytest.mark.usefixtures("set_command")
def test_slurm_is_refused_on_file_system_without_flock(library, monkeypatch):
    def raise_not_implemented(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", raise_not_implemented)
        assert "does not support flock" in run_command(library, "slurm --cpus 5").output
    assert SlurmSettings.from_library(library).n_cpus == 3
