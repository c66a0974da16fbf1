"""The controls for the import options on the Add tab, and the parsing of their values from the URL."""

from typing import Any

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.page_wording import FLAG_LABELS, list_advised_flags
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.pages.datasets.table_fields import AUTO_LABEL, add_field_controls
from nichelens.data.core.columns import ColumnKind
from nichelens.data.core.scales import SCALE_TITLES
from nichelens.data.readers.common.import_options import DECLARED_SCALES, REPEATABLE_OPTIONS, ImportOptions
from nichelens.data.readers.common.metadata import ROLE_HELP
from nichelens.data.readers.pipeline.summary import QcSample
from nichelens.models.ingestion.preview import ImportPreview

# The options that name a table file, each with its title and description.
TABLE_OPTIONS = {
    "sheet": ("Sample sheet", "A table with one row per path or section, and columns such as replicate and condition."),
    "cells": (
        "Cell table",
        "A table with one row per cell, joined by cell id: cell types, coordinates or other metadata.",
    ),
}
# The options whose possible values the preview lists, each with its label.
ALTERNATIVE_LABELS = {
    "part": "Part",
    "modality": "Modality",
    "matrix": "Matrix",
    "symbols": "Gene symbols",
    "genes_in": "Genes are in",
    "positions": "Coordinates",
}
SPECIAL_POSITION_LABELS = {"": AUTO_LABEL, "none": "None (dissociated)"}
SCALE_CHOICES = {
    "": AUTO_LABEL,
    **{str(scale): title for scale, title in SCALE_TITLES.items()},
    "counts": "counts (rounded)",
    "normalised": "normalised (not counts)",
}
BOOLEAN_OPTIONS = ("y_down", "registered", "keep_controls", "split_sections", "keep_off_tissue")
IMPORT_OPTION_NAMES = (*ImportOptions.__struct_fields__, "x", "y")  # the URL has x and y instead of xy


def parse_import_options(url_state: UrlState) -> ImportOptions:
    """Return the import options in the URL. Raise NichelensError if one has an invalid value."""
    values: dict[str, Any] = {name: url_state.get_text(name) for name in (*TABLE_OPTIONS, *ALTERNATIVE_LABELS, "ids")}
    values |= {role: url_state.get_text(role) or "" for role in ROLE_HELP if role in url_state}
    values |= {name: url_state.get_flag(name) for name in BOOLEAN_OPTIONS if name in url_state}
    values |= {name: url_state.get_texts(name) for name in REPEATABLE_OPTIONS if name != "xy"}
    if (absent_genes := url_state.get_text("absent_genes")) in ("unmeasured", "zero"):
        values["absent_genes"] = absent_genes
    if (scale := url_state.get_text("values")) in DECLARED_SCALES:
        values["values"] = scale
    if url_state.get_text("x") and url_state.get_text("y"):
        values["xy"] = url_state.get_text("x"), url_state.get_text("y")
    if (bin_size := url_state.get_number("bin_size")) is not None:
        values["bin_size"] = int(bin_size)
    return ImportOptions(**values, um_per_unit=url_state.get_number("um_per_unit"))


def add_import_controls(context: RequestContext, preview: ImportPreview, qc_sample: QcSample) -> None:
    """Add the controls that apply to the previewed files. Their defaults are what the readers detected."""
    is_spatial = qc_sample.positions is not None
    _add_alternative_selects(context, preview, "part", "modality", "matrix", "genes_in")
    add_field_controls(context, preview.field_roles)
    _add_role_controls(context, preview, qc_sample)
    if is_spatial:
        _add_unit_controls(context, preview, qc_sample)
    with context.controls.use_advanced_section():
        _add_section_controls(context, preview, qc_sample)
        _add_coordinate_source_controls(context, preview, is_spatial)
        if qc_sample.has_expression:
            _add_expression_controls(context, preview)
        _add_column_kind_controls(context, preview)


def add_advised_controls(context: RequestContext, error_message: str) -> None:
    """Add the controls that a failed preview advises. Without a preview, names are typed instead of chosen."""
    controls = context.controls
    for flag in sorted(list_advised_flags(error_message)):
        name, label = flag.replace("-", "_"), FLAG_LABELS[flag]
        match flag:
            case "values":
                controls.add_select(name, label, SCALE_CHOICES)
            case "keep-controls":
                controls.add_switch(name, label)
            case "bin-size":
                controls.add_number_input(name, label, None, is_integer=True, placeholder=AUTO_LABEL)
            case "positions":
                controls.add_select(name, label, SPECIAL_POSITION_LABELS)
            case "xy":
                for axis in "xy":
                    controls.add_text_input(axis, f"{axis} column")
            case "expression" | "metadata" | "ignore":
                controls.add_text_input(name, label, help="A name, in which * stands for any text.")
            case "measured-gene":
                controls.add_text_input("measured_genes", label)
            case "ids" | "matrix" | "modality" | "part":
                controls.add_text_input(name, label)


