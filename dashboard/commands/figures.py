"""`nichelens figure` and `nichelens story`: write the figures of the pages, and the handout of a story, as files."""

import copy
from itertools import zip_longest
from pathlib import Path
from typing import Any

import click

from nichelens.dashboard.commands.terminal import pass_library
from nichelens.data.figure_layouts import DOUBLE_COLUMN_MM, SINGLE_COLUMN_MM, FigureFormat
from nichelens.data.library import Library
from nichelens.data.runtime.errors import NichelensError

OUTPUT_PATH = click.Path(dir_okay=False, path_type=Path)
PANEL_OPTIONS = {
    "title": "The title of a panel",
    "x_title": "The title of a panel's x axis",
    "y_title": "The title of a panel's y axis",
    "legend_title": "The title of a panel's legend or colour bar",
}
REPEAT_HELP = "Repeat it for the panels in order."
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace an existing file.")


def _add_title_options(command: Any) -> Any:
    for name, description in reversed(PANEL_OPTIONS.items()):
        help_text = f'{description}; "" for none. {REPEAT_HELP}'
        command = click.option(f"--{name.replace('_', '-')}", name, multiple=True, help=help_text)(command)
    return command


@click.command("figure")
@click.argument("out", type=OUTPUT_PATH)
@click.argument("links", metavar="[LINK]...", nargs=-1)
@click.option("--dataset", "dataset_name", metavar="NAME", help="The dataset for links that name none.")
@click.option("--story", metavar="TITLE", help="Write a figure that was composed in this story, instead of links.")
@click.option("--name", help="The name of that figure. [default: the story's first]")
@click.option(
    "--width",
    "width_mm",
    type=float,
    metavar="MM",
    help=f"The width. [default: {SINGLE_COLUMN_MM} for one panel whose labels fit, else {DOUBLE_COLUMN_MM}]",
)
@click.option("--height", "height_mm", type=float, metavar="MM", help="The height. [default: that of the content]")
@click.option("--font-size", "font_size_pt", type=float, metavar="POINTS", help="The size of the text. [default: 7]")
@click.option("--dpi", type=int, help="The resolution of a PNG file and of the cells in maps. [default: 600]")
@click.option("--theme", type=click.Choice(["light", "dark"]), help="The background. [default: light]")
@click.option("--columns", "column_count", type=int, help="The number of columns of panels. [default: 2]")
@click.option(
    "--letters",
    "letter_case",
    type=click.Choice(["lower", "upper"]),
    help="The case of the panels' letters. [default: lower]",
)
@_add_title_options
@click.option("--span", type=int, multiple=True, help=f"The number of columns that a panel covers. {REPEAT_HELP}")
@overwrite_option
@pass_library
def write_figure(
    library: Library,
    out: Path,
    links: tuple[str, ...],
    dataset_name: str | None,
    story: str | None,
    name: str | None,
    overwrite: bool,
    **options: Any,
) -> None:
    """Write figures of the pages as one PDF, SVG or PNG file, or their source data as CSV or ZIP.

    A LINK is the URL of a page, in full or from the page's name on, such as "genes?tab=de#volcano". The part after
    "#" names the figure, and defaults to the page's first one. Several links make lettered panels.
    """
    from nichelens.dashboard import api  # it imports Dash and matplotlib, which would slow down every command
    from nichelens.models.api import Workspace

    workspace = Workspace(library.directory)
    panel_options = {key: options.pop(key) for key in (*PANEL_OPTIONS, "span")}
    settings = {key: value for key, value in options.items() if value is not None}
    if bool(links) == bool(story) or (name and not story):
        raise NichelensError("Give either links, such as 'explore#tissue', or --story with an optional --name.")
    for key, values in panel_options.items():
        if len(values) > len(links):
            raise NichelensError(f"--{key.replace('_', '-')} is given more often than there are links.")
    if story:
        figure_format = copy.replace(api.load_figure_format(workspace, story, name), **settings)
        api.save_story_figure(workspace, story, out, figure_format, name=name, overwrite=overwrite)
    else:
        panels = [
            api.Panel(
                link, **{key: value for key, value in zip(panel_options, values, strict=True) if value is not None}
            )
            for link, *values in zip_longest(links, *panel_options.values())
        ]
        source = workspace[dataset_name] if dataset_name else workspace
        api.save_figure(source, panels, out, FigureFormat(**settings), overwrite=overwrite)
    click.echo(f"Wrote {out}.")


@click.command("story")
@click.argument("title")
@click.argument("out", type=OUTPUT_PATH)
@overwrite_option
@pass_library
def write_story(library: Library, title: str, out: Path, overwrite: bool) -> None:
    """Write the handout of the story TITLE as a PDF or HTML file."""
    from nichelens.dashboard import api
    from nichelens.models.api import Workspace

    api.save_story(Workspace(library.directory), title, out, overwrite=overwrite)
    click.echo(f"Wrote {out}.")
