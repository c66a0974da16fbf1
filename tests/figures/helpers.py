"""Lay out figures for tests, and inspect pages and PDF files."""

import os
import shutil
import subprocess

import numpy as np
import pytest
import shapely
from shapely import affinity

from nichelens.dashboard.printing.composition import Panel, compose_page
from nichelens.dashboard.printing.drawing import TextRun
from nichelens.dashboard.printing.fonts import measure_character
from nichelens.dashboard.printing.plots import PlotChart
from nichelens.data.figure_layouts import FigureFormat, Titles


def build_plot_panel(figure, *, view=None, span=1, **titles):
    chart = PlotChart(figure, view=view)
    return Panel(chart, chart.default_titles, Titles(**titles), span)


def compose_plot(figure, **settings):
    return compose_page([build_plot_panel(figure)], FigureFormat(**settings))


def list_items(page, item_type):
    """Return the items of a type with their offsets on the page."""
    return [(item, np.array([dx, dy])) for item, dx, dy, _ in page.drawing.items if isinstance(item, item_type)]


def list_text_outlines(page):
    """Return the text and the outline of each run, which covers the height of capital letters."""
    outlines = []
    for run, (dx, dy) in list_items(page, TextRun):
        advances = [measure_character(character, run.font.is_bold, run.font.is_italic)[1] for character in run.text]
        outline = shapely.box(0.05, -0.72 * run.size, run.size * sum(advances) - 0.05, 0)
        outlines.append(
            (run.text, affinity.translate(affinity.rotate(outline, -run.angle, (0, 0)), run.x + dx, run.y + dy))
        )
    return outlines


def list_layout_faults(page):
    """Return the pairs of texts that overlap, and the texts that leave the page or are below 5 pt."""
    texts, outlines = zip(*list_text_outlines(page), strict=True)
    page_outline = shapely.box(0, 0, page.width, page.height)
    pairs = shapely.STRtree(outlines).query(outlines, "intersects").T
    faults = [f"{texts[first]!r} overlaps {texts[second]!r}" for first, second in pairs if first < second]
    faults += [
        f"{text!r} leaves the page"
        for text, outline in zip(texts, outlines, strict=True)
        if not page_outline.contains(outline)
    ]
    return faults + [f"{run.text!r} has {run.size} pt" for run in page.drawing.iter_texts() if run.size < 5]


def run_poppler(*arguments):
    """Return the output of one of poppler's commands, which read PDF files independently of their writer."""
    if not shutil.which(arguments[0]):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{arguments[0]} is not installed")
    return subprocess.run(list(map(str, arguments)), check=True, capture_output=True, text=True).stdout
