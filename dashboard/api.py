"""The public Python API for figures. It writes the same files as the pages and `nichelens figure`, with no browser.

Examples
--------
>>> from nichelens.dashboard.api import FigureFormat, Panel, save_figure
>>> panels = [Panel("explore#tissue", title="Cell types"), Panel("genes?tab=de#volcano")]
>>> save_figure(tissue, panels, "figure1.pdf", FigureFormat(width_mm=183))
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import cast
from urllib.parse import unquote, urlsplit

import pandas as pd

from nichelens.dashboard.access.settings import ServerSettings
from nichelens.dashboard.framework.filter_state import complete_filter_of_link
from nichelens.dashboard.framework.foreground import ForegroundContext
from nichelens.dashboard.framework.integration_state import complete_opened_link
from nichelens.dashboard.framework.registry import load_pages
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.pages.present import panels as pin_panels
from nichelens.dashboard.pages.present.handout import HANDOUT_FORMATS, encode_handout
from nichelens.dashboard.pages.present.rendered_pin import RenderedPin
from nichelens.dashboard.printing import composition
from nichelens.dashboard.printing.figure_files import FILE_FORMATS, ExportedFile, FileFormat, encode_figure
from nichelens.dashboard.shell.routing import has_dataset
from nichelens.dashboard.style import Theme
from nichelens.data.export.output_paths import resolve_output_path
from nichelens.data.figure_layouts import FigureFormat, FigureLayout, Titles, validate_panel_count, validate_span
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.store.atomic_io import stage_file
from nichelens.data.stories import Story, StoryStore
from nichelens.models.api import Atlas, Workspace
from nichelens.models.api.console import report_progress

__all__ = [
    "FigureFormat",
    "Panel",
    "get_source_data",
    "list_figures",
    "load_figure_format",
    "save_figure",
    "save_story",
    "save_story_figure",
]

DEFAULT_FORMAT = FigureFormat()


@dataclass(frozen=True)
class Panel:
    """One figure of a page.

    Attributes
    ----------
    link
        The page's URL, in full or from the page's name on, such as "genes?tab=de#volcano". The part after "#" names
        the figure, and defaults to the page's first one.
    title, x_title, y_title, legend_title
        None gives the default text, and "" gives none.
    span
        The number of the figure's columns that the panel covers.
    """

    link: str
    _: KW_ONLY
    title: str | None = None
    x_title: str | None = None
    y_title: str | None = None
    legend_title: str | None = None
    span: int = 1


def list_figures(source: Atlas | Workspace, link: str) -> dict[str, str]:
    """Return the titles of the figures on the page at `link`, by name. `source` is that of `save_figure`."""
    with _open_context(source) as context:
        rendered = _render_link(context, source, link, "light")
        pin_panels.get_figure_spec(rendered, "")  # raises if the page has a problem
    return {name: spec.title for name, spec in rendered.output.figures.items()}


def get_source_data(source: Atlas | Workspace, link: str) -> pd.DataFrame:
    """Return the table behind the figure at `link`. For a map, it has the cells with their coordinates and values."""
    with _open_context(source) as context:
        (panel,), _ = _build_panels(context, source, [Panel(link)], "light")
    return panel.chart.tabulate()


def save_figure(
    source: Atlas | Workspace,
    panels: str | Panel | Sequence[str | Panel],
    path: str | Path,
    figure_format: FigureFormat = DEFAULT_FORMAT,
    *,
    overwrite: bool = False,
) -> list[str]:
    """Write one or several figures of the pages as one file. Missing results are computed first.

    Parameters
    ----------
    source
        The dataset to show, unless a link names another. With a workspace, each link must name its dataset.
    panels
        The figures, as links or as `Panel` records. Several get letters, and fill a grid row by row.
    path
        A .pdf, .svg or .png file; a .csv file for the source data of one panel; or a .zip file for that of each.
    figure_format
        The size, font size, theme and number of columns.
    overwrite
        Whether an existing file may be replaced.

    Returns
    -------
    Warnings: the notes of the results, and what the file does not show in full.
    """
    panel_list = [panels] if isinstance(panels, str | Panel) else panels
    validate_panel_count(len(panel_list))
    output_path, file_format = _resolve_path(source, path, FILE_FORMATS, overwrite)
    with _open_context(source) as context:
        records = [Panel(panel) if isinstance(panel, str) else panel for panel in panel_list]
        built_panels, notes = _build_panels(context, source, records, figure_format.theme)
    return _write_file(
        source, output_path, encode_figure(built_panels, figure_format, cast(FileFormat, file_format)), notes
    )


def load_figure_format(source: Atlas | Workspace, story: str, name: str | None = None) -> FigureFormat:
    """Return the stored format of a story's figure. `copy.replace` derives another from it."""
    return _get_figure_layout(StoryStore(source.library).get_story_by_title(story), name).format


