"""Parsing, storing, matching and downloading gene sets and ligand-receptor tables."""

import gzip

import pandas as pd
import pytest
from click.testing import CliRunner

from nichelens.dashboard.commands.resources import resources as resources_command
from nichelens.data.resources.download import download_resource
from nichelens.data.resources.parsing import read_resource
from nichelens.data.resources.store import ResourceStore, find_gene_indices, match_gene_sets
from nichelens.data.runtime.errors import NichelensError
from tests.builders import simulate_striped_tissue

GENE_SETS = {"Wound, healing": ["Gfap", "Vim"], "Myelin": ["Mbp", "Plp1", "H2-K1"]}
GMT_TEXT = "Wound, healing\thttp://example.org/a\tGfap\tVim\nMyelin\t\tMbp\tPlp1\tH2-K1\n"
HALLMARK = "mh.all.v2024.1.Mm.symbols.gmt"
LIANA_CSV = (
    '"","source","target","source_genesymbol","target_genesymbol","resource"\n'
    '"1","P1","COMPLEX:P2_P3","TGFB1","TGFBR1_TGFBR2","consensus"\n'
    '"2","P4","P5","Csf1","Csf1r","mouseconsensus"\n'
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("sets.gmt", GMT_TEXT.encode()),
        ("sets.GMT.gz", gzip.compress(GMT_TEXT.encode(), mtime=0)),
        ("sets.gmt.txt", b'\xef\xbb\xbf"Wound, healing"\tna\tGfap\tVim\t\t\r\n\r\nMyelin\t\tMbp\t Plp1\tH2-K1\r\n'),
        ("enrichr.gmt", b"Wound, healing\t\tGfap,1.0\tVim,0.5\t\nMyelin\t\tMbp,1.0\tPlp1,1.0\tH2-K1,1.0\t\n"),
        ("long.csv", b"gs_name;gene_symbol\nWound, healing;Gfap\n;Vim\nMyelin;Mbp\nMYELIN;Plp1\nMyelin.;H2-K1\n"),
        ("lists.csv", b'Term,Genes\n"Wound, healing","Gfap, Vim"\nMyelin,Mbp Plp1 H2-K1\n'),
    ],
)
def test_gene_sets_are_parsed_from_common_formats(name, content):
    assert read_resource(content, name).gene_sets == GENE_SETS


@pytest.mark.parametrize(
    "text",
    [
        "ligand,receptor\nTgfb1,Tgfbr1_Tgfbr2\nWnt5a,\n",
        "ligand,receptor,ligand_genes,receptor_genes\nTGFB1,TGFbR1_R2,Tgfb1,Tgfbr1_Tgfbr2\nx,y,NA,Fzd1\n",
        '"",ligand,receptor,ligand.symbol,receptor.symbol\nA,TGFB1,TGFbR1_R2,Tgfb1,"Tgfbr1, Tgfbr2"\nB,x,y,,\n',
        "Pairs from the literature\n\nLigand;Receptor\nTgfb1;Tgfbr1 + Tgfbr2\n;Fzd1\n",
    ],
)
def test_pairs_are_parsed_from_common_formats(text):
    parsed_resource = read_resource(text.encode(), "pairs.csv")
    assert parsed_resource.pairs[["ligand", "receptor"]].to_numpy().tolist() == [["Tgfb1", "Tgfbr1_Tgfbr2"]]
    assert "1 row lacks" in parsed_resource.notes[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sets.gmt", b"Myelin,na,Mbp,Plp1\n", "Line 1 of sets.gmt"),
        ("sets.gmt", b"", "contains no gene sets"),
        ("sets.gmt", GMT_TEXT.encode("utf-16"), "not UTF-8"),
        ("cells.csv", b"x,y\n1,2\n", "needs the columns"),
    ],
)
def test_malformed_file_raises_error(library, name, content, message):
    with pytest.raises(NichelensError, match=message):
        read_resource(content, name).add_to_store(ResourceStore(library), name, name)


def test_gene_names_match_exactly_then_case_insensitively_and_by_id():
    gene_table = pd.DataFrame({"name": ["dl", "Dl", "Gfap"], "symbol": ["dl", "Dl", "Gfap"], "id": ["", "", "ENSG7.2"]})
    assert find_gene_indices(["Dl", "dl", "GFAP", "ENSG7", "Vim", ""], gene_table).tolist() == [1, 0, 2, 2, -1, -1]


