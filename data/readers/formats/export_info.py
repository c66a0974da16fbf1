"""Restoration of the settings that every Nichelens export of cells records in its description."""

from dataclasses import replace
from typing import Any

import msgspec

from nichelens.data.core.cell_filters import EXPORTED_FILTER_NOTE, QC_PASS_COLUMN
from nichelens.data.core.layers import GenePanels
from nichelens.data.core.manifest import Roles, parse_orientations
from nichelens.data.core.palette import HexColour
from nichelens.data.readers.common.raw_dataset import EXPORT_FORMAT, PositionScale, RawDataset
from nichelens.data.readers.common.type_conversion import to_strings


def apply_export_info(dataset: RawDataset, export_info: dict[str, Any], gene_panels: GenePanels | None) -> RawDataset:
    """Restore the settings in `export_info`. The measured positions are taken from the embedding "spatial".

    The file may have been edited since, so settings that refer to missing columns or arrays are ignored.
    """
    columns, new_names = dataset.columns, export_info.get("renamed_columns", {})
    if "quality_control" in export_info and QC_PASS_COLUMN in columns:
        if columns[QC_PASS_COLUMN].eq(True).all():
            columns = columns.drop(columns=[QC_PASS_COLUMN])
        elif columns[QC_PASS_COLUMN].eq(True).any():
            dataset = dataset.with_notes(EXPORTED_FILTER_NOTE)
    columns = columns.rename(columns={key: name for key, name in new_names.items() if name not in columns})
    text_columns = [name for name in export_info.get("text_columns", ()) if name in columns]
    columns = columns.assign(**{name: to_strings(columns[name]) for name in text_columns})
    embedding_names = export_info.get("renamed_embeddings", {})
    embeddings = {embedding_names.get(key, key): array for key, array in dataset.embeddings.items()}
    positions = embeddings.pop("spatial", None) if export_info.get("is_spatial", True) else None
    has_unit = export_info["unit"] and positions is not None
    return replace(
        dataset,
        format_name=EXPORT_FORMAT,
        columns=columns,
        embeddings=embeddings,
        value_kind=None if export_info["is_counts"] else "normalised",
        value_scale=None if export_info["is_counts"] else export_info.get("scale"),
        positions=positions,
        position_scale=PositionScale(1.0, "according to the file") if has_unit else PositionScale(),
        gene_panels=gene_panels,
        roles=Roles(**{role: column for role, column in export_info["roles"].items() if column in columns}),
        y_down=export_info.get("y_down", dataset.y_down),
        is_registered=export_info.get("registered", dataset.is_registered),
        orientation=parse_orientations(export_info.get("orientation", {})),
        is_simulated=export_info.get("simulated", dataset.is_simulated),
        observation_type=export_info.get("observations", dataset.observation_type),
        missing_labels=export_info.get("missing_labels", dataset.missing_labels),
        colours=msgspec.convert(export_info.get("colours", {}), dict[str, dict[str, HexColour]]),
    )