def _add_role_controls(context: RequestContext, preview: ImportPreview, qc_sample: QcSample) -> None:
    controls = context.controls
    controls.add_heading("Roles")
    choices = {"": "None"} | {name: name for name in _list_columns(preview, "category")}
    for role, help_text in ROLE_HELP.items():
        default = getattr(preview.roles, role) or ""
        controls.add_select(role, role.capitalize(), choices, default, help=help_text, allow_radio=False)
    if qc_sample.labels is not None:
        names = [*qc_sample.labels.names, *context.url_state.get_texts("missing_label")]
        help_text = "Values of the label column that are not cell types. Values such as 'Unlabelled' are detected."
        controls.add_multiselect(
            "missing_label", "Values that mean no label", list(dict.fromkeys(names)), help=help_text
        )


def _add_unit_controls(context: RequestContext, preview: ImportPreview, qc_sample: QcSample) -> None:
    controls = context.controls
    controls.add_heading("Coordinates")
    placeholder = f"{preview.um_per_unit:.6g}" if preview.um_per_unit else "Unknown"
    help_text = "The scale of the coordinates in the file. Enter 0 if it is unknown."
    controls.add_number_input("um_per_unit", "Micrometres per unit", None, placeholder=placeholder, help=help_text)
    controls.add_select("y_down", "y axis direction", {"false": "Up", "true": "Down"}, str(qc_sample.y_down).lower())


def _add_section_controls(context: RequestContext, preview: ImportPreview, qc_sample: QcSample) -> None:
    controls = context.controls
    if qc_sample.positions is not None:
        if len(qc_sample.sections) > 1:
            help_text = "All sections share one coordinate system, as in a 3D stack."
            controls.add_switch("registered", "Sections are registered", preview.is_registered, help=help_text)
        help_text = "Split a section whose cores, images or fields of view overlap into separate sections."
        controls.add_switch("split_sections", "Split overlapping cores or images", True, help=help_text)
    if "in_tissue" in preview.column_kinds:
        controls.add_switch("keep_off_tissue", "Keep spots outside the tissue")


def _add_coordinate_source_controls(context: RequestContext, preview: ImportPreview, is_spatial: bool) -> None:
    sources = preview.option_choices.get("positions")
    if sources is None and (is_spatial or context.url_state.get_text("positions")):
        sources = ["", "none"]
    if sources:
        choices = {source: SPECIAL_POSITION_LABELS.get(source, source) for source in sorted(sources)}
        context.controls.add_select("positions", ALTERNATIVE_LABELS["positions"], choices, sources[0])
    column_choices = {"": AUTO_LABEL} | {name: name for name in _list_columns(preview, "number")}
    for axis in "xy":
        context.controls.add_select(axis, f"{axis} column", column_choices)


def _add_expression_controls(context: RequestContext, preview: ImportPreview) -> None:
    controls = context.controls
    _add_alternative_selects(context, preview, "symbols")
    controls.add_select("values", "Value scale", SCALE_CHOICES)
    controls.add_switch("keep_controls", "Keep control probes as genes")
    absent_gene_choices = {"": AUTO_LABEL, "unmeasured": "Not measured", "zero": "True zeros"}
    controls.add_select("absent_genes", "Genes absent from whole samples", absent_gene_choices)
    if genes := sorted({*context.url_state.get_texts("measured_genes"), *preview.zero_filled_genes}):
        controls.add_multiselect("measured_genes", "Genes with true zeros", genes)
    if preview.summary["Format"].startswith("Stereo-seq"):
        controls.add_number_input("bin_size", "Bin size in spots", None, is_integer=True, placeholder=AUTO_LABEL)


def _add_column_kind_controls(context: RequestContext, preview: ImportPreview) -> None:
    for name, label, columns in (
        ("categorical", "Treat as categories", _list_columns(preview, "number", "text")),
        ("numeric", "Treat as numbers", _list_columns(preview, "category")),
    ):
        # A converted column has its new kind in the preview, so the current values are added to the choices.
        context.controls.add_multiselect(name, label, sorted({*context.url_state.get_texts(name), *columns}))


def _add_alternative_selects(context: RequestContext, preview: ImportPreview, *option_names: str) -> None:
    """Add a select for each option that has alternatives. The first alternative is the reader's default."""
    for name in option_names:
        if alternatives := preview.option_choices.get(name):
            context.controls.add_select(name, ALTERNATIVE_LABELS[name], sorted(alternatives), alternatives[0])


def _list_columns(preview: ImportPreview, *kinds: ColumnKind) -> list[str]:
    return [name for name, kind in preview.column_kinds.items() if kind in kinds]
