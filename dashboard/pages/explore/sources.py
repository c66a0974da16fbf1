"""The choice of the values on which cells are clustered and embedded.

The query parameter `focus` holds the fingerprint of the selection that is sub-clustered.
"""

from typing import Any

from nichelens.dashboard.components.integration import add_integration_control
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import UrlUpdate
from nichelens.data.core.dataset import Dataset
from nichelens.data.core.results import Result
from nichelens.models.tasks.clusters import Clusters, Subclusters
from nichelens.models.tasks.similarity import SimilarityTask
from nichelens.models.tasks.umap import Umap

SOURCE_LABELS = {"expression": "Raw", "corrected": "Corrected", "resolvi": "Latent"}
SOURCE_HELP = "Raw, Corrected: the principal components of those counts. Latent: resolVI's latent space."
SOURCE_NAMES = {"expression": "raw", "corrected": "corrected", "resolvi": "resolVI latent space"}
RESOLUTION_HELP = "Higher values give more clusters."

CLUSTER_SOURCE_PARAMETER = "cluster-source"
FOCUS_SOURCE_PARAMETER = "focus-source"
FOLLOW_LAYER_LABEL = "As the expression above"
# Generated expression is a function of the latent space.
SOURCE_BY_LAYER = {"raw": "expression", "corrected": "corrected", "generated": "resolvi"}


def add_umap_source_control(context: RequestContext) -> Umap:
    """Add the controls "UMAP of" and "Integration" where they apply, and return the task that they describe."""
    source: Any = context.results.get_default_value(Umap, "source")
    if context.dataset.get_layers_result():
        source = context.controls.add_select("umap-source", "UMAP of", SOURCE_LABELS, source, help=SOURCE_HELP)
    add_integration_control(context)
    return Umap(source=source)


def add_cluster_source_control(context: RequestContext, *, has_resolution: bool = False) -> Result:
    """Add the control "Cluster on" if the dataset is denoised, and return the clusters of all cells.

    These are the dataset's clusters, unless it has none or a control has another value. With `has_resolution`, the
    control "Resolution" is added too.
    """
    current = context.dataset.get_current_result(Clusters.name)
    parameters = (
        Clusters.from_stored_parameters(current.parameters).parameters
        if current
        else {"source": context.results.get_default_value(Clusters, "source"), "resolution": Clusters.resolution}
    )
    if has_resolution:
        parameters["resolution"] = context.controls.add_number_input(
            "resolution", "Resolution", parameters["resolution"], help=RESOLUTION_HELP
        )
    if context.dataset.get_layers_result():
        parameters["source"] = context.controls.add_select(
            CLUSTER_SOURCE_PARAMETER, "Cluster on", SOURCE_LABELS, parameters["source"], help=SOURCE_HELP
        )
    if current and all(parameters[name] == current.parameters[name] for name in ("source", "resolution")):
        return current
    return context.results.get_or_compute(Clusters(**parameters))


def clear_cluster_source(context: RequestContext) -> UrlUpdate | None:
    """Return the update that removes "Cluster on" and "Resolution" from the URL, once the URL names those clusters."""
    clusters, url_state = context.dataset.get_current_result(Clusters.name), context.url_state
    if clusters is None:
        return None
    is_applied = {
        CLUSTER_SOURCE_PARAMETER: clusters.parameters["source"] == url_state.get_text(CLUSTER_SOURCE_PARAMETER),
        "resolution": clusters.parameters["resolution"] == url_state.get_number("resolution"),
    }
    return UrlUpdate({name: None for name in is_applied if is_applied[name]})


def add_focus_source_control(context: RequestContext) -> UrlUpdate | None:
    """Add the control "Sub-cluster on", if a selection of a denoised dataset is being sub-clustered.

    Return the update that writes the control's initial value into the URL.
    """
    focus, controls, url_state = context.url_state.get_text("focus"), context.controls, context.url_state
    if focus:
        add_integration_control(context)
    if not focus or not context.dataset.get_layers_result():
        return None
    is_initial = FOCUS_SOURCE_PARAMETER not in url_state
    initial_values = {FOCUS_SOURCE_PARAMETER: _find_focus_source(context, focus)} if is_initial else {}
    # Only a link with raw defaults can have the empty value, which follows the layer.
    follows_layer = not (url_state.get_text(FOCUS_SOURCE_PARAMETER) or initial_values.get(FOCUS_SOURCE_PARAMETER))
    choices = ({"": FOLLOW_LAYER_LABEL} if follows_layer else {}) | SOURCE_LABELS
    with controls.use_initial_values(initial_values):
        controls.add_select(FOCUS_SOURCE_PARAMETER, "Sub-cluster on", choices, help=SOURCE_HELP)
    return UrlUpdate(initial_values)


def _find_focus_source(context: RequestContext, focus: str) -> str:
    """Return the source of the sub-clustering of `focus` that the URL names, else the default one."""
    for result in filter(None, map(context.library.get_result, context.url_state.get_texts("results"))):
        if result.task == Subclusters.name and result.parameters["selection"] == focus:
            return result.parameters["source"]
    return context.results.get_default_value(Subclusters, "source") if context.results.prefers_denoised else ""


def create_focus_task[T: SimilarityTask](context: RequestContext, task_class: type[T]) -> T:
    """Return a clustering or embedding task for the `focus` selection. Call this after `add_focus_source_control`."""
    values = context.controls.values
    source: Any = values.get(FOCUS_SOURCE_PARAMETER) or SOURCE_BY_LAYER[values.get("layer", "raw")]
    return task_class(selection=context.url_state.get_text("focus"), source=source)


def get_subclusters(context: RequestContext) -> Result:
    """Return the sub-clusters of the `focus` selection. Those that a link names keep their stored names."""
    task, dataset = create_focus_task(context, Subclusters), context.dataset
    linked, fit = dataset.get_current_result(Subclusters.name), dataset.get_layers_result()
    if linked and fit and fit.key in linked.input_keys:
        task = context.results.apply_integration(task).resolve_defaults(dataset)
        if Subclusters.from_stored_parameters(linked.parameters) == task:
            return linked
    return context.results.get_or_compute(task)


def get_source_suffix(result: Result, dataset: Dataset) -> str:
    """Return the suffix that says in a title whether a clustering or a UMAP is integrated, and which values it used."""
    source = SOURCE_NAMES.get(result.parameters.get("source", "")) if dataset.get_layers_result() else None
    terms = list(filter(None, [source, "integrated" if result.parameters.get("integrate") else None]))
    return f" ({', '.join(terms)})" if terms else ""
