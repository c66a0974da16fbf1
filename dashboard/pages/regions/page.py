"""The tabs of the Regions page."""

from nichelens.dashboard.framework.registry import Page, Tab
from nichelens.dashboard.pages.regions import cell_types, drawing, editing, finding, genes

DISTANCE_PARAMETERS = ("label", "to", "target", "edges", "max_distance")
PAGE = Page(
    "regions",
    "Regions",
    "bounding-box-circles",
    55,
    [
        Tab("find", "Find regions", finding.render_tab),
        Tab("draw", "Draw and import", drawing.render_tab),
        Tab("distances", "Cell types by distance", cell_types.render_tab, DISTANCE_PARAMETERS),
        Tab("genes", "Genes by distance", genes.render_tab, DISTANCE_PARAMETERS, requires_expression=True),
    ],
    register_routes=editing.register_callbacks,
)
