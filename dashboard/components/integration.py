"""The control with which a page turns batch integration on or off."""

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Button, Notice
from nichelens.dashboard.framework.integration_state import get_mode, list_mode_labels
from nichelens.dashboard.framework.url_state import INTEGRATION_PARAMETER
from nichelens.data.core.dataset import Dataset
from nichelens.models.tasks.batches import BASELINE_TASK_NAMES, Integration

MODE_HELP = (
    "Integration removes the differences between batches from clusters, UMAP and pseudotime. Expression values and "
    "tests between conditions never use it. The Train page sets the batch column and the dataset's choice."
)


def add_integration_control(context: RequestContext) -> None:
    """Add the control once, if integration is on or the dataset has dissociated cells of several batches."""
    dataset, settings = context.dataset, context.results.integration
    is_relevant = settings.integrate or not dataset.is_spatial
    has_batches = settings.batch and len(settings.get_batches(dataset)) > 1
    if is_relevant and has_batches and INTEGRATION_PARAMETER not in context.controls.values:
        add_mode_select(context)
        if settings.integrate and settings.find_obstacle(dataset):
            button = Button("See why", variant="link", page="train", changes={"tab": "integrate"})
            context.controls.add_element(Notice(["These batches cannot be integrated. ", button], variant="warning"))
        elif settings == Integration.from_dataset(dataset) and (text := describe_unintegrated_results(dataset)):
            button = Button("Integrate", variant="link", page="train", changes={"tab": "integrate"})
            context.controls.add_element(Notice([f"{text} ", button], variant="warning"))


def describe_unintegrated_results(dataset: Dataset) -> str | None:
    """Return a warning if `dataset` integrates, but its saved clusters or UMAP do not, as after a change of roles."""
    if not Integration.from_dataset(dataset).to_effective(dataset).integrate:
        return None
    results = filter(None, map(dataset.get_current_result, BASELINE_TASK_NAMES))
    names = [result.task for result in results if not result.parameters.get("integrate")]
    if not names:
        return None
    subject = " and ".join(names).replace("umap", "UMAP")
    return f"The saved {subject} {'is' if names == ['umap'] else 'are'} not integrated."


def add_mode_select(context: RequestContext) -> None:
    """Add the control. `ResultService.integration` holds its value."""
    settings = context.results.integration
    labels = list_mode_labels(context.dataset, settings)
    context.controls.add_select(INTEGRATION_PARAMETER, "Batch integration", labels, get_mode(settings), help=MODE_HELP)
