"""Detect labels that cannot evaluate a resolVI fit, because it was trained on them or they derive from the data."""

from dataclasses import dataclass

from nichelens.data.core.dataset import Dataset
from nichelens.models.resolvi.output import (
    read_fit,
    require_fit,
)
from nichelens.models.tasks.common.label_provenance import describe_derivation


@dataclass(frozen=True)
class Circularity:
    """The reason why the labels cannot evaluate the latent space."""

    reason: str
    is_derived: bool  # the labels were computed from the data, so they may also separate the batches

    @property
    def note(self) -> str:
        note = f"Label agreement is left out because it would be circular: {self.reason}."
        if self.is_derived:
            return (
                f"{note} Batch mixing is measured over all cells, not within labels. "
                "Choose imported cell types for the report to get both."
            )
        return f"{note} Denoise without labels to get it."


def find_circularity(dataset: Dataset, column: str) -> Circularity | None:
    """Return why the labels in `column` cannot evaluate the latent space, or None if they can."""
    if derivation := describe_derivation(dataset, column):
        return Circularity(f"the labels in {column!r} {derivation}", is_derived=True)
    if is_trained_on_labels(dataset):
        return Circularity("the fit was trained on labels of these cells", is_derived=False)
    return None


def is_trained_on_labels(dataset: Dataset) -> bool:
    """Training on one label column also favours correlated columns. A query is never trained on its own labels."""
    return bool(read_fit(dataset).label_names) and not require_fit(dataset).parameters["reference"]
