"""The request checks that apply with and without accounts."""

import gzip

import anndata as ad
import numpy as np
import pytest

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.server.security import MAX_BODY_BYTES
from nichelens.data.readers.common.import_options import ImportOptions
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.ingestion.import_job import submit_import
from tests.server.clients import TOKEN, add_accounts, create_client, get_page_text, post_action


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Host": "127.0.0.1:8050", "Origin": "http://127.0.0.1:8050", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "[::1]:8050"}, 200),
        ({"Host": "elsewhere.test"}, 400),
        ({"Host": "localhost.elsewhere.test"}, 400),
        ({"Origin": "http://elsewhere.test"}, 403),
        ({"Origin": "http://localhost:9999"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_host_and_origin_headers_are_validated(create_flask_app, headers, expected_status):
    response = post_action(
        create_flask_app().test_client(), "remove-results", [], headers=headers, query_string={"token": TOKEN}
    )
    assert response.status_code == expected_status
    assert "frame-ancestors 'self'" in response.headers["Content-Security-Policy"]
    assert (response.headers["X-Content-Type-Options"], response.headers["Cache-Control"]) == ("nosniff", "no-store")


def test_browser_may_store_plotly_and_revalidate_it(library):
    client, path = create_client(library), "/_dash-component-suites/plotly/package_data/plotly.min.js"
    assert client.get("/explore").cache_control.no_store
    response = client.get(path, headers={"Accept-Encoding": "gzip"})
    assert response.cache_control.private
    assert not response.cache_control.no_store
    headers = {"Accept-Encoding": "gzip", "If-None-Match": response.headers["ETag"]}
    assert client.get(path, headers=headers).status_code == 304


def test_cross_site_navigation_is_allowed(library):
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert create_client(library).get("/explore", headers=headers).status_code == 200


def test_shared_server_accepts_only_its_host_names(library, create_flask_app):
    add_accounts(library)
    client = create_flask_app(urls=("https://lab.test/",)).test_client()
    hosts = "lab.test", "192.0.2.7:8050", "localhost", "elsewhere.test"
    assert [client.get("/healthz", headers={"Host": host}).status_code for host in hosts] == [200, 200, 200, 400]


def test_request_bodies_are_limited_and_responses_compressed(library):
    client = create_client(library)
    oversized_environ = {"CONTENT_LENGTH": str(MAX_BODY_BYTES + 1)}
    assert post_action(client, "remove-results", [], environ_overrides=oversized_environ).status_code == 413
    assert b"Nichelens" in gzip.decompress(client.get("/", headers={"Accept-Encoding": "gzip"}).data)
    add_accounts(library)
    assert client.post("/login", data={"name": "x" * 20_000}).status_code == 413


@pytest.mark.parametrize("body", [None, [], {}, {"url": 1, "screen": {}}])
def test_malformed_request_gets_client_error(library, body, caplog):
    assert create_client(library).post("/_action/hover", json=body).status_code in (400, 415)
    assert not caplog.records


@pytest.mark.parametrize(
    "settings", [{"prefix": "/a b/"}, {"prefix": "/../"}, {"urls": ("lab.test",)}, {"proxy": "lab"}]
)
def test_invalid_setting_error_names_the_option(library, settings):
    with pytest.raises(NichelensError, match=r"--prefix|--url|--proxy"):
        ServerSettings(library, **settings)


def test_files_are_readable_only_in_permitted_directories(library, tmp_path):
    permitted_directory, private_directory = tmp_path / "permitted", tmp_path / "private"
    for directory in permitted_directory, private_directory:
        directory.mkdir()
    ad.AnnData(np.ones((30, 30), "f4")).write_h5ad(private_directory / "unpublished.h5ad")
    (permitted_directory / "link.h5ad").symlink_to(private_directory / "unpublished.h5ad")
    (permitted_directory / "directory_link").symlink_to(private_directory)
    (permitted_directory / "visible.h5ad").touch()

    client = create_client(library, permitted_directories=(permitted_directory,))
    assert "visible.h5ad" in get_page_text(client, f"datasets?tab=add&folder={permitted_directory}")
    for directory in private_directory, permitted_directory / "directory_link", permitted_directory / ".." / "private":
        assert "unpublished" not in get_page_text(client, f"datasets?tab=add&folder={directory}")
    job = submit_import(
        library, [str(permitted_directory / "link.h5ad")], ImportOptions(), "Linked", "", [permitted_directory]
    )
    assert "outside the directories" in job.wait().error
    assert library.list_datasets() == []
