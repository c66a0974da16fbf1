"""Cards that show crops of the tissue around single cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from nichelens.dashboard.components.tissue_legend import render_tissue_legend
from nichelens.dashboard.figures.crops import CropGrid, CropTarget, build_crop_figure
from nichelens.dashboard.framework.cards import FigureSpec
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Node, Notice
from nichelens.dashboard.maps.crops import CropSheet


@dataclass(frozen=True, eq=False, kw_only=True)
class CropCard(FigureSpec):
    """A figure of a `CropSheet`. `render_crops` creates one."""

    sheet: CropSheet


def render_crops(
    context: RequestContext,
    name: str,
    title: str,
    sheet: CropSheet,
    grid: CropGrid,
    *,
    targets: Sequence[CropTarget],
    click_parameters: Sequence[str],
    tools: Sequence[Node] = (),
    footer: Node = None,
    caption: str | None = None,
    hint: str | None = None,
) -> CropCard:
    """Return the card of `sheet`. A click on one of the `targets` writes its values into `click_parameters`."""
    screen = context.screen
    return CropCard(
        name,
        title,
        partial(build_crop_figure, sheet, grid, targets, pixel_ratio=screen.pixel_ratio, theme=screen.theme),
        sheet=sheet,
        height=grid.height_px,
        click_parameters=click_parameters,
        tools=tools,
        footer=[
            *(Notice(note, variant="warning") for note in sheet.spec.notes),
            render_tissue_legend(sheet.spec)[0],
            footer,
        ],
        caption=caption,
        hint=hint,
    )