def test_default_resource_is_best_match_excluding_simulated(library):
    dataset, store = library.add_dataset(simulate_striped_tissue(), "stripes"), ResourceStore(library)
    store.add_gene_sets("demo", {"A": [f"Gene{index}" for index in range(30)]}, is_simulated=True)
    with pytest.raises(NichelensError, match="no gene sets yet"):
        store.resolve_resource("gene_sets", dataset)
    store.add_gene_sets("human", {"A": ["GENE1", "GENE2", "GENE3"]})
    mouse_resource = store.add_gene_sets("mouse", {"A": ["Gene1", "Gene2", "GENE2"], "B": ["Absent"]})
    assert store.resolve_resource("gene_sets", dataset).name == "mouse"
    assert {name: list(indices) for name, indices in match_gene_sets(mouse_resource, dataset.genes).items()} == {
        "A": [1, 2]
    }
    with pytest.raises(NichelensError, match="already has"):
        store.add_gene_sets("Mouse", {"C": ["Gene4"]})


def test_published_resource_is_downloaded_once_and_stored(library, publisher):
    publisher.files = {HALLMARK: GMT_TEXT.encode(), "omni_resource.csv": LIANA_CSV.encode()}
    store = ResourceStore(library)
    assert download_resource(store, "hallmark-mouse").id == download_resource(store, "hallmark-mouse").id
    assert publisher.requested_paths == [f"/gsea-msigdb/msigdb/release/2024.1.Mm/{HALLMARK}"]
    assert store.get_resource("Hallmark, mouse").table.groupby("set")["gene"].agg(list).to_dict() == GENE_SETS
    assert download_resource(store, "consensus-human").table["receptor"].tolist() == ["TGFBR1_TGFBR2"]
    assert download_resource(store, "consensus-mouse").table["ligand"].tolist() == ["Csf1"]


@pytest.mark.parametrize(
    ("response", "cause"),
    [(None, "404"), ((GMT_TEXT.encode(), 5000), "truncated"), (b"<html>Sign in</html>", "web page")],
)
def test_failed_download_reports_cause_and_stores_nothing(library, publisher, response, cause):
    publisher.files = {HALLMARK: response}
    with pytest.raises(NichelensError, match=f"{cause}.*add the file"):
        download_resource(ResourceStore(library), "hallmark-mouse")
    assert ResourceStore(library).list_resources() == []


def test_command_adds_lists_shows_and_removes_resource(library, tmp_path):
    def run_command(*arguments):
        return CliRunner().invoke(resources_command, [*arguments, "--library", str(library.directory)])

    (tmp_path / "mine.gmt").write_text(GMT_TEXT)
    assert "Added mine: 2 gene sets" in run_command("add", str(tmp_path / "mine.gmt")).output
    assert "mine: 2 gene sets (mine.gmt)" in run_command("list").output
    assert "Myelin,Plp1" in run_command("show", "mine").output
    assert run_command("remove", "mine").exit_code == 0
    assert "has no resource 'mine'" in run_command("show", "mine").output


def test_real_cellchatdb_and_go_files_are_parsed(library, shared_data):
    def add_shared_file(name):
        return read_resource(shared_data / "resources" / name, name).add_to_store(ResourceStore(library), name, name)

    pairs = add_shared_file("cellchatdb_v2_mouse.csv")
    assert list(pairs.table.iloc[0]) == ["Tgfb1", "Tgfbr1_Tgfbr2", "TGFb", False]
    assert (pairs.species, pairs.table["contact"].sum() > 600) == ("mouse", True)
    gene_sets = add_shared_file("GO_Biological_Process_2021.human.gmt")
    assert (gene_sets.species, gene_sets.size > 6000) == ("human", True)


def test_non_contact_annotation_is_not_parsed_as_contact(library):
    annotations = ["Cell-Cell Contact", "Non-contact", "noncontact", "Secreted"]
    pairs = pd.DataFrame({"ligand": list("ABCD"), "receptor": "E", "annotation": annotations})
    assert list(ResourceStore(library).add_pairs("marked", pairs).table["contact"]) == [True, False, False, False]
