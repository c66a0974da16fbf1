"""Run a job as a detached process on this machine. This is the default launcher."""

import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec import Struct, field

RUNNER_MODULE = "nichelens.models.worker.runner"
START_TIMEOUT_S = 120  # how long a process on another host may take to acquire its lock
MAX_CREATE_TIME_ERROR_S = 30  # a larger difference between creation and launch time means that the pid was reused
# This script starts the runner and exits, so killing the submitter and all its children does not kill the runner.
# Windows has no sessions, so there the runner gets a hidden console of its own, which Ctrl+C does not reach.
DETACH_SCRIPT = (
    "import subprocess, sys; print(subprocess.Popen(sys.argv[1:], stdout=sys.stderr, start_new_session=True, "
    "creationflags=getattr(subprocess, 'CREATE_NO_WINDOW', 0)).pid)"
)


class LocalProcess(Struct, frozen=True):
    """The stored identity of a job's process."""

    host: str = field(name="host")
    pid: int = field(name="pid")
    launched_at: float = field(name="launched")

    @classmethod
    def launch(cls, job_directory: Path, log_path: Path) -> LocalProcess:
        """Start the runner for the job in `job_directory`, with its output appended to `log_path`."""
        detach_command = [sys.executable, "-I", "-S", "-c", DETACH_SCRIPT]
        # -P keeps the working directory off the import path.
        runner_command = [sys.executable, "-P", "-m", RUNNER_MODULE, str(job_directory)]
        with log_path.open("ab") as log_file:
            pid = subprocess.check_output(detach_command + runner_command, stdin=subprocess.DEVNULL, stderr=log_file)
        return cls(socket.gethostname(), int(pid), time.time())

    def is_alive(self) -> bool:
        """Return whether the process exists. Callers ask only while it holds no lock: at start-up or after its end."""
        if self.host != socket.gethostname():
            return time.time() - self.launched_at < START_TIMEOUT_S
        return self._find_process() is not None

    def stop(self) -> None:
        """Kill the process and its children. On another host this does nothing, and the job's cancel file stops it."""
        if parent := self._find_process():
            with suppress(psutil.Error):
                for process in parent, *parent.children(recursive=True):
                    process.kill()

    def _find_process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_pid_reused = abs(process.create_time() - self.launched_at) >= MAX_CREATE_TIME_ERROR_S
            if self.host == socket.gethostname() and not is_pid_reused and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None
