"""Name the temporary files of atomic writes, and remove those that a killed process left in a user's directory.

A name identifies its writer by host and process id. A lock file would not do, because the directory of an export may
be on a file system whose locks are missing, or are local to each host.
"""

import os
import re
import shutil
import socket
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

from nichelens.data.store.filesystem import is_directory, list_directory, walk_files

UNFINISHED_PREFIX = ".unfinished-"  # starts the name of a temporary file
HOST_TAG = f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
# Earlier versions wrote neither the host nor the pid.
NAME_PATTERN = re.compile(re.escape(UNFINISHED_PREFIX) + r"((?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-)?[0-9a-f]{32}\b")
MAX_IDLE_S = 24 * 3600  # after this time without a write, the writer is presumed dead, whatever its host


def create_temporary_path(target: Path) -> Path:
    """Return an unused path beside `target`, with the same suffix."""
    return target.with_name(f"{UNFINISHED_PREFIX}{HOST_TAG}-{os.getpid()}-{uuid.uuid4().hex}{target.suffix}")


def remove_abandoned_paths(directory: Path) -> None:
    """Remove the files and directories in `directory` that `create_temporary_path` named and whose writer died."""
    with suppress(PermissionError):  # a directory may be writable but not listable
        for path in list_directory(directory, UNFINISHED_PREFIX + "*"):
            with suppress(OSError):  # it belongs to another user, or another process has removed it
                if not _is_abandoned(path):
                    continue
                if is_directory(path):
                    shutil.rmtree(path)
                else:
                    path.unlink()


def _is_abandoned(path: Path) -> bool:
    if not (match := NAME_PATTERN.match(path.name)):
        return False
    if match["host"] == HOST_TAG and not psutil.pid_exists(int(match["pid"])):
        return True
    return all(entry.stat().st_mtime < time.time() - MAX_IDLE_S for entry in (path, *walk_files(path)))
