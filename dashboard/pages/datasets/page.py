"""Register the Datasets page and its tabs."""

from nichelens.dashboard.framework.registry import Page, Tab
from nichelens.dashboard.pages.datasets.details_tab import render_details_tab
from nichelens.dashboard.pages.datasets.images_tab import render_images_tab
from nichelens.dashboard.pages.datasets.import_tab import render_import_tab
from nichelens.dashboard.pages.datasets.library_tab import render_library_tab
from nichelens.dashboard.pages.datasets.quality_tab import render_quality_tab
from nichelens.dashboard.pages.datasets.storage_tab import render_storage_tab
from nichelens.dashboard.pages.datasets.transfers import register_routes

TABS = [
    Tab("library", "Library", render_library_tab),
    Tab("add", "Add", render_import_tab),
    Tab("details", "Details", render_details_tab),
    Tab("images", "Images", render_images_tab, uses_dataset=True),
    Tab("qc", "Quality control", render_quality_tab, uses_dataset=True),
    Tab("storage", "Storage", render_storage_tab),
]
PAGE = Page("datasets", "Datasets", "collection", 10, TABS, uses_dataset=False, register_routes=register_routes)
