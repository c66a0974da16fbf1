"""Text for counts, numbers and file names, as pages, commands and error messages show them."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import SupportsInt

type Count = SupportsInt  # NumPy's integers are no subclass of int

# Numbers in this range of magnitudes are written without an exponent.
MIN_POSITIONAL_MAGNITUDE, MAX_POSITIONAL_MAGNITUDE = 1e-4, 1e12
MAX_FILE_NAME_PART_BYTES = 48
MAX_FILE_STEM_BYTES = 200  # filesystems allow 255, and a browser may append " (1)" and a temporary suffix


def pluralize(count: Count, singular: str, plural: str | None = None) -> str:
    """Return the word form that agrees with `count`. `plural` defaults to the regular English plural of `singular`.

    It also serves verbs: ``pluralize(count, "has", "have")``.
    """
    if int(count) == 1:
        return singular
    if plural is not None:
        return plural
    if re.search(r"[^aeiou]y$", singular):
        return f"{singular[:-1]}ies"
    return f"{singular}es" if singular.endswith(("s", "x", "ch", "sh")) else f"{singular}s"


def format_count(count: Count, singular: str, plural: str | None = None) -> str:
    """Return a count with its noun: "1 module", "12,000 cells", "3 batches"."""
    return f"{int(count):,} {pluralize(count, singular, plural)}"


def format_insufficient_count(count: Count, singular: str, plural: str | None = None) -> str:
    """Return the start of a sentence about too few of something: "No cells", "Only 1 cell", "Only 3 cells"."""
    return f"Only {format_count(count, singular, plural)}" if count else f"No {pluralize(0, singular, plural)}"


def format_number(value: float, digits: int = 3) -> str:
    """Round to `digits` significant digits, but keep all digits of the integer part: "0.0123", "12.3", "1,235".

    Unlike the format ``.3g``, it never writes 1000 as "1e+03".
    """
    if not math.isfinite(value):
        return str(value)
    if value == 0:
        return "0"
    if not MIN_POSITIONAL_MAGNITUDE <= abs(value) < MAX_POSITIONAL_MAGNITUDE:
        return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}")
    decimal_count = max(digits - 1 - math.floor(math.log10(abs(value))), 0)
    text = f"{value:,.{decimal_count}f}"
    return text.rstrip("0").rstrip(".") if decimal_count else text


def format_file_name(parts: Iterable[str | None], extension: str) -> str:
    """Join `parts` into a name such as "Pancreas_markers_T-cells_raw.csv". Empty and repeated parts are omitted.

    Only letters, digits, "+" and decimal points are retained, so the name is valid on every platform and contains no
    character that a path, a shell or an HTTP header would interpret.
    """
    slugs = dict.fromkeys(_truncate_utf8(_slugify(part or ""), MAX_FILE_NAME_PART_BYTES) for part in parts)
    stem = _truncate_utf8("_".join(filter(None, slugs)), MAX_FILE_STEM_BYTES)
    return f"{stem or 'nichelens'}.{extension}"


def _slugify(text: str) -> str:
    words = re.findall(r"(?:[^\W_]|\+|(?<=\d)\.(?=\d))+", unicodedata.normalize("NFC", text))
    return "-".join(words)


def _truncate_utf8(text: str, max_bytes: int) -> str:
    return text.encode()[:max_bytes].decode(errors="ignore").rstrip("-_.")
