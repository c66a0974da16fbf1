"""Browser tests of importing, uploading and managing datasets on the Datasets page."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

from nichelens.data.library import Library
from nichelens.data.readers.common import limits
from tests.browser import run_server
from tests.readers import builders
from tests.readers.builders import CELL_IDS, CELL_TYPES, COUNTS, XY
from tests.server.clients import create_client


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets-page")
    for name in "a", "b":
        builders.write_xenium(root / "permitted" / name)
    (root / "permitted/sheet.csv").write_text("section;replicate;condition\na;m1;WT\nb;m2;KO\n")
    (root / "permitted/shortcut").symlink_to(builders.write_xenium(root / "private"))
    library = Library(root / "library")
    with run_server(library, "--allow", root / "permitted") as url:
        yield url, library, root


def find_field(session, label):
    control = session.page.locator("label.control", has=session.page.get_by_text(label, exact=True))
    return control.locator("input, select")


def upload_file(session, button, path, expected_text):
    with session.page.expect_file_chooser() as chooser:
        session.page.get_by_role("button", name=button).click()
    chooser.value.set_files(path)
    session.page.get_by_text(expected_text).first.wait_for()
    session.wait_until_idle()


def test_add_page_imports_selected_directories_with_options(server, visit):
    url, library, _ = server
    session = visit(url).open_page("datasets").click_button("Add a dataset")
    assert "Xenium" in session.get_text("#server-files-list")
    assert "shortcut" not in session.get_text("#server-files-list")
    session.click_button("Select a").click_button("Select b").click_button("Use the 2 selected")
    assert "48 cells × 6 genes" in session.get_text("#summary-panel")
    assert session.page.locator(".thumbnail img").evaluate("(image) => image.naturalWidth") > 0
    find_field(session, "Name").fill("Study")
    session.click_button("Sample sheet").click_button("sheet.csv")
    session.enter_text("um_per_unit", 2).choose_option("y_down", "Up")
    assert "condition (2 values)" in session.get_text("#summary-panel")
    assert find_field(session, "Name").input_value() == "Study"
    assert "Study is in the library" in session.click_button("Add to the library").get_text()
    assert session.query["new-name"] == "Study"  # which fills the field again if the import is cancelled
    dataset = library.dataset("Study")
    np.testing.assert_allclose(dataset.layout().positions, np.vstack([XY, XY]) * 2)
    assert (dataset.conditions.names, dataset.layout().y_down) == (("KO", "WT"), False)


def test_uploaded_directory_can_be_imported_labelled_exported_deleted_and_restored(server, visit, tmp_path):
    url, library, _ = server
    directory = builders.write_merscope(tmp_path / "liver", ids=CELL_IDS)
    with (directory / "cell_by_gene.csv").open("a") as file:
        file.write("\n" * 9_000_000)  # more than one chunk
    (directory / "summary.html").write_text("not needed")
    session = visit(url, theme="dark").open_page("datasets", tab="add")
    session.page.on("dialog", lambda dialog: dialog.accept())
    upload_file(session, "Upload a folder", directory, "24 cells × 6 genes")
    uploaded_files = {path.name: path.read_bytes() for path in library.directory.glob("uploads/**/liver/*")}
    assert uploaded_files == {path.name: path.read_bytes() for path in directory.glob("cell_*")}
    session.click_button("Add to the library")

    pd.DataFrame({"cell": CELL_IDS, "kind": CELL_TYPES}).to_excel(tmp_path / "labels.xlsx", index=False)
    session.open_page("datasets", tab="details", dataset="liver").click_button("Join metadata")
    upload_file(session, "Upload a table", tmp_path / "labels.xlsx", "24 of 24 cells")
    session.click_button("Add the columns")
    assert find_field(session, "Label").evaluate("(select) => select.selectedOptions[0].text") == "None"
    find_field(session, "Label").select_option("kind")
    find_field(session, "Name").fill("Liver 1")
    find_field(session, "Micrometres per unit").fill("2")
    session.click_button("Save changes").click_button("Export as .h5ad")
    assert library.dataset("Liver 1").roles.label == "kind"
    with session.page.expect_download() as download:
        session.page.get_by_role("link", name="Download Liver 1").click()
    exported = ad.read_h5ad(download.value.path())
    assert download.value.suggested_filename == "Liver-1.h5ad"
    assert list(exported.obs["kind"]) == CELL_TYPES
    np.testing.assert_allclose(exported.obsm["spatial"], XY * 2)
    np.testing.assert_array_equal(exported.X.toarray(), COUNTS)

    assert "Liver 1" in session.click_button("Delete").get_text("#trash")
    assert "Liver 1" not in [dataset.name for dataset in library.list_datasets()]
    assert "Liver 1" in session.click_button("Restore").get_text("#cards")


def test_add_page_reports_forbidden_paths_and_ambiguous_input(server, visit):
    url, _, root = server
    session = visit(url).open_page("datasets", tab="add", path=root / "permitted/shortcut")
    assert "outside the directories" in session.get_text()
    session.open_page("datasets", tab="add", folder=root / "private")
    assert "not a directory that this server may read" in session.get_text()
    directory = builders.write_merscope(builders.write_merscope(root / "permitted/twice"), "cellpose_")
    assert "Choose what to import" in session.open_page("datasets", tab="add", path=directory).get_text()
    assert "MERSCOPE" in session.click_button("cellpose_cell_by_gene.csv").get_text("#summary-panel")


def test_upload_rejects_invalid_names_and_excess_bytes(library):
    client = create_client(library)

    def begin_upload(size):
        screen = {"width": 1366, "height": 768, "pixelRatio": 1, "theme": "light"}
        return client.post(
            "/_action/begin-upload", json={"url": "datasets", "screen": screen, "argument": {"size": size}}
        ).json

    def send_chunk(name, offset=0, data=b"12345"):
        return client.post(
            "/_upload", query_string={"upload_id": upload_id, "name": name, "offset": offset}, data=data
        ).json

    assert "an upload can have at most 200.0 GB" in begin_upload(limits.MAX_UPLOAD_BYTES + 1)["error"]
    upload_id = begin_upload(10)["data"]
    assert all("cannot be uploaded" in send_chunk(name)["error"] for name in ("../a.csv", "/a.csv", "a\\b.csv", ""))
    assert [send_chunk("a.csv"), send_chunk("a.csv"), send_chunk("a.csv", 5)] == [{}] * 3
    assert all(
        "as announced" in reply["error"]
        for reply in (send_chunk("a.csv", 10), send_chunk("b.csv"), send_chunk("a.csv", 99, b""))
    )
    assert [path.read_bytes() for path in library.directory.rglob("*.csv")] == [b"1234512345"]
