"""MuData files, written element by element in the layout of mudata 0.4."""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest

from nichelens.data.readers.common.import_options import ChoiceRequiredError
from nichelens.data.runtime.errors import NichelensError
from tests.readers.builders import (
    CELL_IDS,
    CELL_TYPES,
    COUNTS,
    GENES,
    N_CELLS,
    SHUFFLED_ROWS,
    XY,
    assert_matches_tissue,
    join_notes,
    read_paths,
)

# The modality's row of each global cell. The cell at -1 has only protein counts.
MODALITY_ROWS = np.insert(SHUFFLED_ROWS, 5, -1)
DONORS = np.repeat(["d1", "d2"], N_CELLS // 2)


def write_mudata(path, names=("rna", "prot"), *, cell_ids=CELL_IDS, obsmap=MODALITY_ROWS + 1, feature_type="other"):
    """Write the tissue as the modality `names[0]`, and its cell types, donors and coordinates as global elements."""
    obs = pd.DataFrame({"leiden": np.arange(N_CELLS) % 2, "depth": np.arange(N_CELLS)}, index=cell_ids)
    tissue = ad.AnnData(COUNTS, obs, pd.DataFrame({"feature_types": feature_type}, index=GENES))
    global_ids = np.append(cell_ids, "extra")[MODALITY_ROWS]
    global_obs = pd.DataFrame(
        {f"{names[0]}:cell_type": CELL_TYPES, "donor": DONORS, "leiden": 7, "depth": obs["depth"].to_numpy()}
    )
    global_obs = global_obs.iloc[MODALITY_ROWS].set_axis(global_ids).astype({"depth": "Int64"})
    with h5py.File(path, "w", userblock_size=512) as file:
        ad.io.write_elem(file, "obs", global_obs)
        ad.io.write_elem(file, "obsm", {"spatial": XY[MODALITY_ROWS], names[0]: MODALITY_ROWS[:, None] >= 0})
        ad.io.write_elem(file, "obsmap", {} if obsmap is None else {names[0]: obsmap.astype(np.uint32)})
        others = {name: ad.AnnData(np.ones((N_CELLS + 1, 2)), global_obs[[]]) for name in names[1:]}
        ad.io.write_elem(file, "mod", {names[0]: tissue} | others)
    with path.open("r+b") as file:
        file.write(b"MuData (format-version=0.1.0;creator=mudata;creator-version=0.4.2)")
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"names": ("Gene Expression", "ADT", "gRNA")},
        {"names": ("GEX", "gene_activity")},
        {"names": ("first", "second"), "feature_type": "Gene Expression"},
        {"cell_ids": CELL_IDS[:12] * 2},
        {"obsmap": None},
        {"obsmap": np.arange(N_CELLS + 1)},
    ],
)
@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_rna_modality_gets_the_global_values_of_its_own_cells(tmp_path, options):
    imported = read_paths(write_mudata(tmp_path / "multiome.h5mu", **options))
    assert_matches_tissue(imported, unit=None)
    assert imported.columns[imported.roles.label].tolist() == CELL_TYPES
    assert imported.columns["donor"].tolist() == DONORS.tolist()


def test_global_column_hides_no_other_values_of_the_modality(tmp_path):
    columns = read_paths(write_mudata(tmp_path / "multiome.h5mu")).columns
    assert sorted(columns) == ["cell_type", "depth", "donor", "leiden", "rna:leiden"]
    assert (set(columns["leiden"]), set(columns["rna:leiden"])) == ({7}, {0, 1})


@pytest.mark.parametrize(("names", "message"), [(("gex", "rna"), "several RNA"), (("a", "b"), "named like RNA")])
def test_ambiguous_modality_must_be_chosen(tmp_path, names, message):
    path = write_mudata(tmp_path / "multiome.h5mu", names)
    with pytest.raises(ChoiceRequiredError, match=message) as error:
        read_paths(path)
    assert (error.value.option_name, error.value.alternatives) == ("modality", list(names))
    assert_matches_tissue(read_paths(path, modality=names[0]), unit=None)


def test_only_modality_is_read_with_a_warning_whatever_the_file_name(tmp_path):
    assert "Check: the only modality, 'prot'" in join_notes(read_paths(write_mudata(tmp_path / "cite.h5ad", ("prot",))))


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_repeated_ids_without_a_map_are_refused(tmp_path):
    with pytest.raises(NichelensError, match="do not match those of its modality 'rna'"):
        read_paths(write_mudata(tmp_path / "multiome.h5mu", cell_ids=CELL_IDS[:12] * 2, obsmap=None))
