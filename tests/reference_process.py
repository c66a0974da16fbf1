"""Run a reference implementation in a process in which numba compiles little, to save minutes on small inputs."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def _set_environment(variables):
    os.environ.update(variables)


def start_reference_process(**variables):
    """Return an executor of one process, which has these environment variables before it imports numba."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=_set_environment, initargs=(variables,))
