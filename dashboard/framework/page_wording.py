"""Reword a message of the lower layers for a page, where a user sees controls and not flags, option names or ids.

The same messages serve the command line, and jobs and manifests store them, so they are reworded on display.
"""

import re
from collections.abc import Mapping

# The label of the control that does what a command-line flag does.
FLAG_LABELS = {
    "absent-genes": "Genes absent from whole samples",
    "bin-size": "Bin size in spots",
    "cells": "Cell table",
    "expression": "Read as expression",
    "ids": "Id column",
    "ignore": "Ignore",
    "keep-controls": "Keep control probes as genes",
    "matrix": "Matrix",
    "measured-gene": "Genes with true zeros",
    "metadata": "Read as metadata",
    "modality": "Modality",
    "part": "Part",
    "pixel-size": "Pixel size",
    "position-scale": "Scale factor for the coordinates",
    "positions": "Coordinates",
    "replace": "Replace and add",
    "section": "Section",
    "sheet": "Sample sheet",
    "values": "Value scale",
    "xy": "x column” and “y column",
}
FLAG_VALUE_LABELS = {"none": "None", "counts": "counts (rounded)", "zero": "True zeros", "unmeasured": "Not measured"}
FLAG_PATTERN = re.compile(
    rf"(?<![^\s(])--(?P<flag>{'|'.join(FLAG_LABELS)})(?![\w-])(?: (?P<value>{'|'.join(FLAG_VALUE_LABELS)})\b)?"
)
OPTION_PATTERN = re.compile(r"\bthe option '(\w+)'|\b((?:[Ii]ncrease|Raise|lower|[Ss]et) )([a-z0-9]+(?:_[a-z0-9]+)+)\b")
QUOTED_ID = r"'[0-9a-f]{20,}'"
REPLACEMENTS = {
    # The sentence also says how to do this on a page.
    r" \(--(use-labels|types)\)|, or use --no-keep-conditions| or with `nichelens [^`]+`": "",
    r"run `nichelens add --dry-run` on its files": "preview its files on the Add tab",
    r"--generated adds it": "an export on the command line can include it",
    r"\brun (`nichelens [^`]+`)": r"have the server's administrator run \1",
    rf"\bno ([a-z -]+?) {QUOTED_ID}": r"no such \1",
    rf" {QUOTED_ID}": "",
}


def reword_for_page(message: str, control_labels: Mapping[str, str]) -> str:
    """Return `message` with the labels of controls for flags and options. `control_labels` are those of the tab."""

    def replace_flag(match: re.Match[str]) -> str:
        label = f"“{FLAG_LABELS[match['flag']]}”"
        return f"{label}: {FLAG_VALUE_LABELS[match['value']]}" if match["value"] else label

    def replace_option(match: re.Match[str]) -> str:
        label = control_labels.get(match[1] or match[3])
        return f"{match[2] or ''}“{label}”" if label else match[0]

    for pattern, replacement in REPLACEMENTS.items():
        message = re.sub(pattern, replacement, message)
    return OPTION_PATTERN.sub(replace_option, FLAG_PATTERN.sub(replace_flag, message))


def list_advised_flags(message: str) -> set[str]:
    """Return the keys of `FLAG_LABELS` that `message` names."""
    return {match["flag"] for match in FLAG_PATTERN.finditer(message)}
