"""Tests of format and delimiter detection from file content, and of the errors for unusable tables."""

import csv

import pandas as pd
import pytest

from nichelens.data.readers.pipeline.importer import read_dataset
from nichelens.data.readers.tables.table_reader import read_table
from nichelens.data.runtime.errors import NichelensError
from tests.readers import builders
from tests.readers.builders import CELL_IDS, CELL_TYPES, COUNTS, GENES, XY, assert_matches_tissue, read_paths

COUNT_TABLE = pd.DataFrame(COUNTS, CELL_IDS, GENES)
CELL_TABLE = pd.DataFrame({"cell_id": CELL_IDS, "x_centroid": XY[:, 0], "y_centroid": XY[:, 1]})


@pytest.mark.parametrize(
    "name", ["tumour_cells.csv", "cell_metadata.csv", "transcripts.csv", "segmentation.csv", "a.xls", "a.dge", "a"]
)
def test_count_table_is_detected_under_any_name(tmp_path, name):
    CELL_TABLE.join(COUNT_TABLE, on="cell_id").to_csv(tmp_path / name, index=False)
    assert_matches_tissue(read_paths(tmp_path / name), unit=None)


def test_single_count_table_in_directory_is_detected(tmp_path):
    COUNT_TABLE.to_csv(tmp_path / "tumour_cells.csv")
    (tmp_path / "notes.txt").write_text("Stained on Monday.\nImaged on Tuesday.\n")
    assert_matches_tissue(read_paths(tmp_path), positions=None)


def test_symlink_out_of_permitted_directories_is_not_opened(tmp_path):
    COUNT_TABLE.to_csv(tmp_path / "private.csv")
    (builders.make_directory(tmp_path / "permitted") / "link.csv").symlink_to(tmp_path / "private.csv")
    with pytest.raises(NichelensError, match="has no dataset"):
        read_dataset([tmp_path / "permitted"], permitted_directories=[tmp_path / "permitted"])


@pytest.mark.parametrize("writer", ["to_parquet", "to_excel"])
def test_binary_table_with_csv_suffix_is_detected(tmp_path, writer):
    with (tmp_path / "t.csv").open("wb") as file:
        getattr(COUNT_TABLE, writer)(file)
    assert_matches_tissue(read_paths(tmp_path / "t.csv"), positions=None)


@pytest.mark.parametrize("name", ["a.h5", "a.hdf5", "a.loom"])
def test_anndata_with_other_suffix_is_detected(tmp_path, name):
    path = builders.write_anndata(builders.build_anndata(), tmp_path).rename(tmp_path / name)
    assert_matches_tissue(read_paths(path))


@pytest.mark.parametrize(("name", "delimiter"), [("Brain_GEM_bin1.tsv", "\t"), ("counts.txt", "\t"), ("a.csv", ",")])
@pytest.mark.parametrize("by_directory", [False, True])
def test_gem_with_other_suffix_is_detected(tmp_path, name, delimiter, by_directory):
    builders.build_molecule_table().to_csv(tmp_path / name, sep=delimiter, index=False)
    imported = read_paths(tmp_path if by_directory else tmp_path / name)
    assert (imported.source, imported.values.sum()) == ("Stereo-seq, cells", COUNTS.sum())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"sep": " ", "quoting": csv.QUOTE_NONNUMERIC},
        {"sep": " "},
        {"sep": " ", "quoting": csv.QUOTE_NONNUMERIC, "decimal": ","},
        {"sep": ","},
        {"sep": ";"},
    ],
)
def test_r_table_without_row_name_header_is_parsed(tmp_path, transposed, options):
    (COUNT_TABLE.T if transposed else COUNT_TABLE).to_csv(tmp_path / "t.txt", index_label=False, **options)
    assert_matches_tissue(read_paths(tmp_path / "t.txt"), positions=None)


def test_space_aligned_table_is_parsed(tmp_path):
    (tmp_path / "t.txt").write_text("# Printed on Monday\n" + COUNT_TABLE.to_string())
    assert_matches_tissue(read_paths(tmp_path / "t.txt"), positions=None)


def test_space_delimited_table_preserves_quoted_spaces():
    table = read_table(b'"type" "x"\n"c1" "T cell" 1.5\n"c2" "B, naive" 2\n', "t.txt")
    assert table.to_numpy().tolist() == [["c1", "T cell", "1.5"], ["c2", "B, naive", "2"]]


def test_title_row_is_not_mistaken_for_r_header():
    table = read_table(b"Exported,Monday,Lab 3\nid,type,x,y\nc1,T,1,2\nc2,B,3,4\n", "t.csv")
    assert list(table) == ["id", "type", "x", "y"]


def test_single_column_is_not_split_at_spaces():
    assert list(read_table(b"cell type\nT cell\nB cell\nNK cell\n", "t.txt")) == ["cell type"]


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("tumour_cells.csv", CELL_TABLE.iloc[:, :1].assign(cell_type=CELL_TYPES), "not a table of counts"),
        ("cells.csv", CELL_TABLE.assign(transcript_counts=9), "Xenium output, but the count matrix"),
        ("spots.csv", builders.build_molecule_table().rename(columns={"MIDCount": "qv"}), "single molecules"),
        (
            "long.csv",
            COUNT_TABLE.rename_axis("cell").reset_index().melt("cell", var_name="gene"),
            "pairs of a cell and a",
        ),
    ],
)
def test_table_without_matrix_is_rejected_with_reason(tmp_path, name, table, message):
    table.to_csv(tmp_path / name, index=False)
    with pytest.raises(NichelensError, match=message):
        read_paths(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("N_unmapped\t9\t9\t9\nENSG00000000003\t5\t0\t5\n", "strands, not cells"),
        ("0,1,1\n2,0,0\n1,1,0\n", "only numbers"),
        (COUNT_TABLE.T.to_csv(index=False), "no column of gene names"),
        (COUNT_TABLE.assign(Mbp=1.001 + XY[:, 0].round() / 1000).to_csv(float_format="%.3f"), "thousands separator"),
        (COUNT_TABLE.assign(Mbp="1\u00a0552").to_csv(), "thousands separator"),
        (COUNT_TABLE.to_csv()[:-5], "truncated"),
    ],
)
def test_malformed_matrix_is_rejected_with_reason(tmp_path, text, message):
    (tmp_path / "t.txt").write_text(text, "utf-8")
    with pytest.raises(NichelensError, match=message):
        read_paths(tmp_path / "t.txt")


@pytest.mark.parametrize("name", ["cell_by_gene.csv", "run_exprMat_file.csv"])
def test_vendor_named_table_with_coordinates_needs_no_companion_file(tmp_path, name):
    CELL_TABLE.join(COUNT_TABLE, on="cell_id").to_csv(tmp_path / name, index=False)
    assert_matches_tissue(read_paths(tmp_path / name), unit=None)
