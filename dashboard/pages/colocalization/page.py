"""The tabs of the Colocalization page."""

from nichelens.dashboard.framework.registry import Page, Tab
from nichelens.dashboard.pages.colocalization import agreement, composition, enrichment, references

SHARED_PARAMETERS = ("label", "a", "b")  # the column of cell types, and the selected pair
PAGE = Page(
    "colocalization",
    "Colocalization",
    "grid-3x3",
    40,
    [
        Tab("pairs", "Neighbourhood enrichment", enrichment.render_tab, SHARED_PARAMETERS),
        Tab("surroundings", "Neighbourhood composition", composition.render_tab, SHARED_PARAMETERS),
        Tab("agreement", "Agreement", agreement.render_tab, SHARED_PARAMETERS),
    ],
    register_routes=references.register_callbacks,
)
