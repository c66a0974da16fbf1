"""The definition of the Train page: a tab for each model, and the list of jobs."""

from dataclasses import replace

from nichelens.dashboard.framework.registry import Page, Tab
from nichelens.dashboard.pages.train import annotation, denoising, imputation, integration, spatial_mapping
from nichelens.dashboard.pages.train.jobs import render_job_list
from nichelens.dashboard.pages.train.launching import register_callbacks

MODEL_TABS = [*denoising.TABS, *spatial_mapping.TABS, annotation.TAB, *imputation.TABS, *integration.TABS]
TABS = [*(replace(tab, requires_expression=True) for tab in MODEL_TABS), Tab("jobs", "Jobs", render_job_list)]
PAGE = Page("train", "Train", "cpu", 20, TABS, register_routes=register_callbacks)
