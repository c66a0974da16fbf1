"""Tests of importing several sources as one study, with and without a sample sheet."""

import numpy as np
import pandas as pd
import pytest

from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.readers.pipeline.importer import read_dataset
from nichelens.data.runtime.errors import NichelensError
from tests.forms.helpers import render_url
from tests.readers import builders
from tests.readers.builders import (
    CELL_IDS,
    COUNTS,
    GENES,
    N_CELLS,
    SPOT_XY,
    XY,
    build_anndata,
    import_anndata,
    join_notes,
    read_paths,
    write_anndata,
)

SHEET = {"path": ["run/a", "run/b"], "section": ["S1", "S2"], "replicate": ["m1", "m2"], "condition": ["WT", "KO"]}


@pytest.fixture
def run_directory(tmp_path):
    """A directory with the Xenium runs "a" and "b", each of which lacks one gene."""
    builders.write_xenium(tmp_path / "run/a", genes=GENES[:5])
    builders.write_xenium(tmp_path / "run/b", genes=GENES[:0:-1])
    return tmp_path / "run"


def write_sheet(directory, text, name="sheet.csv"):
    (directory / name).write_text(text, encoding="utf-8")
    return directory / name


def get_design(imported):
    """Return the distinct [section, replicate, condition] rows."""
    roles = imported.roles
    return imported.columns[[roles.section, roles.replicate, roles.condition]].drop_duplicates().to_numpy().tolist()


def test_gene_missing_from_source_is_unmeasured(run_directory, library):
    dataset = library.add_dataset(read_paths(run_directory / "a", run_directory / "b"), "study")
    expected = np.vstack([COUNTS, COUNTS]).astype(float)
    expected[:N_CELLS, 5] = expected[N_CELLS:, 0] = np.nan
    assert list(dataset.genes["name"]) == GENES
    np.testing.assert_array_equal(
        np.column_stack([dataset.get_layer().get_gene_values(gene) for gene in range(6)]), expected
    )
    assert dataset.coordinate_systems.names == ("a", "b")
    assert list(dataset.cell_ids[[0, N_CELLS]]) == ["a:cell0", "b:cell0"]


@pytest.mark.parametrize(
    "text",
    [
        "path,section,replicate,condition,age\nrun/a,S1,m1,WT,1.5\nrun/b,S2,m2,KO,2.25\n",
        "\ufeffMy study;;;;\r\n;;;;\r\n Path ;SECTION;Replicate;Condition ;age\r\n"
        "run\\a; S1;m1;WT;1,5\r\n;;;;\r\nrun\\b;S2 ;m2;KO;2,25\r\n\r\n",
        "age\tcondition\treplicate\tSample\tFolder\n1.5\tWT\tm1\tS1\trun/a/\n2.25\tKO\tm2\tS2\trun/b/cells.parquet",
        None,
    ],
    ids=["plain", "European", "tabs", "xlsx"],
)
def test_sheet_is_parsed_in_common_spreadsheet_dialects(run_directory, text):
    sheet = write_sheet(run_directory.parent, text) if text else run_directory.parent / "sheet.xlsx"
    if not text:
        pd.DataFrame(SHEET | {"age": [1.5, 2.25]}).to_excel(sheet, index=False, startrow=2, startcol=1)
    for paths in (), (run_directory,), (run_directory / "a", run_directory / "b"):
        imported = read_paths(*paths, sheet=sheet)
        assert get_design(imported) == [["S1", "m1", "WT"], ["S2", "m2", "KO"]]
        assert list(imported.columns["age"][[0, N_CELLS]]) == [1.5, 2.25]


def test_sheet_sections_match_directories_or_section_column(run_directory, tmp_path):
    sheet = write_sheet(tmp_path, "section,replicate,condition\nB,m2,KO\na,m1,ko\nspare,m3,WT\n")
    for path in run_directory, write_anndata(build_anndata(sample=["a", "b"] * 12), tmp_path):
        imported = read_paths(path, sheet=sheet)
        assert get_design(imported) == [["a", "m1", "KO"], ["b", "m2", "KO"]]
        assert "nothing in the imported data" in join_notes(imported)


