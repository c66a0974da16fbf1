"""The tabs of the Niches page."""

from nichelens.dashboard.framework.registry import Page, Tab
from nichelens.dashboard.pages.niches import (
    abundance,
    domains,
    factors,
    gene_modules,
    line_profile,
    neighbourhoods,
    subpopulations,
)
from nichelens.models.tasks.niches import Niches

SHARED_PARAMETERS = ("label",)  # the column of cell types
# Subpopulations are clusters of the niche factors' loadings, so those two tabs share the options of the fit.
NICHE_FIT_PARAMETERS = ("reach", *(option.name for option in Niches.list_options()))
PAGE = Page(
    "niches",
    "Niches",
    "bullseye",
    50,
    [
        Tab("factors", "Niche factors", factors.render_tab, NICHE_FIT_PARAMETERS),
        Tab("subpopulations", "Subpopulations", subpopulations.render_tab, NICHE_FIT_PARAMETERS),
        Tab("neighbourhoods", "Cellular neighbourhoods", neighbourhoods.render_tab, SHARED_PARAMETERS),
        Tab("domains", "Spatial domains", domains.render_tab, SHARED_PARAMETERS),
        Tab("abundance", "Niche abundance", abundance.render_tab, requires_expression=True),
        Tab("modules", "Spatially variable genes", gene_modules.render_tab, SHARED_PARAMETERS),
        Tab("profile", "Line profile", line_profile.render_tab, SHARED_PARAMETERS),
    ],
)
