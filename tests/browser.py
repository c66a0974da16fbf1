"""Helpers that run the dashboard in a subprocess and drive it with Chromium."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import parse_qs, urlencode, urlsplit

import numpy as np
from PIL import Image

from nichelens.dashboard.access.access_token import get_cookie_name, get_cookie_value
from tests.server.clients import TOKEN

CHROMIUM_COMMANDS = "chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"  # fastest first
CHROMIUM_FLAGS = [
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--disable-gpu-compositing",  # only WebGL needs the emulated GPU, which is slow
    "--disable-gpu-rasterization",
    "--js-flags=--no-opt --no-maglev",  # a page is closed before optimized code repays its compilation
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
ACTION_TIMEOUT_MS = 60_000
RENDER_TIMEOUT_MS = 240_000  # includes the jobs that a page waits for
NICHELENS_COMMAND = [sys.executable, "-c", "from nichelens.dashboard.cli import main; main()"]
# What Chromium and Dash log for a request that no server answers.
OUTAGE_PATTERN = "net::ERR_(CONNECTION|EMPTY_RESPONSE|CONTENT_LENGTH)|Callback failed|server did not respond"
_stopped_urls = set()  # a tab outlives its test's server, and can poll it until the tab is closed

ALL_GRAPHS_MOUNTED = "nichelens.areCardsDrawn({ mountAll: true })"
# plotly has no public API for decoded trace data or for pixel positions, so these two scripts read its internals.
SERIALIZE_FIGURE = """(plot) => JSON.stringify(
    { data: plot._fullData, layout: plot.layout },
    (key, value) => key[0] === "_" ? undefined : ArrayBuffer.isView(value) ? [...value] : value,
)"""
TO_PAGE_COORDINATES = """(plot, [x, y]) => {
    const { xaxis, yaxis } = plot._fullLayout;
    const bounds = plot.getBoundingClientRect();
    return [bounds.left + xaxis._offset + xaxis.d2p(x), bounds.top + yaxis._offset + yaxis.d2p(y)];
}"""
EXPORT_MAP_CANVAS = "(map) => map.querySelector('canvas').toDataURL()"


def launch_chromium(playwright, flags=CHROMIUM_FLAGS):
    executable_path = next(filter(None, map(shutil.which, CHROMIUM_COMMANDS)), None)
    return playwright.chromium.launch(executable_path=executable_path, args=flags)


@contextmanager
def run_server(library, *options, command="serve", port=0, token=TOKEN):
    """Run the dashboard, by default on a free port, and yield its URL without the token."""
    arguments = [command, "--library", library.directory, "--port", port, "--no-browser", *options]
    process = subprocess.Popen(
        [*NICHELENS_COMMAND, *map(str, arguments)],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"NICHELENS_TOKEN": token},
    )
    url = None
    try:
        url = next(text for line in process.stdout for text in line.split() if text.startswith("http://"))
        url = url.partition("?")[0]
        _stopped_urls.discard(url)
        yield url
    finally:
        _stopped_urls.add(url)
        process.kill()
        process.communicate()


class BrowserSession:
    """One browser tab, with the cookie for `token` unless that is None. Methods that interact return the session.

    Attributes
    ----------
    page
        The Playwright page.
    errors
        Console errors, uncaught exceptions and requests to other hosts.
    """

    def __init__(self, browser, url, *, width=1366, height=768, theme="light", token=TOKEN, **context_options):
        self.url, self.errors = url, []
        viewport = {"width": width, "height": height}
        context_options = {"viewport": viewport, "color_scheme": theme, "reduced_motion": "reduce"} | context_options
        self.page = browser.new_context(**context_options).new_page()
        if token is not None:
            cookie = {"name": get_cookie_name(urlsplit(url).netloc), "value": get_cookie_value(token), "url": url}
            self.page.context.add_cookies([cookie])
        self.page.set_default_timeout(ACTION_TIMEOUT_MS)
        self.page.on("console", self._record_console_error)
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.on("request", self._record_external_request)

    def ignore_requests(self):
        """Stop recording requests to other hosts, which costs CPU time for each tile."""
        self.page.remove_listener("request", self._record_external_request)

    def _record_console_error(self, message):
        if message.type == "error" and not (self.url in _stopped_urls and re.search(OUTAGE_PATTERN, message.text)):
            self.errors.append(message.text)

    def _record_external_request(self, request):
        if request.url.startswith("http") and urlsplit(request.url).netloc != urlsplit(self.url).netloc:
            self.errors.append(f"request to another host: {request.url}")

    @property
    def query(self):
        """The last value of each query parameter in the address bar."""
        return {name: values[-1] for name, values in parse_qs(urlsplit(self.page.url).query).items()}

    def open_page(self, page, *, wait_for_jobs=True, **query):
        self.page.goto(f"{self.url}{page}?{urlencode(query, doseq=True)}")
        self.page.wait_for_selector("#root > *")
        return self.wait_until_idle(wait_for_jobs=wait_for_jobs)

    def wait_until_idle(self, *, wait_for_jobs=True):
        """Wait until the page is rendered, its jobs are done, its figures are mounted and its maps are sharp."""
        self.page.wait_for_timeout(100)
        busy_selector = "[data-busy], [data-waiting]" if wait_for_jobs else "[data-busy]"
        is_idle = f"!document.body.matches('{busy_selector}') && {ALL_GRAPHS_MOUNTED} && nichelens.areMapsSettled()"
        for _ in range(2):  # figures mount shortly after the page does
            self.page.wait_for_function(is_idle, timeout=RENDER_TIMEOUT_MS, polling=100)
            self.page.wait_for_timeout(100)
        assert "This page could not be rendered" not in self.get_text()
        return self

    def get_text(self, selector="#root"):
        return self.page.inner_text(selector)

    def get_control(self, name):
        """Return the locator of the control for a query parameter."""
        return self.page.locator(f"""[id='{{"name":"{name}","type":"setting"}}']""")

    def choose_option(self, name, label, *, wait_for_jobs=True):
        """Choose an option of a select or of radio buttons by its label."""
        control = self.get_control(name)
        if control.evaluate("(element) => element.tagName") == "SELECT":
            control.select_option(label=label)
        else:
            control.get_by_text(label, exact=True).click()
        return self.wait_until_idle(wait_for_jobs=wait_for_jobs)

    def enter_text(self, name, text):
        self.get_control(name).fill(str(text))
        self.get_control(name).press("Enter")
        return self.wait_until_idle()

    def click_button(self, label, *, wait_for_jobs=True):
        """Click the first button or header link with this label."""
        header_link = self.page.locator(f"nav a[title='{label}']")
        self.page.get_by_role("button", name=label, exact=True).or_(header_link).first.click()
        return self.wait_until_idle(wait_for_jobs=wait_for_jobs)

    def get_plot(self, name):
        return self.page.locator(f"#{name}-panel .js-plotly-plot")

    def read_figure(self, name):
        """Return the traces and the layout that plotly holds, with arrays as lists."""
        return json.loads(self.get_plot(name).evaluate(SERIALIZE_FIGURE))

    def get_map(self, name):
        return self.page.locator(f".map-viewer[data-name='{name}']")

    def read_map(self, name):
        """Return a map's `scene`, `view` and vector `shapes`, its visible `viewport` and its `unitsPerPx`."""
        return self.page.evaluate("(name) => nichelens.describeMap(name)", name)

    def read_map_pixels(self, name, *, wait_until_sharp=True):
        """Return the raster layers of a map as a height x width x RGBA array, without its background."""
        self.get_map(name).scroll_into_view_if_needed()
        state = self.page.locator("[data-state=sharp]" if wait_until_sharp else "[data-state]")
        data_url = self.get_map(name).and_(state).evaluate(EXPORT_MAP_CANVAS)
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2]))).convert("RGBA"))

    def wait_for_maps(self):
        """Wait until every map in the window is sharp and the URL has its viewport. It suffices after a pan."""
        self.page.wait_for_function("nichelens.areMapsSettled()")
        return self

    def to_page_coordinates(self, name, x, y):
        """Convert a point on the plane of a map, or on the first axes of another figure, to pixels on the page."""
        if self.get_map(name).count():
            return self.page.evaluate("(values) => nichelens.toClientPosition(...values)", [name, float(x), float(y)])
        return self.get_plot(name).evaluate(TO_PAGE_COORDINATES, [x, y])

    def drag_through(self, name, points):
        """Drag the pointer through points on a figure's axes, to draw a lasso, a box or a line."""
        start, *waypoints = (self.to_page_coordinates(name, *point) for point in points)
        self.page.mouse.move(*start)
        self.page.mouse.down()
        for waypoint in waypoints:
            self.page.mouse.move(*waypoint, steps=4)
        self.page.mouse.up()
        return self.wait_until_idle()

    def select_options(self, name, *labels):
        """Add options to a multi-select by their labels."""
        self.get_control(name).click()
        for label in labels:
            self.page.get_by_role("option", name=label, exact=True).click()
        self.page.keyboard.press("Escape")
        return self.wait_until_idle()

    def pin_view(self, title):
        """Add the view to the preselected story."""
        self.page.locator("summary", has_text="Pin").click()
        self.page.locator("[id*=pin-title]").fill(title)
        self.page.keyboard.press("Enter")
        return self.wait_until_idle()

    def download_file(self, label):
        """Click the first button with this label, and return the path of the file that it downloads."""
        with self.page.expect_download(timeout=RENDER_TIMEOUT_MS) as download:
            self.page.get_by_role("button", name=label, exact=True).first.click()
        return download.value.path()
