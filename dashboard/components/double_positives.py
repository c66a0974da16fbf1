"""The button and the action that open the cells with two genes in the gallery of the Explore page."""

from collections.abc import Sequence
from typing import Literal, TypedDict

import numpy as np

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button
from nichelens.dashboard.framework.registry import ActionResponse, register_action
from nichelens.dashboard.framework.url_state import FILTER_PARAMETER, QueryValue, UrlState
from nichelens.data.core.dataset import Dataset
from nichelens.data.imaging.placement import list_attachments
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.analysis.expression.normalization import compute_median_library_size
from nichelens.models.metrics.marker_specificity import call_positive_cells

type PositiveRule = Literal["detected", "mixture"]

ACTION_NAME = "show-double-positives"
RULE_TEXTS = {
    "detected": "with raw counts of both",
    "mixture": "that a Poisson mixture of the raw counts calls positive for both",
}


class DoublePositiveRequest(TypedDict):
    dataset: str
    genes: list[str]
    rule: PositiveRule


def render_double_positive_button(dataset: Dataset, gene_names: Sequence[str], rule: PositiveRule) -> Button | None:
    """Return the button, unless the dataset has no measured positions or lacks one of the two genes."""
    if not dataset.is_spatial or any(dataset.find_gene_index(name) is None for name in gene_names):
        return None
    return Button(
        "See the double positives",
        icon="grid-3x3-gap",
        tooltip=f"Select the cells {RULE_TEXTS[rule]} {' and '.join(gene_names)}, and open them in the gallery",
        action=ACTION_NAME,
        argument=DoublePositiveRequest(dataset=dataset.id, genes=list(gene_names), rule=rule),
    )


def find_double_positives(dataset: Dataset, gene_names: Sequence[str], rule: PositiveRule) -> np.ndarray:
    """Return the mask of the cells that are positive for all genes. "mixture" is the rule of the denoising report."""
    layer = dataset.sparse_layer()
    values = np.column_stack([layer.get_gene_values(dataset.get_gene_index(name)) for name in gene_names])
    mask = (values > 0).all(axis=1)
    if rule == "mixture" and mask.any():
        is_measured, totals = ~np.isnan(values).any(axis=1), layer.cell_totals
        normalized = values * (compute_median_library_size(totals) / np.maximum(totals, 1))[:, None]
        mask[is_measured] = call_positive_cells(normalized[is_measured]).all(axis=1)
    return mask


@register_action(ACTION_NAME, changes_library=False)
def show_double_positives(context: RequestContext, request: DoublePositiveRequest) -> ActionResponse:
    url_state, is_page_dataset = context.url_state, request["dataset"] == context.dataset.id
    dataset = context.dataset if is_page_dataset else context.library.dataset(request["dataset"])
    mask = find_double_positives(dataset, request["genes"], request["rule"])
    description = f"{RULE_TEXTS[request['rule']]} {' and '.join(request['genes'])}"
    if not mask.any():
        raise NichelensError(f"There is no cell {description}.")
    gene_parameter = "transcripts" if list_attachments(dataset, "transcripts") else "genes"
    changes: dict[str, QueryValue] = {
        "tab": "gallery",
        "dataset": dataset.id,
        "selection": dataset.create_selection(mask).fingerprint,
        gene_parameter: ", ".join(request["genes"]),
        "all-transcripts": None,
        "transcript-colour": None,
        "gallery-page": None,
    }
    message = f"Selected {format_count(mask.sum(), 'cell')} {description}."
    if not is_page_dataset:
        return ActionResponse(message, redirect=UrlState("explore", {}).with_changes(changes))
    if url_state.page == "explore":  # a change of tabs retains the settings of the maps
        return ActionResponse(message, changes)
    pinned_values = {name: url_state.get_texts(name) or None for name in ("results", FILTER_PARAMETER)}
    return ActionResponse(message, redirect=url_state.with_page("explore").with_changes(pinned_values | changes))
