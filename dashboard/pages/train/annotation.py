"""The Train page's label transfer tab: its form, and the action that adopts the labels."""

from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.edit_actions import edit_action
from nichelens.dashboard.framework.elements import Node
from nichelens.dashboard.framework.registry import Tab
from nichelens.dashboard.pages.train.annotation_report import ADOPT_ACTION, render_annotation_report
from nichelens.dashboard.pages.train.gene_overlap import compute_gene_overlap
from nichelens.dashboard.pages.train.launching import render_training_tab
from nichelens.data.core.dataset import Dataset
from nichelens.data.editing.transactions import ReviewCallback
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.annotation.adoption import adopt_predicted_labels
from nichelens.models.tasks.annotate import Annotate

OPTION_HELP = {option.name: option.help for option in Annotate.list_options()}
LAYER_LABELS = {"raw": "Raw", "corrected": "Corrected"}


def _render_tab(context: RequestContext) -> Node:
    return render_training_tab(context, Annotate, "Transfer labels", render_annotation_report, render_form=_add_form)


def _add_form(context: RequestContext) -> Annotate:
    """Add the controls. References are listed by whether they have cell types, and then by their shared genes."""
    controls, dataset = context.controls, context.dataset
    others = [
        other
        for other in context.library.list_datasets()
        if other.id != dataset.id and other.has_expression and _list_columns(other)
    ]
    if not others:
        raise NichelensError("Label transfer needs another dataset that has labels. Add one on the Datasets page.")
    others.sort(key=lambda other: (not other.roles.label, -compute_gene_overlap(dataset, other)))
    names = {other.id: other.name for other in others}
    reference_id = controls.add_select("reference", "Reference", names, help=OPTION_HELP["reference"])
    reference = context.library.dataset(reference_id)
    column_name = controls.add_select(
        "reference_label",
        "Reference labels",
        _list_columns(reference),
        reference.label_column,
        help=OPTION_HELP["reference_label"],
        allow_radio=False,
    )
    current_result = dataset.get_current_result(Annotate.name)
    current_layer = current_result.parameters["layer"] if current_result else None
    with controls.use_advanced_section():
        # The parameter `layer` is shared by all pages, so this control has its own.
        layer = _add_layer_control(context, dataset, "query_layer", "Counts", OPTION_HELP["layer"], current_layer)
        reference_layer = _add_layer_control(
            context, reference, "reference_layer", "Reference counts", OPTION_HELP["reference_layer"]
        )
    return add_task_form(
        context,
        Annotate,
        reference=reference_id,
        reference_label=None if column_name == reference.label_column else column_name,  # as the command's cache key
        layer=layer,
        reference_layer=reference_layer,
    )


def _list_columns(dataset: Dataset) -> list[str]:
    return [name for name, column in dataset.columns.items() if column.kind == "category"]


def _add_layer_control(
    context: RequestContext, dataset: Dataset, name: str, label: str, help: str, default: str | None = None
) -> str:
    """Add a choice between raw and corrected counts, if `dataset` is denoised."""
    if not dataset.get_layers_result():
        return "raw"
    return context.controls.add_select(name, label, LAYER_LABELS, default, help=help)


@edit_action(ADOPT_ACTION)
def adopt_displayed_labels(context: RequestContext, result_key: str, review: ReviewCallback) -> None:
    """Adopt the labels of the result that the page showed, even if a colleague has run the task again since."""
    result = context.library.get_result(result_key)
    if result is None or (result.task, result.metadata.dataset_id) != (Annotate.name, context.dataset.id):
        raise NichelensError("These labels are no longer in the library. Reload the page.")
    adopt_predicted_labels(context.dataset.with_results({result.task: result.key}), review=review)


TAB = Tab("annotate", "Label transfer", _render_tab)
