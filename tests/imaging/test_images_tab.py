"""The Datasets page imports, attaches and aligns tissue data, and shows a viewer neither controls nor paths."""

from dataclasses import replace
from urllib.parse import parse_qs, urlencode, urlsplit

import numpy as np
import pytest
from PIL import Image
from plotly.io.json import to_json_plotly

from nichelens.dashboard.access.accounts import User
from nichelens.dashboard.components.builder import build_components
from nichelens.dashboard.pages.datasets import attach_form
from nichelens.dashboard.pages.datasets.import_tab import PREVIEW_POOL
from nichelens.dashboard.pages.datasets.landmark_editor import add_landmark
from nichelens.dashboard.shell.actions import STALE_PAGE_MESSAGE
from nichelens.dashboard.shell.routing import render_tab
from nichelens.data.imaging.affine import transform_points
from nichelens.data.imaging.placement import list_placements
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.atomic_io import STAGING_PREFIX
from nichelens.models.api import Workspace
from nichelens.models.ingestion.attach_job import run_attachment, submit_attachment
from nichelens.models.ingestion.imaging_preview import preview_attachment
from nichelens.models.jobs.attach_options import AttachArguments
from nichelens.models.jobs.queue import list_pending_attachments
from nichelens.models.maintenance.dataset_usage import validate_not_in_use
from tests.browser import run_server
from tests.forms.helpers import create_context, render_url
from tests.imaging.attachment_builders import PIXEL_UM, draw_cells, read_pixels_under_cells, write_slide
from tests.readers.builders import N_CELLS
from tests.server.clients import create_client, post_action, upload_file


def upload_path(session, button, path, expected_text):
    with session.page.expect_file_chooser() as chooser:
        session.page.get_by_role("button", name=button).click()
    chooser.value.set_files(path)
    session.page.get_by_text(expected_text).first.wait_for()
    session.wait_until_idle()


def click_landmark(session, card, point):
    previous_query = parse_qs(urlsplit(session.page.url).query)
    plane_point = card.spec.grid.facets[0].to_plane(np.array([point]))[0]
    session.page.mouse.click(*session.to_page_coordinates(card.name, *plane_point))
    session.page.wait_for_url(lambda url: parse_qs(urlsplit(url).query) != previous_query)


def get_text(library, role="editor", **query):
    context = replace(create_context(library, "datasets", **query), user=User("guest", role))
    return to_json_plotly(build_components(render_tab(context).root, context))


def test_uploaded_slide_is_imported_and_a_mirrored_stain_is_aligned(library, visit, tmp_path):
    Image.fromarray(draw_cells(77).T).save(tmp_path / "stain.png")
    with run_server(library) as url:
        session = visit(url).open_page("datasets", tab="add")
        upload_path(session, "Upload a folder", write_slide(tmp_path / "liver"), "Morphology")
        assert "Link" not in session.get_text("#tissue-data-panel")
        session.choose_option("attach-outlines", "Skip").click_button("Add to the library")
        dataset = library.dataset("liver")
        assert sorted(attachment.kind for attachment in dataset.manifest.attachments) == ["image", "transcripts"]
        assert set(read_pixels_under_cells(dataset)) == {200}
        assert list(library.paths.uploads.iterdir()) == []

        Workspace(library.directory, quiet=True)["liver"].attach(tmp_path / "stain.png")
        session.open_page("datasets", tab="images")
        session.page.locator("tr", has_text="Not aligned").get_by_role("button", name="Align").click()
        session.wait_until_idle()
        points = np.array([[60.0, 100], [60, 700], [360, 400]])
        maps = render_url(library, "datasets", **session.query).maps
        pointer = {"name": "landmarks-tissue", "plane": "000000", "x": 0, "y": 0, "max_distance": 1}
        with pytest.raises(NichelensError, match=STALE_PAGE_MESSAGE):  # as after a flip in another browser tab
            add_landmark(create_context(library, "datasets", **session.query), pointer)
        for point in points:
            click_landmark(session, maps["landmarks-image"], point)
            click_landmark(session, maps["landmarks-tissue"], point[::-1] * PIXEL_UM)
        session.wait_until_idle()
        assert session.read_map("landmarks-tissue")["shapes"][-1]["labels"] == ["1", "2", "3"]
        session.click_button("Save the alignment")
        placement = list_placements(library.dataset("liver"), "image")[-1]
        np.testing.assert_allclose(transform_points(placement.transform, points), points[:, ::-1] * PIXEL_UM, atol=2)


