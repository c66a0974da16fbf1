"""The page fits a window of 1280 px, and the effect of a click is in view."""

from nichelens.dashboard.framework.registry import load_pages

# Adds what a signed-in viewer with plug-ins has in the header, and as many tabs as the largest page may get.
FILL_BARS = """(pageTitles) => {
    const [links, tabs] = [".top nav", "#tabs"].map((selector) => document.querySelector(selector));
    for (const title of pageTitles) links.appendChild(links.firstChild.cloneNode(true)).lastChild.textContent = title;
    while (tabs.children.length < 16) tabs.appendChild(tabs.lastChild.cloneNode()).textContent = "Composition";
    document.querySelector(".top").insertAdjacentHTML("beforeend", `<div id="account"><span>a-long-account-name</span>
        <span class="tag">Viewer</span><button class="btn btn-sm btn-quiet"><i class="bi bi-x"></i></button></div>`);
}"""
LIST_OVERFLOWING = """() => [...document.querySelectorAll(".top, .top nav, .tab-bar, #tabs, #body, #controls, .panel")]
    .filter((element) => element.scrollWidth > element.clientWidth + 1)
    .map((element) => element.id || element.className || element.tagName)"""


def test_page_fits_small_window_and_scrolls_to_effect_of_click(server, visit):
    session = visit(server[0], width=1280, height=720).open_page("datasets", tab="storage")
    assert session.page.evaluate(LIST_OVERFLOWING) == []
    session.open_page("colocalization")
    row, tissue_map = session.page.locator("#pairs-panel .ag-row").nth(2), session.page.locator("#tissue-panel")
    for _ in range(2):  # the second click changes no parameter
        session.page.evaluate("document.getElementById('body').scrollTop = 10000")
        row.click()
        session.wait_until_idle()
        assert tissue_map.bounding_box()["y"] > 80
    assert session.page.locator("#pairs-panel .ag-row-selected").count() == 1
    session.page.go_back()
    assert session.wait_until_idle().page.locator("#pairs-panel .ag-row-selected").count() == 0

    page_titles = {page.title for page in load_pages().values()}
    session.page.evaluate(FILL_BARS, list({"Annotate", "Regions", "Plug-ins"} - page_titles))
    assert session.page.evaluate(LIST_OVERFLOWING) == []
    assert session.page.locator(".top nav a span:visible").count() == 11
    assert session.page.locator(".tab-bar").bounding_box()["height"] == 42
