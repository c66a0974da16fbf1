"""The definition of the Compare page and its tabs."""

from nichelens.dashboard.framework.registry import Page, Tab
from nichelens.dashboard.pages.compare import tabs
from nichelens.dashboard.pages.compare.design_controls import DESIGN_PARAMETERS
from nichelens.dashboard.pages.compare.maps import render_maps_tab
from nichelens.dashboard.pages.compare.overview import render_overview_tab
from nichelens.dashboard.pages.compare.regions import render_regions_tab
from nichelens.dashboard.pages.compare.replicates import render_replicates_tab

PAGE = Page(
    "compare",
    "Compare",
    "bar-chart-steps",
    70,
    [
        Tab("overview", "Overview", render_overview_tab, DESIGN_PARAMETERS),
        Tab("composition", "Composition", tabs.render_composition_tab, DESIGN_PARAMETERS),
        Tab("expression", "Pseudobulk DE", tabs.render_expression_tab, DESIGN_PARAMETERS),
        Tab("colocalization", "Colocalization", tabs.render_colocalization_tab, DESIGN_PARAMETERS),
        Tab("neighbourhood", "Neighbourhood", tabs.render_neighbourhood_tab, DESIGN_PARAMETERS),
        Tab("niches", "Niches", tabs.render_niches_tab, DESIGN_PARAMETERS),
        Tab("regions", "Regions", render_regions_tab, DESIGN_PARAMETERS),
        Tab(
            "ligand-receptor",
            "Communication",
            tabs.render_ligand_receptor_tab,
            DESIGN_PARAMETERS,
            requires_expression=True,
        ),
        Tab("milo", "Milo", tabs.render_milo_tab, DESIGN_PARAMETERS),
        Tab("replicates", "Replicates", render_replicates_tab, DESIGN_PARAMETERS),
        Tab("maps", "Maps", render_maps_tab, DESIGN_PARAMETERS),
    ],
)
