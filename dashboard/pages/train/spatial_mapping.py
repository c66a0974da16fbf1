"""The Train page's two REMAP tabs: training on a reference, and reusing a trained model."""

from collections.abc import Callable
from functools import partial

from nichelens.dashboard.components.task_form import add_task_form
from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.elements import Node
from nichelens.dashboard.framework.registry import Tab
from nichelens.dashboard.pages.train.gene_overlap import compute_gene_overlap
from nichelens.dashboard.pages.train.launching import render_training_tab
from nichelens.dashboard.pages.train.mapping_validation import render_validation_report
from nichelens.data.core.dataset import Dataset
from nichelens.data.runtime.errors import NichelensError
from nichelens.models.remap.output import LocateOutput
from nichelens.models.tasks.locate import Locate

TRAINING_OPTIONS = "reference", "layer", "method", "section", "stitch", "effort", "spots"


def _render_tab(context: RequestContext, add_form: Callable[[RequestContext], Locate]) -> Node:
    return render_training_tab(context, Locate, "Map cells", render_validation_report, render_form=add_form)


def _list_other_datasets(context: RequestContext) -> list[Dataset]:
    return [
        dataset
        for dataset in context.library.list_datasets()
        if dataset.id != context.dataset.id and dataset.has_expression
    ]


def _get_option_help(name: str) -> str:
    return next(option.help for option in Locate.list_options() if option.name == name)


def _add_reference_control(context: RequestContext) -> list[Dataset]:
    """Return the selected references. The default is those of the current result, else the best match of genes."""
    candidates = {dataset.id: dataset for dataset in _list_other_datasets(context) if dataset.is_spatial}
    if not candidates:
        raise NichelensError("REMAP needs a spatial dataset as its reference. Add one on the Datasets page.")
    current_result = context.dataset.get_current_result(Locate.name)
    previous_ids = LocateOutput.from_result(current_result).reference_ids if current_result else []
    best_match = max(candidates.values(), key=partial(compute_gene_overlap, context.dataset))
    default_ids = [dataset_id for dataset_id in previous_ids if dataset_id in candidates] or [best_match.id]
    names = {dataset_id: dataset.name for dataset_id, dataset in candidates.items()}
    selected_ids = context.controls.add_multiselect(
        "reference", "Reference", names, default_ids, help=_get_option_help("reference")
    )
    if not selected_ids:
        raise NichelensError("Choose a reference.")
    return [candidates[dataset_id] for dataset_id in selected_ids]


def _add_training_form(context: RequestContext) -> Locate:
    """Add the controls for training on a reference. Their defaults are the current result's parameters."""
    controls, references = context.controls, _add_reference_control(context)
    current_result = context.dataset.get_current_result(Locate.name)
    defaults = current_result.parameters if current_result else {}
    pair_by = controls.add_column_select(
        "pair_by", "Pair by", defaults.get("pair_by"), none_label="No pairing", help=_get_option_help("pair_by")
    )
    can_denoise = all(reference.is_counts for reference in references)
    layers = {"raw": "Raw", "corrected": "Corrected"} if can_denoise else {"raw": "Raw"}
    layer = controls.add_select(
        "reference_layer", "Reference layer", layers, defaults.get("layer"), help=_get_option_help("layer")
    )
    section_names = list(dict.fromkeys(name for reference in references for name in reference.sections.names))
    with controls.use_advanced_section(len(section_names) == 1):
        sections = controls.add_multiselect(
            "section",
            "Reference sections",
            section_names,
            [name for name in defaults.get("section", ()) if name in section_names],
            help=_get_option_help("section"),
            placeholder="All",
        )
    reference_ids = [reference.id for reference in references]
    return add_task_form(
        context, Locate, reference=reference_ids, pair_by=pair_by, layer=layer, section=sections, model_of=None
    )


def _add_reuse_form(context: RequestContext) -> Locate:
    """Add the controls for applying another dataset's trained model."""
    others = _list_other_datasets(context)
    mapped_names = {dataset.id: dataset.name for dataset in others if dataset.get_current_result(Locate.name)}
    if not mapped_names:
        raise NichelensError("No other dataset has been mapped with REMAP, so there is no trained model to reuse.")
    help_text = "The model that was trained for that dataset is applied to this one, without training."
    model_of = context.controls.add_select("model_of", "Trained model of", mapped_names, help=help_text)
    return add_task_form(context, Locate, hidden=TRAINING_OPTIONS, model_of=model_of)


TABS = [
    Tab("locate", "Spatial mapping (REMAP)", partial(_render_tab, add_form=_add_training_form)),
    Tab("reuse", "Reuse REMAP", partial(_render_tab, add_form=_add_reuse_form)),
]
