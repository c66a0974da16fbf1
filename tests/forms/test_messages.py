"""Messages on a page name controls, never command-line flags or ids, and every disabled button gives its reason."""

import ast
import re
from dataclasses import replace

import pandas as pd
import pytest
from plotly.io.json import to_json_plotly

from nichelens.dashboard.access.accounts import User
from nichelens.dashboard.components.blocks import VIEWER_TOOLTIP
from nichelens.dashboard.components.builder import build_components
from nichelens.dashboard.framework.elements import Button, FileUpload
from nichelens.dashboard.framework.page_wording import FLAG_LABELS, reword_for_page
from nichelens.dashboard.pages.datasets import import_tab
from nichelens.data.editing.trash import move_to_trash
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.models.ingestion.preview import compute_preview
from tests.builders import simulate_striped_tissue
from tests.forms.helpers import create_context, render_url
from tests.source_scan import ROOT, iter_source_nodes

COMMAND_ONLY_MODULES = (
    "output_paths.py",
    "slurm.py",
    "sbatch_options.py",
)  # a page sets no output path or sbatch option


def get_displayed_text(output):
    return to_json_plotly(build_components(output.root, output.context))


def test_no_flag_in_any_message_reaches_a_page():
    texts = {
        location: node.value
        for location, node in iter_source_nodes(ast.Constant, "--", "data", "models", "dashboard/pages")
        if location[0] not in COMMAND_ONLY_MODULES and isinstance(node.value, str)
        if re.search(r"--[a-z]", node.value) and "\n" not in node.value and "`nichelens analyze" not in node.value
    }
    assert len(texts) > 20
    administrator_command = re.compile(r"(administrator run|corrupt entries that) `nichelens [^`]+`")
    reworded = {location: administrator_command.sub("", reword_for_page(text, {})) for location, text in texts.items()}
    assert [location for location, text in reworded.items() if re.search(r"(?<!var\()--[a-z]", text)] == []


def test_every_flag_is_reworded_to_an_existing_control():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "dashboard/pages/datasets").glob("*.py"))
    assert [label for flag, label in FLAG_LABELS.items() if flag != "xy" and f'"{label}"' not in source] == []


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Use --absent-genes zero.", "Use “Genes absent from whole samples”: True zeros."),
        ("Raise max_q, or lower the option 'cells'.", "Raise “Maximum FDR”, or lower “Fewest cells”."),
        (f"The edit '{'0a' * 10}' of A has been undone.", "The edit of A has been undone."),
        ("Column 'max_q' of a--values.csv is empty.", "Column 'max_q' of a--values.csv is empty."),
    ],
)
def test_message_is_reworded(message, expected):
    assert reword_for_page(message, {"max_q": "Maximum FDR", "cells": "Fewest cells"}) == expected


def test_link_to_deleted_dataset_shows_no_id_and_no_other_dataset(library):
    deleted, _ = (library.add_dataset(simulate_striped_tissue(100), name) for name in ("a", "b"))
    previous_url = render_url(library, "datasets", tab="details").url_state
    assert previous_url.get_text("dataset") == deleted.id
    move_to_trash(deleted)
    assert "restore it from the trash" in render_url(library, "datasets", **previous_url.query).empty_state_text
    text = get_displayed_text(render_url(library, "genes", dataset=deleted.id))
    assert "The library has no such dataset" in text
    assert deleted.id not in text


def test_failed_preview_offers_the_control_that_it_advises(library, tmp_path, monkeypatch):
    path = tmp_path / "controls.csv"
    pd.DataFrame({"NegControlProbe_1": [1, 2, 0], "NegControlProbe_2": [0, 3, 1]}, list("abc")).to_csv(path)
    monkeypatch.setattr(import_tab.PREVIEW_POOL, "warm_up", lambda: None)
    monkeypatch.setattr(
        import_tab.PREVIEW_POOL,
        "get_preview",
        lambda paths, options, *_, **__: compute_preview(paths, options, [tmp_path]),
    )
    output = render_url(library, "datasets", tab="add", path=str(path), genes_in="columns")
    assert "Keep control probes as genes" in get_displayed_text(output)
    assert output.context.controls.labels == {"keep_controls": "Keep control probes as genes"}
    assert (
        render_url(
            library, "datasets", tab="add", path=str(path), genes_in="columns", keep_controls=True
        ).empty_state_text
        == ""
    )


def test_preview_does_not_show_missing_labels_as_cell_types(tmp_path):
    path, labels = tmp_path / "cells.csv", ["Neuron", "Glia", "Unlabelled", "Debris"] * 10
    pd.DataFrame({"Actb": range(40), "Gfap": 2, "Snap25": 1, "cell_type": labels}).add_prefix("c", axis=0).to_csv(path)
    preview = compute_preview([path], ImportOptions(genes_in="columns", missing_label=("Debris",)), [tmp_path])
    assert set(preview.qc_sample.labels.names) == {"Neuron", "Glia"}


def test_every_button_that_can_be_disabled_has_a_reason():
    calls = {
        location: ({keyword.arg for keyword in node.keywords}, ast.unparse(node.args[0]) != "''")
        for location, node in iter_source_nodes(ast.Call, "disabled=", "dashboard")
        if ast.unparse(node.func) == "Button" and node.args
        if any(keyword.arg == "disabled" for keyword in node.keywords)
    }
    assert len(calls) > 5
    # The tooltip of a button without a label is its name, and so no reason.
    assert [
        location
        for location, (keywords, has_label) in calls.items()
        if not ("disabled_reason" in keywords or ("tooltip" in keywords and has_label))
    ] == []


def test_disabled_button_and_upload_show_their_reason(library):
    context = create_context(library, "genes")
    button = Button("Go", tooltip="Start", disabled=True, disabled_reason="Not yet.")
    assert build_components(button, context).title == "Not yet."
    viewer_context = replace(context, user=User("guest", "viewer"))
    for element in Button("Go", action="save-results"), FileUpload("Add", id="upload"):
        assert build_components(element, viewer_context).title == VIEWER_TOOLTIP
