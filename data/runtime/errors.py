"""The exception for user errors, and the formatting of error messages."""

import errno
from collections.abc import Iterable

MAX_LISTED_CHOICES = 12  # keeps a message to one or two lines
WINDOWS_IN_USE_CODES = (5, 32, 1224)  # access denied, sharing violation, and file with a mapped section


class NichelensError(Exception):
    """An error that the user can fix.

    Commands and pages show its message without a traceback, so the message must name the offending value and say
    what to do.
    """


class NoExpressionError(NichelensError):
    """Raised by `Dataset.require_expression` for a dataset that has cells but no genes."""


def format_choices(names: Iterable[object]) -> str:
    """Return `names` quoted and comma-separated, truncated after `MAX_LISTED_CHOICES`, or "none" if there are none."""
    quoted_names = [repr(name) for name in names]
    omitted_count = len(quoted_names) - MAX_LISTED_CHOICES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(quoted_names[:MAX_LISTED_CHOICES]) + suffix or "none"


def is_disk_full_error(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def format_error(error: Exception) -> str:
    """Return the message to show to the user for any exception that ended a command, job or request."""
    if isinstance(error, NichelensError):
        return str(error)
    if isinstance(error, MemoryError):
        return "The machine ran out of memory. Close other programs or use a larger machine, then start it again."
    if is_disk_full_error(error):
        return "The disk is full. Free some space, then start it again."
    if isinstance(error, OSError) and getattr(error, "winerror", None) in WINDOWS_IN_USE_CODES:
        return (
            f"Cannot access {error.filename}: {error.strerror}. Windows cannot move or delete a file that a program "
            "has open. If Nichelens has it open, stop the server, and try again with a command or a new server."
        )
    if isinstance(error, OSError) and error.filename:
        return f"Cannot access {error.filename}: {error.strerror}. Check its disk and permissions, then try again."
    return f"Unexpected error: {type(error).__name__}: {error}"
