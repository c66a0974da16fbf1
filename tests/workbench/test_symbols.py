"""Adding symbols to a dataset whose genes have only ids."""

from dataclasses import replace

import pandas as pd
import pytest

from nichelens.data.readers.common.genes import build_gene_table
from nichelens.data.resources.parsing import read_resource
from nichelens.data.resources.store import ResourceStore, match_pairs
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.api import Atlas
from nichelens.models.tasks.annotate import Annotate
from tests.builders import simulate_striped_tissue
from tests.editing.helpers import store_fit

HUMAN_SYMBOLS = {
    "ENSG00000131095": "GFAP",
    "ENSG00000171885": "AQP4",
    "ENSG00000197971": "MBP",
    "ENSG00000118785": "SPP1",
    "ENSG00000026508": "CD44",
}


def add_tissue(library, first_ids):
    imported = simulate_striped_tissue(200, labelled=False)
    ids = [*first_ids, *(f"LOC{index}" for index in range(len(first_ids), len(imported.genes)))]
    genes = build_gene_table(pd.DataFrame({"symbol": ids, "id": ""}))
    return Atlas(library, library.add_dataset(replace(imported, genes=genes), "tissue").id, quiet=True)


def test_bundled_symbols_reach_results_resources_and_exports(library, run_command):
    atlas = add_tissue(library, list(HUMAN_SYMBOLS))
    fit = store_fit(library, "tissue", "denoise")
    resource = read_resource(b"ligand,receptor\nSPP1,CD44\n", "pairs.csv").add_as_user_file(
        ResourceStore(library), "pairs.csv"
    )
    old_table = atlas.analyze("markers")
    atlas.get_labels().copy_to("mine")
    old_results = atlas.dataset.manifest.current_results
    assert match_pairs(resource, atlas.dataset).empty

    assert "Added symbols to 5 of 30 genes" in run_command("add-symbols", "tissue")
    assert atlas.dataset.manifest.current_results == {"denoise": fit.key}
    table = atlas.analyze("markers")
    assert table["gene"].tolist() == old_table["gene"].replace(HUMAN_SYMBOLS).tolist()
    assert atlas.dataset.get_labels().names == atlas.dataset.get_labels("mine").names
    assert any(set(name.split("/")) < set(HUMAN_SYMBOLS.values()) for name in table["label"])
    assert match_pairs(resource, atlas.dataset)["pair"].tolist() == ["SPP1:CD44"]
    assert atlas.to_anndata(generated=False).var["gene_id"]["GFAP"] == "ENSG00000131095"
    assert atlas.dataset.get_gene_index("ENSG00000171885") == 1

    atlas.undo()
    assert atlas.dataset.genes["name"][0] == "ENSG00000131095"
    assert atlas.dataset.manifest.current_results == old_results


@pytest.mark.parametrize("edited_name", ["tissue", "reference"])
def test_fit_that_matches_genes_has_a_new_key_after_symbols(library, edited_name):
    add_tissue(library, ["AT1G1"])
    reference = library.add_dataset(simulate_striped_tissue(200, spatial=False), "reference")
    fit, task = store_fit(library, "tissue", "annotate", reference=reference.id), Annotate(reference=reference.id)
    assert task.compute_key(library.dataset("tissue")) == fit.key
    Atlas(library, library.dataset(edited_name).id).add_gene_symbols({"AT1G1": "Gene0", "Gene1": "LOC1"})
    assert task.compute_key(library.dataset("tissue")) != fit.key
    assert library.dataset("tissue").manifest.current_results == {"annotate": fit.key}


@pytest.mark.parametrize(
    "content",
    [
        b"id,symbol\nAT1G1.1,ARF\nAT1G2,PIN\nAT1G3,PIN\nAT1G4,NA\n",
        b"AT1G1\tARF\tGene Expression\nAT1G2\tPIN\tGene Expression\nAT1G3\tPIN\tGene Expression\n",
        b"AT1G1 ARF\nAT1G2 PIN\nAT1G3 PIN\n",
        b"AT1G4,\nAT1G1,ARF\nAT1G2,PIN\nAT1G3,PIN\n",
        "Note;Gene name;Gene stable ID\r\nx; ARF ;at1g1\r\nx;PIN;AT1G2\r\nx;PIN;AT1G3\r\nx;2-Sep;AT1G4".encode(
            "utf-8-sig"
        ),
    ],
)
def test_own_table_as_people_save_it(library, tmp_path, content):
    atlas = add_tissue(library, ["AT1G1.1", "AT1G2", "AT1G3", "AT1G4"])
    (tmp_path / "symbols.csv").write_bytes(content)
    atlas.add_gene_symbols(tmp_path / "symbols.csv")
    assert atlas.dataset.genes["name"][:5].tolist() == ["ARF", "PIN (AT1G2)", "PIN (AT1G3)", "AT1G4", "LOC4"]
    assert atlas.dataset.genes["id"][0] == "AT1G1.1"


@pytest.mark.parametrize("table", [None, {"other": "ARF"}])
def test_table_without_matches_is_refused(library, table):
    atlas = add_tissue(library, ["AT1G1"])
    with pytest.raises(NichelensError, match=r"No gene of tissue gets a new symbol.*'AT1G1'"):
        atlas.add_gene_symbols(table)
    assert atlas.list_edits().empty
