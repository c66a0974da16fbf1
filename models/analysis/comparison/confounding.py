"""Detection of pseudoreplication, and of metadata columns that are confounded with the condition.

The messages become notes of the design, which `Design.fingerprint` hashes. Rewording one changes result keys.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from nichelens.data.runtime.formatting import format_count

# Column names that denote a technical batch
TECHNICAL_COLUMN_PATTERN = re.compile(
    r"(?<![a-z])(batch|run|platform|technology|assay|chemistry|instrument|slide|chip|lane|flow.?cell|site|lab|operator)"
    r"(?![a-z])",
    re.IGNORECASE,
)
# Column names that denote an animal or a patient
INDIVIDUAL_COLUMN_PATTERN = re.compile(
    r"((animal|mouse|rat|donor|patient|subject|individual|participant|embryo)s?[\W_]?(id|name|number|no|code)?"
    r"|case[\W_]?id)",
    re.IGNORECASE,
)


def find_pseudoreplication(
    counts_by_column: Mapping[str, np.ndarray], condition_codes: np.ndarray, condition_names: Sequence[str]
) -> str | None:
    """Check whether several units of one condition come from the same individual.

    Parameters
    ----------
    counts_by_column
        The cell counts, of shape (n_units, n_individuals), for each column that identifies individuals.
    condition_codes
        The condition of each unit, as an index into `condition_names`.
    condition_names
        The compared conditions.

    Returns
    -------
    A description of the first such case, or None.
    """
    for column_name, counts in counts_by_column.items():
        for code, condition in enumerate(condition_names):
            has_cells = counts[condition_codes == code] > 0
            if has_cells.sum(axis=0).max(initial=0) > 1:
                n_individuals = has_cells.any(axis=0).sum()
                return (
                    f"the {format_count(len(has_cells), 'replicate')} of {condition!r} share individuals: they come "
                    f"from {format_count(n_individuals, 'value')} of {column_name!r}"
                )
    return None


def find_confounders(
    counts_by_column: Mapping[str, np.ndarray], condition_codes: np.ndarray, *, ignore_batches: bool = False
) -> tuple[str | None, list[str]]:
    """Find metadata columns that group the units into batches.

    Only a column with a technical name prevents a test, because any other may be the condition under another name.

    Parameters
    ----------
    counts_by_column
        The cell counts, of shape (n_units, n_categories), for each metadata column.
    condition_codes
        The condition of each unit.
    ignore_batches
        Whether to treat technical columns like all others.

    Returns
    -------
    The reason why the design cannot be tested, or None, and a list of warnings.
    """
    invalid_reason, confounded_names, warnings = None, [], []
    for column_name, counts in counts_by_column.items():
        has_value = counts.any(axis=1)
        if set(condition_codes[has_value]) != set(condition_codes):
            continue
        batch_codes = _label_connected_rows(counts[has_value] > 0)
        # With about one batch per replicate, the variance between batches is part of the variance between replicates.
        if not 1 < len(set(batch_codes)) <= (len(batch_codes) + 1) // 2:
            continue
        is_in_condition = condition_codes[has_value] == np.unique(condition_codes)[:, None]
        condition_has_batch = is_in_condition @ (batch_codes[:, None] == np.unique(batch_codes))
        separates_conditions = len(set(_label_connected_rows(condition_has_batch))) > 1
        is_technical = not ignore_batches and _is_technical_name(column_name)
        if separates_conditions and is_technical:
            invalid_reason = invalid_reason or (
                f"the condition is confounded with {column_name!r}. No {column_name} holds replicates of every "
                "condition, so a technical difference would look just like a biological one. If you know that there is "
                "none, choose to ignore batches."
            )
        elif separates_conditions:
            confounded_names.append(repr(column_name))
        elif is_technical:
            warnings.append(
                f"Replicates share values of {column_name!r}. Adjust for it, unless it cannot affect the data."
            )
    if confounded_names:
        warnings.append(
            f"The conditions also differ in {' and '.join(confounded_names)}: an effect may be due to either."
        )
    return invalid_reason, warnings


def _is_technical_name(column_name: str) -> bool:
    """Match `TECHNICAL_COLUMN_PATTERN` after splitting camel case, as in "seqBatch"."""
    return bool(TECHNICAL_COLUMN_PATTERN.search(re.sub("([a-z])([A-Z])", r"\1 \2", column_name)))


def _label_connected_rows(incidence: np.ndarray) -> np.ndarray:
    """Return each row's connected component, where two rows are adjacent if both are true in some column."""
    components = np.arange(len(incidence))
    for row_mask in incidence.T:
        components[np.isin(components, components[row_mask])] = components[row_mask].min()
    return components
