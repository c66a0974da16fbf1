"""A sample of the first rows of a count table, from which its layout is inferred."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from nichelens.data.readers.common.type_conversion import MISSING_NUMBER_TOKENS, to_strings
from nichelens.data.readers.inference.field_names import is_cell_header, is_gene_header
from nichelens.data.readers.inference.field_patterns import find_coordinate_fields
from nichelens.data.readers.tables.table_reader import Row

NUMBER_PATTERN = r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[iI]nf)$"
GROUPED_NUMBER_PATTERN = r"^\d{1,3}([.'\p{Zs}]\d{3})+(\.\d+)?$"  # with thousands separators
MAX_LONG_FORMAT_COLUMNS = 25  # a wider table is assumed to be a matrix
MAX_LONG_FORMAT_DISTINCT_FRACTION = 0.9  # cell ids repeat in a long-format table, so fewer are distinct


class TableSample:
    """The first rows of a table, as strings and as numbers.

    Attributes
    ----------
    header
        The column names.
    rows
        The sampled rows that have as many fields as the header.
    numbers
        The parsed values, of shape (n_rows, n_columns), with 0 where a field is not a plain number.
    is_text
        For each column, whether it has more non-numeric than numeric values.
    """

    def __init__(self, header: list[str], rows: Sequence[Row]) -> None:
        self.header = header
        self.rows = [row for row in rows if len(row) == len(header)]
        fields = pc.utf8_trim_whitespace(pa.array(chain.from_iterable(self.rows), pa.string()))
        # A count table has few distinct values, so each is parsed only once.
        encoded_fields = pc.replace_substring(fields, ",", ".").dictionary_encode()
        distinct_values, codes = (
            encoded_fields.dictionary,
            encoded_fields.indices.to_numpy().reshape(len(self.rows), len(header)),
        )
        is_plain_number = pc.match_substring_regex(distinct_values, NUMBER_PATTERN)
        is_missing = pc.is_in(pc.utf8_lower(distinct_values), pa.array(["", *MISSING_NUMBER_TOKENS]))
        is_numeric = pc.or_(is_plain_number, pc.match_substring_regex(distinct_values, GROUPED_NUMBER_PATTERN))
        distinct_numbers = np.asarray(pc.if_else(is_plain_number, distinct_values, "0").cast(pa.float64()))
        self.numbers = np.nan_to_num(distinct_numbers, posinf=0)[codes]
        is_non_numeric = ~np.asarray(pc.or_(is_numeric, is_missing))[codes]
        self.is_text = is_non_numeric.sum(axis=0) > np.asarray(is_numeric)[codes].sum(axis=0)

    def get_text(self, index: int) -> pd.Series:
        """Return column `index` as trimmed strings."""
        return to_strings([row[index].strip() for row in self.rows])

    def get_distinct_fraction(self, index: int) -> float:
        """Return the number of distinct values in column `index`, divided by the number of rows."""
        return self.get_text(index).nunique() / max(1, len(self.rows))

    @cached_property
    def coordinate_columns(self) -> list[int]:
        """Indices of the columns that hold coordinates."""
        return find_coordinate_fields(self.header, lambda pair: self.numbers[:, pair])

    @cached_property
    def is_long_format(self) -> bool:
        """Whether the table has one row per molecule or per cell-gene pair, with the genes in a column."""
        if len(self.header) > MAX_LONG_FORMAT_COLUMNS:
            return False
        has_gene_column = any(self.is_text[index] and is_gene_header(name) for index, name in enumerate(self.header))
        cell_columns = [index for index, name in enumerate(self.header) if is_cell_header(name)]
        if cell_columns:
            return has_gene_column and all(
                self.get_distinct_fraction(index) < MAX_LONG_FORMAT_DISTINCT_FRACTION for index in cell_columns
            )
        return has_gene_column and bool(self.coordinate_columns)
