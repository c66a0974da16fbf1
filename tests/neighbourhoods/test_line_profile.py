"""Cell type fractions and gene expression along a line."""

import numpy as np
import pandas as pd
import pytest

from nichelens.data.runtime.errors import NichelensError
from nichelens.models.running import run
from nichelens.models.tasks.line_profile import LineProfile, LineProfileOutput
from tests.builders import simulate_striped_tissue
from tests.neighbourhoods.builders import CELL_TYPES


def test_profile_matches_a_pandas_groupby(tissue):
    task = LineProfile(section="s1", line=(100, 400, 100, 0), width=80, bins=8, genes=("gene5",))
    table = run(task, tissue).table().set_index("name")
    x, y = tissue.layout().positions.T
    is_in_section, counts = tissue.sections.codes == 1, tissue.sparse_layer().by_cell.toarray()
    library_sizes = counts.sum(axis=1)
    features = pd.DataFrame(
        {
            "Gene5": np.log1p(counts[:, 5] / library_sizes * np.median(library_sizes[is_in_section])),
            "Outer": tissue.get_labels().codes == CELL_TYPES.index("Outer"),
        }
    )
    bins = features[is_in_section & (abs(x - 100) <= 40)].groupby(pd.Series((400 - y) // 50))
    for name in features:
        np.testing.assert_allclose(table["value"][name], bins[name].mean(), rtol=1e-5)
        np.testing.assert_allclose(table["standard_error"][name], bins[name].sem(), rtol=1e-4, atol=1e-9)
    assert list(table["distance"]["Outer"]) == list(range(25, 400, 50))


def test_default_line_crosses_the_stripes_and_orders_their_markers_by_peak(library):
    dataset = library.add_dataset(simulate_striped_tissue(4000), "stripes")
    output = LineProfileOutput.from_result(run(LineProfile(bins=8), dataset))
    start_x, start_y, end_x, end_y = output.line
    assert end_x - start_x > 380
    assert abs(end_y - start_y) < 30
    gene_names = output.profile_table.query("kind == 'gene'")["name"].unique()
    gene_indices = [int(name.removeprefix("Gene")) for name in gene_names]
    marker_stripes = [index // 5 for index in gene_indices if index < 20]
    assert marker_stripes == [stripe for stripe in range(4) for _ in range(5)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"line": (5, 5, 5, 5)}, "starts where it ends"),
        ({"line": (900, 900, 950, 950)}, "No cells"),
        ({"section": "s9"}, "no section 's9'"),
        ({"genes": ("Unknown",)}, "no gene 'Unknown'"),
    ],
)
def test_invalid_options_raise(tissue, options, message):
    with pytest.raises(NichelensError, match=message):
        run(LineProfile(**options), tissue)
