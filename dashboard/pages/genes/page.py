"""The tabs of the Genes page."""

from nichelens.dashboard.framework.registry import Page, Tab
from nichelens.dashboard.pages.genes import communication, differential, enrichment, markers, pseudotime, resources
from nichelens.dashboard.pages.genes.comparison_controls import COMPARISON_PARAMETERS

TABS = [
    Tab("markers", "Markers", markers.render_tab, requires_expression=True),
    Tab("de", "Differential expression", differential.render_tab, COMPARISON_PARAMETERS, requires_expression=True),
    Tab("enrichment", "Enrichment", enrichment.render_tab, COMPARISON_PARAMETERS, requires_expression=True),
    Tab("signals", "Cell-cell communication", communication.render_communication_tab, requires_expression=True),
    Tab("pseudotime", "Pseudotime", pseudotime.render_pseudotime_tab, requires_expression=True),
    Tab("resources", "Resources", resources.render_resources_tab),
]
PAGE = Page("genes", "Genes", "activity", 60, TABS, register_routes=resources.register_callbacks)