def test_sheet_matches_source_by_directory_file_or_section_name(tmp_path):
    paths = (
        builders.write_merscope(tmp_path / "liver/region_0", "cellpose_"),
        write_anndata(build_anndata(), tmp_path, "b.h5ad"),
        write_anndata(build_anndata(sample="S3"), tmp_path, "c.h5ad"),
    )
    sheet = write_sheet(tmp_path, "section,replicate,condition\nS3,m3,KO\nb.h5ad,m2,KO\nliver,m1,WT\n")
    design = get_design(read_paths(*paths, sheet=sheet))
    assert design == [["liver", "m1", "WT"], ["b.h5ad", "m2", "KO"], ["S3", "m3", "KO"]]


def test_sheet_by_fov_splits_cosmx_slide_into_specimens(tmp_path):
    directory = builders.write_cosmx(tmp_path / "slide", *builders.build_cosmx_tables())
    sheet = write_sheet(tmp_path, "FOV,sample,replicate,condition\n2,right,m2,KO\n1,left,m1,WT\n")
    assert get_design(read_paths(directory, sheet=sheet)) == [["left", "m1", "WT"], ["right", "m2", "KO"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("section,condition\na,WT\n", "no row for the section 'b'"),
        ("section,condition\na,WT\nb,KO\nb,WT\n", "more than one row for 'b'"),
        ("path,condition\nrun/a,WT\nrun/c,KO\n", "lists 'run/c', but there is no such"),
        ("path,condition\nrun/a,WT\nrun/a/,KO\n", "more than once"),
        ("path,section\nrun/a,S\nrun/b,S\n", "two paths the section name 'S'"),
        ("path,condition\nrun/a,WT\n,KO\n", "row without a path"),
        ("mouse,condition\n1,WT\n", "needs a column 'path' or 'section'"),
    ],
)
def test_invalid_sheet_is_rejected_with_reason(run_directory, text, message):
    with pytest.raises(NichelensError, match=message):
        read_paths(run_directory, sheet=write_sheet(run_directory.parent, text))


def test_slide_column_can_span_sections_and_unknown_section_is_rejected(run_directory):
    imported = read_paths(sheet=write_sheet(run_directory.parent, "path,slide\nrun/a,one\nrun/b,one\n"))
    assert imported.columns[["section", "slide"]].drop_duplicates().to_numpy().tolist() == [["a", "one"], ["b", "one"]]
    with pytest.raises(NichelensError, match="no column 'slice' to use as the section"):
        read_paths(run_directory / "a", run_directory / "b", section="slice")


def test_replicate_names_repeated_across_conditions_give_warning(run_directory):
    sheet = write_sheet(run_directory.parent, "section,replicate,condition\na,1,WT\nb,1,KO\n")
    assert "occur in more than one condition" in join_notes(read_paths(run_directory, sheet=sheet))


def test_equal_section_names_in_different_files_get_separate_coordinate_systems(tmp_path, library):
    paths = [write_anndata(build_anndata(sample=["s1", "s2"] * 12), tmp_path / directory) for directory in "ab"]
    dataset = library.add_dataset(read_paths(*paths, section="sample"), "study")
    assert dataset.coordinate_systems.sizes.tolist() == [12] * 4


def test_mixed_platforms_get_common_unit_and_y_direction(tmp_path):
    sources = (
        builders.write_xenium(tmp_path / "x"),
        builders.write_merscope(tmp_path / "m/region_0"),
        builders.write_cosmx(tmp_path / "c", *builders.build_cosmx_tables()),
    )
    imported = read_paths(*sources)
    np.testing.assert_array_equal(imported.values.toarray(), np.vstack([COUNTS] * 3))
    np.testing.assert_allclose(imported.positions, np.vstack([XY, XY, XY * [1, -1]]))
    assert list(imported.columns["section"].unique()) == ["x", "m_region_0", "S1"]


def test_incompatible_sources_are_rejected(tmp_path):
    without_unit = build_anndata()
    without_unit.uns.clear()
    incompatible = {
        "coordinates": build_anndata(spatial=False),
        "counts": build_anndata(COUNTS / 7),
        "known units": without_unit,
    }
    for description, adata in incompatible.items():
        with pytest.raises(NichelensError, match=f"There are {description} for 'a' but not for 'b'"):
            read_paths(write_anndata(build_anndata(), tmp_path, "a.h5ad"), write_anndata(adata, tmp_path, "b.h5ad"))
    imported = read_paths(sheet=write_sheet(tmp_path, "path,um_per_unit\na.h5ad,\nb.h5ad,2\n"))
    np.testing.assert_allclose(imported.positions, np.vstack([XY, 2 * XY]))