def save_story_figure(
    source: Atlas | Workspace,
    story: str,
    path: str | Path,
    figure_format: FigureFormat | None = None,
    *,
    name: str | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Write a figure that was composed on the Present page, and return the warnings.

    `story` is the story's title, and `name` defaults to its first figure. `figure_format` replaces the stored format.
    The other parameters are those of `save_figure`.
    """
    output_path, file_format = _resolve_path(source, path, FILE_FORMATS, overwrite)
    stored_story = StoryStore(source.library).get_story_by_title(story)
    figure = _get_figure_layout(stored_story, name)
    figure.format = figure_format or figure.format
    with _open_context(source) as context:
        resolved = pin_panels.resolve_panels(context, stored_story, figure)
    file = encode_figure(pin_panels.require_panels(resolved), figure.format, cast(FileFormat, file_format))
    notes = [note for entry in resolved if entry.rendered for note in entry.rendered.list_notes()]
    return _write_file(source, output_path, file, notes)


def save_story(source: Atlas | Workspace, story: str, path: str | Path, *, overwrite: bool = False) -> list[str]:
    """Write the handout of the story with the title `story` as a .pdf or .html file, and return the warnings."""
    output_path, file_format = _resolve_path(source, path, HANDOUT_FORMATS, overwrite)
    with _open_context(source) as context:
        file = encode_handout(context, StoryStore(source.library).get_story_by_title(story), file_format)
    return _write_file(source, output_path, file, [])


@contextmanager
def _open_context(source: Atlas | Workspace) -> Iterator[ForegroundContext]:
    with report_progress(quiet=source.quiet) as progress:
        yield ForegroundContext(ServerSettings(source.library), UrlState("present", {}), progress=progress)


def _render_link(context: ForegroundContext, source: Atlas | Workspace, link: str, theme: Theme) -> RenderedPin:
    """Render a link as a browser tab that opens it would, but refuse an unknown page or tab."""
    url_state, pages = UrlState.from_url(link), load_pages()
    if url_state.page not in pages:
        raise NichelensError(f"There is no page {url_state.page!r}. A link begins with one of {format_choices(pages)}.")
    tab_names = [tab.name for tab in pages[url_state.page].tabs]
    if (tab_name := url_state.get_text("tab")) not in (None, *tab_names):
        raise NichelensError(f"{url_state.page!r} has no tab {tab_name!r}. Its tabs are {format_choices(tab_names)}.")
    if not url_state.get_text("dataset"):
        if isinstance(source, Atlas):
            url_state = url_state.with_changes({"dataset": source.dataset.name})
        elif len(names := [dataset.name for dataset in source.library.list_datasets()]) > 1:
            raise NichelensError(f"The link {url_state} names no dataset. Choose one of {format_choices(names)}.")
    if has_dataset(link_context := context.derive_context(url_state=url_state)):
        url_state = complete_filter_of_link(complete_opened_link(url_state, link_context.dataset), link_context.dataset)
    return pin_panels.render_link(context, url_state, theme)


def _build_panels(
    context: ForegroundContext, source: Atlas | Workspace, panels: Sequence[Panel], theme: Theme
) -> tuple[list[composition.Panel], list[str]]:
    """Return the panels and the notes of their results."""
    built_panels, notes = [], []
    for panel in panels:
        validate_span(panel.span)
        titles = Titles(panel.title, panel.x_title, panel.y_title, panel.legend_title)
        rendered = _render_link(context, source, panel.link, theme)
        spec = pin_panels.get_figure_spec(rendered, unquote(urlsplit(panel.link).fragment))
        built_panels.append(pin_panels.build_panel(rendered.context, spec, titles, panel.span))
        notes += rendered.list_notes()
    return built_panels, notes


def _get_figure_layout(story: Story, name: str | None) -> FigureLayout:
    figures = pin_panels.list_figure_layouts(story)
    if (figure := next((figure for figure in figures if name in (None, figure.name)), None)) is None:
        names = format_choices(figure.name for figure in figures)
        raise NichelensError(f"The story {story.title!r} has no figure {name!r}. Its figures are {names}.")
    return figure


def _resolve_path(
    source: Atlas | Workspace, path: str | Path, formats: Sequence[str], overwrite: bool
) -> tuple[Path, str]:
    """Return the validated path, and the format that its suffix names."""
    path, suffixes = Path(path), [f".{name}" for name in formats]
    if (suffix := path.suffix.lower()) not in suffixes:
        raise NichelensError(f"Cannot write {path}: its suffix must be one of {format_choices(suffixes)}.")
    return resolve_output_path(source.library, path, [suffix], overwrite=overwrite), suffix[1:]


def _write_file(source: Atlas | Workspace, path: Path, file: ExportedFile, notes: list[str]) -> list[str]:
    with stage_file(path) as temporary_path:
        temporary_path.write_bytes(file.content)
    warnings = list(dict.fromkeys([*notes, *file.notes]))
    for warning in () if source.quiet else warnings:
        print(warning, file=sys.stderr)
    return warnings
