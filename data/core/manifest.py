"""The typed contents of `dataset.json`, the only file of a dataset that changes after the import.

Every field names its stored key, so renaming a field does not change the format. Keys that older versions did not
write have defaults.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from nichelens.data.core.attachments import Attachment
from nichelens.data.core.cell_filters import CellFilter
from nichelens.data.core.columns import ColumnEntry
from nichelens.data.core.scales import ValueScale
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.store.atomic_io import read_json, to_json_value, translate_read_errors, write_json

ObservationType = Literal["cells", "spots", "bins"]


class Roles(Struct, frozen=True, kw_only=True):
    """The name of the metadata column that has each role in the experimental design, or None.

    Attributes
    ----------
    section
        The tissue slice or capture; for dissociated cells, the specimen.
    replicate
        The animal or patient, which is the unit of every test between conditions.
    condition
        The experimental group of the replicate.
    label
        The cell type.
    """

    section: str | None = field(default=None, name="section")
    replicate: str | None = field(default=None, name="replicate")
    condition: str | None = field(default=None, name="condition")
    label: str | None = field(default=None, name="label")

    def to_dict(self) -> dict[str, str | None]:
        """Return the column name of every role, by the role's stored key."""
        return to_json_value(self)


class SectionOrientation(Struct, frozen=True, kw_only=True):
    """How one section is displayed on maps: first mirrored, then rotated clockwise."""

    is_flipped: bool = field(default=False, name="flip")
    rotation_degrees: int | float = field(default=0, name="turn")


Orientation = Mapping[str, SectionOrientation]  # by section name


