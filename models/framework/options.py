"""Declare a task's parameters once, for its form, its command, its validation and its cache key."""

import math
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import numpy as np

from nichelens.data.runtime.errors import NichelensError, format_choices

# What a string parameter refers to, so that a form can list the valid values.
ReferenceKind = Literal["dataset", "column", "gene", "selection", "result"]
DeviceName = Literal["auto", "cpu", "cuda", "mps"]

# Limits for every parameter, far above real use. The square of MAX_MAGNITUDE is still finite in float32.
MAX_VALUE_COUNT = 1000
MAX_MAGNITUDE = 1e12


class DatasetDefaults(NamedTuple):
    """The default of an option on a dataset without a resolVI fit, and on a dataset with one."""

    raw: Any
    denoised: Any


def option(
    default: Any = MISSING,
    *,
    help: str,
    denoised_default: Any = None,
    label: str | None = None,
    refers_to: ReferenceKind | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
    max_length: int = MAX_VALUE_COUNT,
    advanced: bool = False,
    defines_result: bool = True,
) -> Any:
    """Declare a field of a task, in the manner of `dataclasses.field`.

    The field's annotation is int, float, bool, str or a Literal; one of those or None; or a tuple of one of those.

    Parameters
    ----------
    default
        The default value. Without one, the option is required.
    help
        The help text of the command's option and of the form's control.
    denoised_default
        The default value on a denoised dataset, if it differs from `default`. The field is then None until
        `Task.resolve_defaults` is called, which happens before any method of the task reads it.
    label
        The label of the control. The default is derived from the field's name.
    refers_to
        The kind of object that a string value names.
    minimum, maximum
        The inclusive bounds of a number.
    max_length
        The maximum number of values in a tuple.
    advanced
        Whether the form lists the control under "More options".
    defines_result
        False for an option that only says how to compute the result. It is neither in the key nor stored.
    """
    limits = {"minimum": minimum, "maximum": maximum, "max_length": max_length}
    metadata = {
        "help": help,
        "label": label,
        "refers_to": refers_to,
        "advanced": advanced,
        "defines_result": defines_result,
    }
    if denoised_default is None:
        return field(default=default, metadata={**metadata, **limits, "dataset_defaults": None})
    dataset_defaults = DatasetDefaults(default, denoised_default)
    return field(default=None, metadata={**metadata, **limits, "dataset_defaults": dataset_defaults})


def seed_option() -> Any:
    """Declare the `seed` field of a task that uses random numbers."""
    return option(0, help="Seed of the random number generator.", minimum=0, maximum=2**31 - 1, advanced=True)


def device_option() -> Any:
    """Declare the `device` field of a task that can run on a GPU."""
    help = (
        "Where to compute: 'cuda' is an NVIDIA GPU, 'mps' an Apple GPU, and 'auto' is 'cuda' if there is one. The CPU "
        "takes over if the GPU fails or is full. A stored result is reused, whichever device computed it."
    )
    return option("auto", help=help, advanced=True, defines_result=False)


def selection_option() -> Any:
    """Declare the `selection` field of a task that can run on a subset of the cells."""
    return option(
        None, help="Use only the cells of this selection, made in Explore.", refers_to="selection", advanced=True
    )


@dataclass(frozen=True, kw_only=True)
class Option:
    """The description of one parameter: the arguments of `option`, and what the field's annotation implies."""

    name: str
    label: str
    help: str
    default: Any
    dataset_defaults: DatasetDefaults | None  # if set, `default` is None and stands for one of these
    required: bool
    type: type  # of a single value
    choices: tuple[Any, ...]  # the values of a Literal; empty otherwise
    optional: bool  # whether None is valid
    length: int | None  # 1 for a scalar, n for a tuple of n values, None for a tuple of any length
    refers_to: ReferenceKind | None
    minimum: float | None
    maximum: float | None
    max_length: int
    advanced: bool
    defines_result: bool

    @property
    def full_help(self) -> str:
        """The help text, followed by the defaults if they depend on the dataset."""
        if (defaults := self.dataset_defaults) is None:
            return self.help
        return f"{self.help} By default {defaults.denoised} if the dataset is denoised, else {defaults.raw}."

    def validate_value(self, value: Any) -> Any:
        """Return `value` in canonical form, so that equal requests have equal keys, or raise NichelensError."""
        if value is None and self.optional:
            return None
        if self.length == 1:
            return self._validate_scalar(value)
        values = [] if value is None else list(value) if np.iterable(value) and not isinstance(value, str) else [value]
        if self.length not in (None, len(values)) or (self.required and not values):
            raise NichelensError(f"{self.label} takes {self.length or 'one or more'} values, not {len(values)}.")
        if len(values) > self.max_length:
            raise NichelensError(f"{self.label} takes at most {self.max_length:,} values, not {len(values):,}.")
        return tuple(map(self._validate_scalar, values))

    def _validate_scalar(self, value: Any) -> Any:
        if value is None:
            raise NichelensError(f"{self.label} needs a value.")
        if self.choices and value not in self.choices:
            raise NichelensError(f"{self.label} must be one of {format_choices(self.choices)}, not {value!r}.")
        if self.type in (int, float):
            self._validate_number(value)
        return self.type(value)

    def _validate_number(self, value: Any) -> None:
        is_number = isinstance(value, int | float | np.integer | np.floating)
        if is_number and abs(value) > MAX_MAGNITUDE:
            raise NichelensError(f"{self.label} is out of range: its magnitude can be at most {MAX_MAGNITUDE:g}.")
        if not is_number or math.isnan(value) or self.type(value) != value:
            expected = "a whole number" if self.type is int else "a number"
            raise NichelensError(f"{self.label} must be {expected}, not {value!r}.")
        if self.minimum is not None and value < self.minimum:
            raise NichelensError(f"{self.label} must be at least {self.minimum:,}, not {value:,}.")
        if self.maximum is not None and value > self.maximum:
            raise NichelensError(f"{self.label} must be at most {self.maximum:,}, not {value:,}.")


@cache
def list_options(task_class: type) -> tuple[Option, ...]:
    """Return the description of each field of `task_class`, in order."""
    annotations = get_type_hints(task_class)
    if undeclared := [parameter.name for parameter in fields(task_class) if "help" not in parameter.metadata]:
        raise TypeError(f"{task_class.__name__}.{undeclared[0]} must be declared with option()")
    return tuple(_describe_field(parameter, annotations[parameter.name]) for parameter in fields(task_class))


def _describe_field(parameter: Field, annotation: Any) -> Option:
    is_optional = get_origin(annotation) in (Union, UnionType)
    if is_optional:
        members = [member for member in get_args(annotation) if member is not NoneType]
        annotation = members[0] if len(members) == 1 else annotation
    length: int | None = 1
    if get_origin(annotation) is tuple:
        length = None if ... in get_args(annotation) else len(get_args(annotation))
        annotation = get_args(annotation)[0]
    choices = get_args(annotation) if get_origin(annotation) is Literal else ()
    value_type = type(choices[0]) if choices else annotation
    if value_type not in (int, float, bool, str):
        raise TypeError(f"the option {parameter.name!r} must be an int, float, bool, str or tuple, not {annotation}")
    label = parameter.metadata["label"] or parameter.name.replace("_", " ").capitalize()
    metadata: dict[str, Any] = {**parameter.metadata, "label": label}
    return Option(
        name=parameter.name,
        default=None if parameter.default is MISSING else parameter.default,
        required=parameter.default is MISSING,
        type=value_type,
        choices=choices,
        optional=is_optional or metadata["dataset_defaults"] is not None,
        length=length,
        **metadata,
    )
