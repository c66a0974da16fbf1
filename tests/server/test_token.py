"""Token authentication on a server without accounts."""

import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, urlsplit
from urllib.request import url2pathname

import psutil
import pytest
import requests

from nichelens.dashboard.access.access_token import pop_token
from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.server import browser_launch
from nichelens.dashboard.server.security import MAX_VIEWER_BODY_BYTES
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.stories import StoryStore
from nichelens.models.jobs.queue import list_jobs
from tests.browser import NICHELENS_COMMAND, run_server
from tests.jobs.probes import ProbeTask, list_started_probes, wait_until
from tests.server.clients import TOKEN, add_accounts, create_session, post_action
from tests.server.services import find_free_ports

HTML_HEADERS = {"Accept": "text/html"}


@contextmanager
def start_server(library, *options, **environment):
    """Run `nichelens serve` with extra `environment` variables, and yield the URL that it prints."""
    environment = {name: value for name, value in os.environ.items() if name != "NICHELENS_TOKEN"} | environment
    command = [*NICHELENS_COMMAND, "serve", "--library", library.directory, "--port", "0", "--no-browser", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.kill()


def ignore_expected_errors(tab):
    """Discard the console errors that the browser and Dash log for rejected and unanswered requests."""
    expected_pattern = "401|ERR_CONNECTION|Callback|server did|body stream already read"
    tab.errors[:] = [error for error in tab.errors if not re.search(expected_pattern, error)]


@pytest.mark.parametrize("prefix", ["/", "/lab/"])
@pytest.mark.parametrize("query", [{}, {"token": ""}, {"token": "wrong µ"}])
def test_only_healthz_responds_without_token(create_flask_app, prefix, query):
    app = create_flask_app(prefix=prefix)
    paths_and_methods = [("/no/such/path", "GET"), ("/lab", "GET")] + [
        (re.sub("<[^>]+>", "logo.svg", rule.rule), method)
        for rule in app.url_map.iter_rules()
        for method in rule.methods
    ]
    responses = [
        (path, app.test_client().open(path, method=method, query_string=query)) for path, method in paths_and_methods
    ]
    assert {path for path, response in responses if response.status_code != 401} == {f"{prefix}healthz"}
    assert not [path for path, response in responses if "Set-Cookie" in response.headers]


@pytest.mark.parametrize("headers", [{}, {"X-Forwarded-For": "192.0.2.7"}])
def test_token_is_required_with_or_without_proxy_headers(create_flask_app, headers):
    client = create_flask_app().test_client()
    assert client.get("/_dash-layout", headers=headers).status_code == 401
    assert client.get("/_dash-layout", headers=headers, query_string={"token": TOKEN}).status_code == 200
    assert client.get("/assets/app.js", headers=headers).status_code == 200


@pytest.mark.parametrize("host", ["lab.test", "localhost:99999", "[", ""])
def test_unknown_host_is_rejected_with_and_without_token(create_flask_app, host):
    client, headers = create_flask_app().test_client(use_cookies=False), {"Host": host}
    assert client.get("/", headers=headers).status_code == 401
    assert client.get("/", headers=headers, query_string={"token": TOKEN}).status_code == 400


def test_browser_is_redirected_to_url_without_token(create_flask_app):
    response = (
        create_flask_app(prefix="/lab/")
        .test_client()
        .get(f"/lab/explore?gene=a&token={TOKEN}&gene=b", headers=HTML_HEADERS)
    )
    assert (response.status_code, response.location) == (303, "/lab/explore?gene=a&gene=b")
    assert {"HttpOnly", "SameSite=Lax", "Path=/lab/"} <= set(response.headers["Set-Cookie"].split("; "))
    assert TOKEN not in str(response.headers)


def test_token_does_not_bypass_login(library, create_flask_app):
    add_accounts(library)
    assert create_flask_app().test_client().get("/_dash-layout", query_string={"token": TOKEN}).status_code == 401


def test_empty_token_is_never_used(library, monkeypatch):
    monkeypatch.setenv("NICHELENS_TOKEN", " ")
    assert len(pop_token()) >= 32
    assert ServerSettings(library).token != ServerSettings(library).token
    with pytest.raises(NichelensError, match="token must not be empty"):
        ServerSettings(library, token="")


def test_servers_on_two_ports_use_separate_cookies(library):
    with (
        start_server(library) as first_url,
        start_server(library, "--prefix", "a", NICHELENS_TOKEN="a b&µ") as second_url,
    ):
        assert parse_qs(urlsplit(second_url).query) == {"token": ["a b&µ"]}
        session, root_urls = requests.Session(), [url.partition("?")[0] for url in (first_url, second_url)]
        session.get(first_url)
        assert [session.get(root).status_code for root in root_urls] == [200, 401]
        session.get(second_url)
        assert [session.get(root).status_code for root in root_urls] == [200, 200]


def test_job_does_not_inherit_token(library, tissue):
    request = {"task": "probe", "parameters": ProbeTask(block_at="running").parameters, "dataset": tissue.id}
    with run_server(library) as url:
        post_action(create_session(url), "run-task", request, root=url)
        wait_until(list_started_probes)
    ((job, _),) = list_jobs(library)
    environment = psutil.Process(job.process.pid).environ()
    assert "PROBE_DIRECTORY" in environment
    assert TOKEN not in str(environment)


def test_browser_is_opened_through_private_file(tmp_path, monkeypatch, library, visit):
    opened_files = []

    def open_browser(uri):
        tab.page.goto(uri)
        tab.page.wait_for_selector("#root > *")
        opened_files.append((uri, Path(url2pathname(urlsplit(uri).path)).stat().st_mode & 0o777))

    monkeypatch.setattr(browser_launch.Path, "home", lambda: tmp_path)
    monkeypatch.setattr(browser_launch.webbrowser, "open", open_browser)
    with run_server(library) as url:
        tab = visit(url, token=None)
        browser_launch.open_in_browser(f"{url}?token={TOKEN}")
        tab.wait_until_idle()
    ((uri, mode),) = opened_files
    assert (TOKEN in uri, TOKEN in tab.page.url, mode) == (False, False, 0o600)
    assert not list(tmp_path.glob("*.html"))


def test_token_page_redirects_to_requested_url_and_pin_omits_token(library, tissue, visit):
    with run_server(library, "--prefix", "lab") as url:
        tab = visit(url, token=None)
        tab.page.goto(f"{url}explore?view=tissue")
        for text in "wrong", f"{url}?token={TOKEN}":
            assert ("not valid" in tab.get_text("main")) == (text != "wrong")
            tab.page.get_by_label("URL or token").fill(text)
            with tab.page.expect_navigation():
                tab.page.keyboard.press("Enter")
        tab.page.wait_for_selector("#root > *")
        assert tab.wait_until_idle(wait_for_jobs=False).query["view"] == "tissue"
        tab.open_page("explore", view="tissue", token=TOKEN, wait_for_jobs=False)
        tab.page.click("#pin-form summary")
        tab.click_button("Pin this view", wait_for_jobs=False)
    (story,) = StoryStore(library).list_stories()
    assert TOKEN not in story.pins[0].url + tab.page.url
    ignore_expected_errors(tab)


def test_open_tab_resumes_after_restart_with_new_token(library, visit):
    (port,) = find_free_ports(1)
    with run_server(library, port=port) as url:
        tab = visit(url).open_page("datasets", tab="storage")
    with run_server(library, port=port, token="new"):
        tab.page.get_by_text("Add", exact=False).first.click()
        tab.page.get_by_text("This server needs its token").wait_for()
        tab.page.context.request.get(f"{url}?token=new")
        tab.page.wait_for_selector("#root > *")
        assert tab.wait_until_idle().query["tab"] == "add"
    ignore_expected_errors(tab)


def test_viewer_has_lower_request_body_limit(sign_in_as):
    query = {"text": "x" * MAX_VIEWER_BODY_BYTES, "scope": "measured"}
    response = post_action(sign_in_as("viewer"), "suggest-genes", query)
    assert (response.status_code, response.json["error"]) == (413, "This request exceeds the limit of 4,194,304 bytes.")
    assert post_action(sign_in_as("editor"), "suggest-genes", query).status_code == 200
