"""The batch integration that a page uses: the dataset's choice, unless the URL names another one."""

from dataclasses import replace

from nichelens.dashboard.framework.url_state import BATCH_PARAMETER, INTEGRATION_PARAMETER, QueryValue, UrlState
from nichelens.data.core.dataset import Dataset
from nichelens.models.tasks.batches import INTEGRATE_TASK_NAME, Integration

# The values of `INTEGRATION_PARAMETER`.
ON, MERGE_CONDITIONS, OFF = "on", "merge", "off"


def read_integration(url_state: UrlState, dataset: Dataset) -> Integration:
    """Return the requested settings, which may be infeasible. Invalid values in the URL count as absent."""
    mode, column = (
        url_state.get_text(INTEGRATION_PARAMETER),
        dataset.columns.get(url_state.get_text(BATCH_PARAMETER) or ""),
    )
    settings = Integration.from_dataset(
        dataset,
        batch=column.name if column and column.kind == "category" else None,
        keep_conditions={ON: True, MERGE_CONDITIONS: False}.get(mode or ""),
    )
    return replace(settings, integrate=mode != OFF) if mode in (ON, MERGE_CONDITIONS, OFF) else settings


def get_mode(settings: Integration) -> str:
    """Return the value of `INTEGRATION_PARAMETER` for `settings`."""
    return OFF if not settings.integrate else ON if settings.keep_conditions else MERGE_CONDITIONS


def list_mode_labels(dataset: Dataset, settings: Integration) -> dict[str, str]:
    """Return the label of each value of `INTEGRATION_PARAMETER`."""
    if dataset.conditions is None and settings.keep_conditions:
        return {ON: "On", OFF: "Off"}
    return {ON: "On, keep conditions", MERGE_CONDITIONS: "On, merge conditions", OFF: "Off"}


def encode_integration(settings: Integration, dataset: Dataset) -> dict[str, QueryValue]:
    """Return the query parameters that fix `settings` in a link, unless the dataset has no use for them."""
    if settings.to_effective(dataset).integrate:
        return {INTEGRATION_PARAMETER: get_mode(settings), BATCH_PARAMETER: settings.batch}
    could_be_on = INTEGRATE_TASK_NAME in dataset.manifest.current_results or (settings.batch and not dataset.is_spatial)
    return {INTEGRATION_PARAMETER: OFF} if could_be_on and not settings.integrate else {}


def complete_opened_link(url_state: UrlState, dataset: Dataset) -> UrlState:
    """Turn integration off in a link that is older than the dataset's choice, so that it shows what it showed.

    Every link that the dashboard writes names the dataset by id and, once there is a choice, has the parameter.
    """
    has_choice = INTEGRATE_TASK_NAME in dataset.manifest.current_results
    if has_choice and url_state.get_text("dataset") == dataset.id and INTEGRATION_PARAMETER not in url_state:
        return url_state.with_changes({INTEGRATION_PARAMETER: OFF})
    return url_state