class ValueChange(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One value that an edit changed.

    Attributes
    ----------
    path
        The keys that lead to the value in the dataset's editable state.
    before, after
        The JSON value on each side of the edit, or UNSET if its key did not exist on that side.
    index
        The position that a removed key had, so that an undo restores the order.
    """

    path: tuple[str, ...] = field(name="path")
    before: Any = field(default=UNSET, name="before")
    after: Any = field(default=UNSET, name="after")
    index: int | None = field(default=None, name="index")


class EditRecord(Struct, frozen=True, kw_only=True):
    """One entry of the edit history."""

    id: str = field(name="id")
    time: str = field(name="time")  # ISO 8601
    user: str = field(name="user")  # empty if nobody was signed in
    summary: str = field(name="summary")
    changes: tuple[ValueChange, ...] = field(name="changes")
    reverted_edit_id: str | None = field(name="reverts")  # set if this edit is an undo


class SuspendedResult(Struct, frozen=True, kw_only=True):
    """A result that an edit invalidated, and that becomes current again when its inputs are restored."""

    task: str = field(name="task")
    key: str = field(name="key")
    input_tokens: tuple[str, ...] = field(name="inputs")
    reference_signatures: dict[str, str] = field(name="references")  # by the id of the reference dataset
    edit_id: str | None = field(name="edit")


class RenameRecord(Struct, frozen=True, kw_only=True):
    """The group renames that one edited column holds."""

    source_column: str = field(name="source")
    name_pairs: tuple[tuple[str, str], ...] = field(name="groups")  # (old name, new name), oldest first


class Manifest(Struct, frozen=True, kw_only=True):
    """The description of a dataset, its metadata columns, its current results and its edit history."""

    id: str = field(name="id")
    name: str = field(name="name")
    description: str = field(default="", name="description")

    # Provenance
    added_at: str = field(name="added")  # ISO 8601
    source_format: str = field(default="", name="source")
    source_paths: tuple[str, ...] | None = field(default=None, name="source_paths")  # None up to version 0.2.0
    content_digest: str | None = field(default=None, name="added_as")  # lets the Python API recognize the same data
    notes: tuple[str, ...] = field(default=(), name="notes")
    is_simulated: bool = field(default=False, name="simulated")

    # Expression
    n_cells: int = field(name="n_cells")  # of the imported cells; `Dataset.n_cells` counts those that pass the filter
    cell_filter: CellFilter | None = field(default=None, name="filter")
    n_genes: int = field(name="n_genes")
    observation_type: ObservationType = field(default="cells", name="observations")
    is_counts: bool = field(name="is_counts")
    scale: ValueScale | None = field(default=None, name="scale")  # None if it must be detected
    embedding_names: tuple[str, ...] = field(default=(), name="embeddings")
    # The fingerprint of the gene table with added symbols, which replaces the imported one. It is stored like a column.
    gene_table: str | None = field(default=None, name="genes")

    # Coordinates
    is_spatial: bool = field(name="is_spatial")
    unit: str | None = field(default=None, name="unit")  # "µm", or None if unknown
    # The factor that the import applied: None if it differed between sections, UNSET if it was not recorded.
    um_per_file_unit: float | UnsetType | None = field(default=UNSET, name="um_per_file_unit")
    # A correction factor set after the import. An int must stay an int, because
    # the layout's fingerprint hashes its JSON text.
    position_scale: int | float = field(default=1.0, name="position_scale")
    y_down: bool = field(default=False, name="y_down")
    is_registered: bool = field(default=False, name="registered")  # whether all sections share one coordinate system
    orientations: Mapping[str, Orientation] = field(default_factory=dict, name="orientation")  # by layout kind
    attachments: tuple[Attachment, ...] = field(default=(), name="attachments")  # oldest first

    # Metadata
    columns: tuple[ColumnEntry, ...] = field(default=(), name="columns")
    roles: Roles = field(default_factory=Roles, name="roles")
    missing_labels: Mapping[str, bool] = field(default_factory=dict, name="missing_labels")  # value -> is missing
    renames: Mapping[str, RenameRecord] = field(default_factory=dict, name="renames")  # by edited column
    # The hex colours that the user chose, by `get_colour_key` of the column and then by group.
    colours: Mapping[str, Mapping[str, str]] = field(default_factory=dict, name="colours")
    regions: Mapping[str, str] = field(default_factory=dict, name="regions")  # name -> hash of its outlines

    # Results and edits
    current_results: dict[str, str] = field(default_factory=dict, name="current")  # task name -> result key
    suspended_results: tuple[SuspendedResult, ...] = field(default=(), name="suspended")  # oldest first
    discarded_keys: tuple[str, ...] = field(default=(), name="discarded")
    history: tuple[EditRecord, ...] = field(default=(), name="history")  # oldest first

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Manifest:
        """Build a manifest from the JSON object that this or an earlier version stored."""
        stored = msgspec.convert(stored, dict[str, Any])  # a corrupt file may hold another JSON type
        # The Python API of versions up to 0.3.0 stored these two arguments as they were passed, such as 0 or 1.
        flags = {key: bool(stored[key]) for key in ("y_down", "registered") if key in stored}
        manifest = msgspec.convert(stored | flags, cls)
        editable_names = stored.get("editable", ())  # version 0.2.0 stored a separate list of editable columns
        columns = tuple(
            msgspec.structs.replace(entry, is_editable=True)
            if entry.name in editable_names and entry.kind == "category"
            else entry
            for entry in manifest.columns
        )
        return msgspec.structs.replace(manifest, columns=columns)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object to store. Optional keys are left out while they have their default value."""
        json_object = to_json_value(self)
        defaults: dict[str, Any] = _OPTIONAL_KEY_DEFAULTS | (
            {"missing_labels": {}} if self.source_paths is None else {}
        )
        return {key: value for key, value in json_object.items() if key not in defaults or value != defaults[key]}


_OPTIONAL_KEY_DEFAULTS: dict[str, Any] = {
    "source_paths": None,
    "added_as": None,
    "filter": None,
    "scale": None,
    "position_scale": 1,
    "renames": {},
    "regions": {},
    "attachments": (),
    "colours": {},
    "genes": None,
    "discarded": (),
    "history": (),
}


class ManifestChanges(TypedDict, total=False):
    """The fields of `Manifest` that can change after the import."""

    name: str
    description: str
    source_paths: tuple[str, ...] | None
    content_digest: str | None
    cell_filter: CellFilter | None
    is_counts: bool
    scale: ValueScale | None
    gene_table: str | None
    unit: str | None
    position_scale: float
    orientations: Mapping[str, Orientation]
    attachments: tuple[Attachment, ...]
    columns: tuple[ColumnEntry, ...]
    roles: Roles
    missing_labels: Mapping[str, bool]
    renames: Mapping[str, RenameRecord]
    regions: Mapping[str, str]
    colours: Mapping[str, Mapping[str, str]]
    current_results: dict[str, str]
    suspended_results: tuple[SuspendedResult, ...]
    discarded_keys: tuple[str, ...]
    history: tuple[EditRecord, ...]


def validate_roles(roles: Roles, column_names: list[str]) -> None:
    """Raise NichelensError if a role names a column that is not in `column_names`."""
    for role, name in roles.to_dict().items():
        if name is not None and name not in column_names:
            raise NichelensError(
                f"There is no column {name!r} to use as the {role}. Choose from {format_choices(column_names)}."
            )


def parse_orientations(stored: Any) -> dict[str, Orientation]:
    """Return the orientation of each layout kind from its JSON form."""
    return msgspec.convert(stored, dict[str, Orientation])


def read_manifest(path: Path) -> Manifest:
    """Read a manifest, and raise NichelensError if the file at `path` is missing or corrupt."""
    json_object = read_json(path)
    with translate_read_errors(path):
        return Manifest.from_dict(json_object)


def write_manifest(path: Path, manifest: Manifest) -> None:
    write_json(path, manifest.to_dict())
