"""The task `domains`, on planted tissue and on real cortex."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from nichelens.data.readers.pipeline.importer import read_dataset
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.api import Domains, Workspace
from nichelens.models.running import run
from nichelens.models.tasks.domains import DOMAIN_COLUMN
from tests.builders import build_imported_dataset
from tests.domains.builders import assign_lesion, score_domains, simulate_domains


def test_default_finds_layers_in_order_and_names_them_by_markers(library):
    dataset = library.add_dataset(simulate_domains(batch_sd=0.5), "tissue")
    result = run(Domains(), dataset)
    assert result.info["suggested_domains"] == 3
    assert score_domains(result, dataset) > 0.85
    top_genes = [name.partition(": ")[2].split("/") for name in result.table()["domain"]]
    # The numbering starts at the larger of the two outer layers.
    assert [{int(gene.removeprefix("Gene")) // 4 for gene in genes} for genes in top_genes] == [{2}, {1}, {0}]
    exported = Workspace(library.directory)["tissue"].to_anndata().obs
    expected = pd.crosstab(exported["sample"], exported[DOMAIN_COLUMN], normalize="index")
    np.testing.assert_allclose(result.table("sections")["fraction"], expected.to_numpy().ravel())


@pytest.mark.parametrize("roles", [{}, {"condition": "sample"}], ids=["replicates", "one section per condition"])
def test_batch_effect_is_removed_and_lesion_of_one_section_remains(library, roles):
    dataset = library.add_dataset(simulate_domains(assign_lesion, batch_sd=0.7, **roles), "tissue")
    result = run(Domains(domains=3), dataset)
    assert score_domains(result, dataset) > 0.8
    assert result.table("sections").query("section == 's0'")["fraction"].min() < 0.01
    if not roles:  # the planted batch effect is strong enough to matter
        assert score_domains(run(Domains(domains=3, integrate=False), dataset), dataset) < 0.6


def test_tissue_without_domains_is_reported(library):
    imported = simulate_domains(lambda positions, section_codes: np.zeros(len(positions), int))
    result = run(Domains(), library.add_dataset(imported, "tissue"))
    assert not result.table("evidence")["is_supported"].any()
    assert result.notes[0].startswith("No number of domains is supported")


def test_three_dimensional_tissue(library):
    imported = simulate_domains(lambda positions, _: (positions[:, 2] > 0.5).astype(int), n_sections=1, n_axes=3)
    dataset = library.add_dataset(imported, "tissue")
    assert score_domains(run(Domains(domains=2), dataset), dataset) > 0.8


def test_table_without_genes_uses_cell_types_and_skips_an_unlabelled_section(library):
    tissue = simulate_domains(n_cells=2100, n_sections=3)
    is_labelled_section = (tissue.columns["sample"] != "s2").to_numpy()
    is_labelled = is_labelled_section & (np.arange(2100) % 5 > 0)
    columns = tissue.columns.assign(cell_type=tissue.columns["cell_type"].where(is_labelled))
    imported = build_imported_dataset(
        np.zeros((2100, 0)), tissue.positions, columns, section="sample", label="cell_type"
    )
    dataset = library.add_dataset(imported, "table")
    result = run(Domains(), dataset)
    assert result.table()["domain"].tolist() == ["1: Type 2", "2: Type 1", "3: Type 0"]
    assert score_domains(result, dataset, is_labelled_section) > 0.8
    assert np.array_equal(result.get_column(DOMAIN_COLUMN).groups.codes >= 0, is_labelled_section)


def test_empty_cells_get_a_domain_and_cells_without_position_or_selection_do_not(library):
    tissue = simulate_domains()
    counts, positions = tissue.values.toarray(), tissue.positions.copy()
    counts[:100], positions[100:110] = 0, np.nan
    dataset = library.add_dataset(build_imported_dataset(counts, positions, tissue.columns, section="sample"), "tissue")
    mask = (tissue.columns["truth"] != "d0").to_numpy()
    result = run(Domains(domains=2, selection=dataset.create_selection(mask).fingerprint), dataset)
    has_domain = mask & np.isfinite(positions[:, 0])
    assert np.array_equal(result.get_column(DOMAIN_COLUMN).groups.codes >= 0, has_domain)
    assert score_domains(result, dataset, has_domain & (np.arange(1500) < 100)) > 0.8


def test_key_ignores_cell_types_unless_they_are_the_source(library):
    dataset = library.add_dataset(simulate_domains(n_cells=200, label="cell_type"), "tissue")
    edited = dataset.with_column("cell_type", dataset.get_column("truth").series)
    assert Domains().compute_key(dataset) == Domains(label="truth").compute_key(edited)
    assert Domains(source="labels").compute_key(dataset) != Domains(source="labels").compute_key(edited)
    resolved = Domains().resolve_defaults(dataset)
    assert resolved.resolve_defaults(dataset) == resolved


def test_unsuitable_input_is_refused_with_its_cause(library):
    tissue = simulate_domains(n_cells=60)
    with pytest.raises(NichelensError, match="7 domains need at least 70 cells"):
        run(Domains(domains=7), library.add_dataset(tissue, "small"))
    with pytest.raises(NichelensError, match="no predicted positions"):
        run(Domains(), library.add_dataset(replace(tissue, positions=None, unit=None), "dissociated"))
    with pytest.raises(NichelensError, match="the same type or expression"):
        run(Domains(), library.add_dataset(build_imported_dataset(np.ones((60, 5)), tissue.positions), "constant"))


def test_layers_of_real_cortex_are_recovered(library, shared_data):
    dataset = library.add_dataset(read_dataset([shared_data / "starmap_mpfc_3samples.h5ad"]), "cortex")
    codes = run(Domains(domains=4), dataset).get_column(DOMAIN_COLUMN).groups.codes
    assert adjusted_rand_score(dataset.get_labels("layer").codes, codes) > 0.8