def test_case_insensitive_gene_matches_give_species_warning(tmp_path):
    human = write_anndata(build_anndata(genes=[gene.upper() for gene in GENES]), tmp_path, "human.h5ad")
    assert "one species?" in join_notes(read_paths(write_anndata(build_anndata(), tmp_path), human))


def test_cell_table_needs_section_column_if_ids_repeat(run_directory):
    labels = pd.DataFrame(
        {
            "cell_id": CELL_IDS * 2,
            "Sample": np.repeat(["B", "A"], N_CELLS),
            "cell_type": np.repeat(["in b", "in a"], N_CELLS),
        }
    )
    labels.to_csv(run_directory.parent / "labels.csv", index=False)
    imported = read_paths(run_directory, part="all", cells=run_directory.parent / "labels.csv")
    assert list(imported.columns["cell_type"][[0, N_CELLS]]) == ["in a", "in b"]
    labels.drop(columns="Sample")[:N_CELLS].to_csv(run_directory.parent / "labels.csv", index=False)
    with pytest.raises(NichelensError, match="needs a column 'section'"):
        read_paths(run_directory, part="all", cells=run_directory.parent / "labels.csv")


def test_paths_outside_permitted_directories_are_rejected(run_directory, tmp_path):
    permitted, forbidden = run_directory / "a", run_directory / "b"
    assert len(read_dataset([permitted], permitted_directories=[permitted]).cell_ids) == N_CELLS
    (permitted / "link").symlink_to(forbidden)
    cases = [([forbidden], None), ([permitted / "../b"], None), ([permitted / "link"], None)]
    cases += [([], write_sheet(permitted, "path\n../b\n")), ([permitted], write_sheet(tmp_path, "section\na\n"))]
    for paths, sheet in cases:
        with pytest.raises(NichelensError, match="outside the directories"):
            read_dataset(paths, ImportOptions(sheet=sheet and str(sheet)), permitted_directories=[permitted])
    (permitted / "cells.parquet").unlink()
    (permitted / "cells.parquet").symlink_to(forbidden / "cells.parquet")
    with pytest.raises(NichelensError, match=r"cells\.parquet is outside"):
        read_dataset([permitted], permitted_directories=[permitted])


def test_um_per_unit_overrides_scale_of_every_source(tmp_path):
    first = builders.write_visium(tmp_path / "a", um_per_pixel=0.5)
    second = builders.write_visium(tmp_path / "b", um_per_pixel=0.25)
    np.testing.assert_allclose(read_paths(first, second, um_per_unit=0.5).positions, np.vstack([SPOT_XY, 2 * SPOT_XY]))


def test_sheet_by_fov_is_rejected_for_several_slides(tmp_path):
    slides = [builders.write_cosmx(tmp_path / name, *builders.build_cosmx_tables()) for name in "ab"]
    with pytest.raises(NichelensError, match="repeat between the slides"):
        read_paths(*slides, sheet=write_sheet(tmp_path, "fov,section\n1,left\n2,right\n"))


def read_with_sheet_column(tmp_path, column, values, **roles):
    """Import six sections with a sheet that has `values` in `column`. Return six cells' metadata and the notes."""
    pd.DataFrame({"section": list("abcdef"), column: values}).to_csv(tmp_path / "sheet.csv", index=False)
    imported = import_anndata(
        build_anndata(section=list("abcdef") * 4), tmp_path, sheet=tmp_path / "sheet.csv", **roles
    )
    return imported.columns[:6], join_notes(imported)


@pytest.mark.parametrize(
    "values",
    [["1.1", "1.10", "1.2", "2.1", "2.2", "2.3"], ["none", "10", "20"] * 2, ["AA", "Aa", "aa"] * 2],
    ids=["cage and animal", "doses", "genotypes"],
)
def test_distinct_sheet_labels_are_not_merged(tmp_path, values):
    columns, _ = read_with_sheet_column(tmp_path, "condition", values)
    assert list(columns["condition"]) == values


