import re

import numpy as np
import pytest

from nichelens.data.runtime.formatting import (
    format_count,
    format_file_name,
    format_insufficient_count,
    format_number,
    pluralize,
)


def test_counts_agree_with_their_nouns():
    assert [format_count(count, "module") for count in (0, 1, 12_000)] == ["0 modules", "1 module", "12,000 modules"]
    assert [pluralize(2, noun) for noun in ("batch", "entry", "day")] == ["batches", "entries", "days"]
    assert [pluralize(count, "has", "have") for count in (1, 2)] == ["has", "have"]
    assert [format_insufficient_count(count, "cell") for count in (0, 1)] == ["No cells", "Only 1 cell"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [(1000.0, "1,000"), (999.7, "1,000"), (1234.6, "1,235"), (-12.345, "-12.3"), (0.5, "0.5"), (2e-7, "2e-7")],
)
def test_numbers_have_no_exponent_at_ordinary_magnitudes(value, expected):
    assert format_number(value) == expected


def test_formatted_numbers_retain_three_digits():
    for value in (10 ** np.random.default_rng(0).uniform(-20, 20, 300)).tolist():
        assert float(format_number(value).replace(",", "")) == pytest.approx(value, rel=0.005)


def test_file_names_join_their_parts():
    parts = ["Spinal cord", None, "CD8+ T cells", "day 0.5", "Größe", "Spinal cord"]
    assert format_file_name(parts, "csv") == "Spinal-cord_CD8+-T-cells_day-0.5_Größe.csv"


@pytest.mark.parametrize("part", ["../../x", 'a"b;\r\nc', "C:\\L2/3 IT", "", "细胞" * 200, ".hidden"])
def test_file_names_are_valid_for_any_text(part):
    name = format_file_name([f"{part}{index}" for index in range(9)], "csv")
    assert re.fullmatch(r"\w[\w+-]*\.csv", name)
    assert len(name.encode()) <= 255