def test_uploaded_image_is_previewed_attached_and_released(library, tmp_path, monkeypatch):
    slides = [write_slide(tmp_path / name) for name in "ab"]
    atlas = Workspace(library.directory, quiet=True).add(slides, "Study", skip="all")
    monkeypatch.setattr(
        PREVIEW_POOL,
        "get_attachment_preview",
        lambda _, arguments, **__: preview_attachment(library.directory, arguments),
    )
    monkeypatch.setattr(
        attach_form, "submit_attachment", lambda _, arguments: run_attachment(library, arguments, Progress())
    )
    Image.fromarray(draw_cells(77)).save(tmp_path / "stain.png")
    client = create_client(library)
    path = upload_file(client, "stain.png", (tmp_path / "stain.png").read_bytes(), target="attach")
    query = {"tab": "images", "attach": path, "pixel-size": PIXEL_UM, "attach-images": "link"}
    assert "Choose the section" in get_text(library, **query)
    query["attach-sections"] = "b"
    assert "Disk space" in get_text(library, **query)
    post_action(client, "attach-files", True, f"datasets?{urlencode(query)}", fields={"image-name": "H&E"})
    assert read_pixels_under_cells(atlas.dataset, "H&E").tolist() == [0] * N_CELLS + [77] * N_CELLS
    assert list(library.paths.uploads.iterdir()) == []
    [attachment] = atlas.dataset.manifest.attachments
    assert (attachment.is_linked, attachment.source_path) == (False, "")
    collinear_points = dict.fromkeys(["image-points", "tissue-points"], "0,0,10,10,30,30")
    assert "lie on one line" in get_text(library, tab="images", align=attachment.id, **collinear_points)


def test_viewer_sees_problems_without_paths_and_cannot_attach(library, tmp_path):
    slide = write_slide(tmp_path / "confidential")
    Workspace(library.directory, quiet=True).add(slide, "Study", link=True, skip=["outlines", "transcripts"])
    (slide / "morphology_focus.ome.tif").unlink()

    assert "confidential" in get_text(library, tab="images")
    for query, expected in (
        ({"tab": "images"}, "missing or damaged"),
        ({"tab": "storage"}, "A linked file"),
        ({"tab": "images", "attach": str(slide)}, "Nothing to show"),
    ):
        text = get_text(library, "viewer", **query)
        assert expected in text
        assert "confidential" not in text


def test_queued_job_blocks_deletion_and_its_cancellation_removes_partial_files(library, tmp_path):
    slide = write_slide(tmp_path / "slide")
    dataset = Workspace(library.directory, quiet=True).add(slide, "Study", skip="all").dataset
    arguments = AttachArguments(dataset_id=dataset.id, path=str(slide), permitted_directories=(str(slide),))
    with library.get_lock("slot-attachment-0"), library.get_lock("slot-attachment-1"):
        job = submit_attachment(dataset, arguments)
        assert list_pending_attachments(dataset) == [job]
        with pytest.raises(NichelensError, match="Attaching slide to Study"):
            validate_not_in_use(dataset)
        (library.paths.datasets / f"{STAGING_PREFIX}partial").mkdir()
        job.cancel()
    assert job.wait().state == "cancelled"
    assert list(library.paths.datasets.iterdir()) == [dataset.directory]
    assert list_pending_attachments(dataset) == []