def test_spelling_variants_are_replaced_by_most_frequent(tmp_path):
    columns, notes = read_with_sheet_column(tmp_path, "diet", ["CHOW.", "Fat", *["Chow", "Fat"] * 2], condition="diet")
    assert list(columns["diet"]) == ["Chow", "Fat"] * 3
    assert "'CHOW.' as 'Chow'" in notes


def test_mostly_numeric_measurement_is_coerced_but_labels_are_not(tmp_path):
    ages = ["about 8", "9.25", "10", "11.5", "12", "7.75"]
    columns, notes = read_with_sheet_column(tmp_path, "age", ages)
    np.testing.assert_array_equal(columns["age"], [np.nan, 9.25, 10, 11.5, 12, 7.75])
    assert list(columns["age_as_written"]) == ages
    assert "with 'about 8' as missing" in notes
    assert list(read_with_sheet_column(tmp_path, "age", ages, categorical=("age",))[0]["age"]) == ages
    groups = [*"12345", "doublet"]
    assert list(read_with_sheet_column(tmp_path, "group", groups)[0]["group"]) == groups
    doses = ["none", "0.1", "0.5", "2.5", "none", "0.1"]
    assert list(read_with_sheet_column(tmp_path, "dose", doses)[0]["dose"]) == doses


def test_spelling_variants_in_parquet_categories_are_merged(tmp_path):
    diets = pd.Categorical(["Chow", "chow", "Chow", "Fat", "Fat", "Fat"])
    pd.DataFrame({"section": list("abcdef"), "condition": diets}).to_parquet(tmp_path / "sheet.parquet")
    imported = import_anndata(build_anndata(section=list("abcdef") * 4), tmp_path, sheet=tmp_path / "sheet.parquet")
    assert set(imported.columns["condition"]) == {"Chow", "Fat"}


def test_sheet_header_is_detected_after_notes_and_preamble(run_directory):
    with pd.ExcelWriter(run_directory.parent / "sheet.xlsx") as workbook:
        pd.DataFrame({"Notes": ["Exported on Monday"], "By": ["the facility"]}).to_excel(workbook, sheet_name="Read me")
        pd.DataFrame(SHEET).to_excel(workbook, sheet_name="Samples", index=False)
    sheet_with_preamble = write_sheet(
        run_directory.parent, "File,plan.xlsx\n" + pd.DataFrame(SHEET).to_csv(index=False)
    )
    for sheet in run_directory.parent / "sheet.xlsx", sheet_with_preamble:
        assert get_design(read_paths(sheet=sheet)) == [["S1", "m1", "WT"], ["S2", "m2", "KO"]]


def test_embeddings_of_several_files_are_joined_or_reported(tmp_path, library):
    first, second = build_anndata(), build_anndata()
    values = np.random.default_rng(0).normal(size=(N_CELLS, 9)).astype(np.float32)
    first.obsm.update(X_umap=values[:, :2], X_tsne=values[:, 2:4], X_pca=values[:, :5])
    second.obsm.update(X_umap=values[:, 4:6], X_pca=values)
    imported = read_paths(write_anndata(first, tmp_path, "a.h5ad"), write_anndata(second, tmp_path, "b.h5ad"))
    dataset, notes = library.add_dataset(imported, "study"), join_notes(imported)
    assert set(dataset.manifest.embedding_names) == {"X_umap", "X_tsne"}
    np.testing.assert_array_equal(dataset.get_embedding("X_umap"), np.vstack([values[:, :2], values[:, 4:6]]))
    expected = np.vstack([values[:, 2:4], np.full((N_CELLS, 2), np.nan)])
    np.testing.assert_array_equal(dataset.get_embedding("X_tsne"), expected)
    assert "'X_pca' is not imported, because it has 5 and 9 dimensions" in notes
    assert "'X_tsne' has no values for the cells of 'b'" in notes
    assert "only if they were computed on all of them together" in notes
    assert (
        len(render_url(library, "explore", beside="embedding:X_tsne").maps["beside"].spec.grid.cell_indices) == N_CELLS
    )
