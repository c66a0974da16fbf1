"""Roles of the fields (columns and rows) of a count table, and the import options that override them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np
import pandas as pd

from nichelens.data.readers.common.headers import find_column
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.common.type_conversion import to_strings
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.formatting import pluralize

FieldRoleName = Literal["expression", "id", "gene symbol", "metadata", "ignored"]
Axis = Literal["column", "row"]
RoleAssignment = tuple[FieldRoleName, str]  # a role and the reason for it
# The role that each `ImportOptions` field assigns.
ROLE_OPTIONS: dict[str, FieldRoleName] = {"ignore": "ignored", "metadata": "metadata", "expression": "expression"}
REASON_USER_OPTION = "as you specified"
MAX_NAMES_IN_NOTE = 60  # longer lists are truncated


@dataclass(frozen=True)
class FieldRole:
    """The role of one column or row of a count table, as reported to the user."""

    name: str
    axis: Axis
    role: FieldRoleName
    reason: str = ""  # empty for the default role, expression


def match_names(pattern: str, names: Sequence[str] | pd.Series) -> list[int]:
    """Return the indices of the names that equal `pattern`, or else of those that match its `*` wildcards."""
    text = to_strings(names)
    is_match = text == pattern
    if not is_match.any() and "*" in pattern:
        is_match = text.str.fullmatch(".*".join(map(re.escape, pattern.split("*"))))
    return np.flatnonzero(is_match.to_numpy(bool, na_value=False)).tolist()


def find_user_roles(names: Sequence[str] | pd.Series, options: ImportOptions) -> dict[int, RoleAssignment]:
    """Return the roles that `options` assign to `names`, by index. A longer pattern overrides a shorter one."""
    role_patterns = [(pattern, role) for option, role in ROLE_OPTIONS.items() for pattern in getattr(options, option)]
    role_patterns.sort(key=lambda item: len(item[0].replace("*", "")) - ("*" in item[0]) / 2)
    return {
        index: (role, REASON_USER_OPTION) for pattern, role in role_patterns for index in match_names(pattern, names)
    }


def check_role_options(options: ImportOptions, fields: Sequence[FieldRole]) -> None:
    """Raise `NichelensError` if a pattern in `options` matches none of `fields`, pooled over all input files."""
    names = [field.name for field in fields]
    option_patterns = [(option, pattern) for option in ROLE_OPTIONS for pattern in getattr(options, option)]
    for option, pattern in [*option_patterns, *([("ids", options.ids)] if options.ids else [])]:
        if not fields:
            raise NichelensError(f"--{option} applies only to count tables, and none of the input files is one.")
        if not match_names(pattern, names) and not (option == "ids" and find_column(names, pattern)):
            raise NichelensError(
                f"--{option} {pattern!r} matches no column or row. The table has {format_choices(names)}."
            )


def describe_field_roles(fields: Iterable[FieldRole]) -> Iterator[str]:
    """Yield one note per combination of axis, role and reason. Fields with the default role are omitted."""

    def get_group_key(field: FieldRole) -> tuple[str, str, str]:
        return field.axis, field.role, field.reason

    non_default_fields = sorted((field for field in fields if field.reason), key=get_group_key)
    for (axis, role, reason), group in groupby(non_default_fields, get_group_key):
        names = [repr(field.name) for field in group]
        omitted_count = len(names) - MAX_NAMES_IN_NOTE
        name_list = ", ".join(names[:MAX_NAMES_IN_NOTE]) + f" and {omitted_count:,} more" * (omitted_count > 0)
        action = {"ignored": "ignored", "id": "read as the ids"}.get(role, f"read as {role}")
        yield f"{pluralize(len(names), axis.capitalize())} {action} ({reason}): {name_list}."
