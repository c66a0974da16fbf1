"""Checkpoints from which an interrupted fit resumes with bit-identical results.

A fit resumes by running again from the start. Each step that the checkpoint covers returns its recorded value without
being computed, so the control flow repeats. After the last such step the training state is restored.

A checkpoint also resumes on another device, which has other random numbers and rounding from there on.
"""

import json
import os
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from nichelens.data.runtime.hashing import compute_digest
from nichelens.data.runtime.progress import RESUMING_MESSAGE, Progress
from nichelens.data.store.atomic_io import stage_file
from nichelens.data.store.filesystem import make_directory
from nichelens.models.nn.device import get_device

FORMAT_VERSION = 3  # part of the file name, so that a checkpoint in another format is never opened
SAVE_INTERVAL_S = 30.0  # the environment variable NICHELENS_CHECKPOINT_SECONDS overrides it


class Stateful(Protocol):
    """Training state in the form of nested dicts and lists of tensors, arrays and JSON scalars.

    The keys are stored in the checkpoint, so they are written out and never derived from attribute names.
    """

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Checkpointer:
    """Run the steps of a fit, and periodically save their return values with the training state.

    Parameters
    ----------
    progress
        Its `checkpoint` path locates the file. If that is None, nothing is read or written.
    trainer
        The state to save, in addition to torch's random state. It must change only inside a step.
    identity
        Arrays that tell this fit from others with the same path. They must be equal on every device.
    """

    def __init__(self, progress: Progress, trainer: Stateful, identity: Sequence[torch.Tensor | np.ndarray]) -> None:
        self._progress, self._trainer = progress, trainer
        self._save_interval_s = float(os.environ.get("NICHELENS_CHECKPOINT_SECONDS", SAVE_INTERVAL_S))
        self._last_save_time, self._n_saved_steps = time.monotonic(), 0
        self._step_values: list[Any] = []
        self._recorded_values: list[Any] = []
        self._recorded_state: dict[str, Any] = {}
        self._path = progress.checkpoint
        if self._path:
            # The name also hashes the state's keys and scalars, so a fit with another seed or model uses another file.
            arrays: dict[str, np.ndarray] = {}
            _encode_tree(list(identity), arrays)
            initial_state = _encode_tree(trainer.state_dict(), {})
            name = compute_digest(self._path.name, FORMAT_VERSION, initial_state, *arrays.values())
            self._path = self._path.with_name(f"{name}.npz")
            self._load(self._path)

    def run_step[**Arguments, Value](
        self, function: Callable[Arguments, Value], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Value:
        """Call `function`, or return its recorded value. The value must be None, a number or an array."""
        step_index = len(self._step_values)
        if step_index < len(self._recorded_values):
            self._step_values.append(self._recorded_values[step_index])
            if step_index == len(self._recorded_values) - 1:
                self._restore_state()
        else:
            self._step_values.append(function(*args, **kwargs))
            if time.monotonic() - self._last_save_time >= self._save_interval_s:
                self.save()
        return self._step_values[-1]

    def save(self) -> None:
        """Write the checkpoint, unless no step has run since it was last written."""
        if (path := self._path) is None or len(self._step_values) == self._n_saved_steps:
            return
        arrays: dict[str, Any] = {}
        tree = _encode_tree({"step_values": self._step_values, "state": self._get_state()}, arrays)
        with suppress(OSError):  # a full disk must not stop the fit
            make_directory(path.parent)
            with stage_file(path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, tree=np.frombuffer(json.dumps(tree).encode(), np.uint8), **arrays)
        self._last_save_time, self._n_saved_steps = time.monotonic(), len(self._step_values)

    def _load(self, path: Path) -> None:
        """Read the checkpoint. A missing or corrupt file is ignored, and the fit starts from step 0."""
        read_errors = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
        with suppress(*read_errors), path.open("rb") as file, np.load(file) as archive:
            arrays = dict(archive)
            checkpoint = _decode_tree(json.loads(arrays["tree"].tobytes()), arrays)
            self._recorded_values, self._recorded_state = checkpoint["step_values"], checkpoint["state"]
            self._n_saved_steps = len(self._recorded_values)

    def _get_state(self) -> dict[str, Any]:
        return {
            "trainer": self._trainer.state_dict(),
            "cpu_rng": torch.get_rng_state(),
            "cuda_rngs": [torch.cuda.get_rng_state()] if get_device().type == "cuda" else [],
        }

    @torch.no_grad()
    def _restore_state(self) -> None:
        state, self._recorded_state = self._recorded_state, {}
        self._trainer.load_state_dict(state["trainer"])
        torch.set_rng_state(state["cpu_rng"])
        if state["cuda_rngs"] and get_device().type == "cuda":
            torch.cuda.set_rng_state(state["cuda_rngs"][0])
        self._progress.log_message(RESUMING_MESSAGE)


def _encode_tree(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Convert `value` to JSON. Tensors and arrays are added to `arrays` and replaced by their keys in it."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        key = f"array{len(arrays)}"
        arrays[key] = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
        return {"tensor" if isinstance(value, torch.Tensor) else "scalar" if np.isscalar(value) else "ndarray": key}
    if isinstance(value, list):
        return [_encode_tree(item, arrays) for item in value]
    if isinstance(value, dict):  # stored as (key, value) pairs, because JSON would turn integer keys into strings
        return {"dict": [(key, _encode_tree(item, arrays)) for key, item in value.items()]}
    return value


def _decode_tree(tree: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Invert `_encode_tree`. Tensors are on the CPU and keep their memory order."""
    match tree:
        case {"tensor": key}:
            return torch.from_numpy(arrays[key])
        case {"ndarray": key}:
            return arrays[key]
        case {"scalar": key}:
            return arrays[key][()]
        case {"dict": pairs}:
            return {key: _decode_tree(item, arrays) for key, item in pairs}
        case list():
            return [_decode_tree(item, arrays) for item in tree]
    return tree
