"""The `locate` task: spatial mapping of dissociated cells with REMAP."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.provides import Provides
from nichelens.data.core.results import Result
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.expression import MAX_SAMPLE_CELLS
from nichelens.models.framework.options import DeviceName, device_option, option, seed_option
from nichelens.models.framework.task import QueueName, Task, TaskInput
from nichelens.models.remap.inputs.pairing import (
    Pairing,
    assign_trained_models,
    build_pairings,
    get_query_groups,
    get_reference_groups,
    measure_largest_reference,
)
from nichelens.models.remap.memory import estimate_locate_bytes
from nichelens.models.remap.model.prediction import (
    TrainingResult,
)
from nichelens.models.remap.model.schedule import count_training_cells
from nichelens.models.remap.output import LocateOutput

MAPPING_PROGRESS_FRACTION = 0.95  # the rest of the progress bar is for assembling the output
METHOD_DESCRIPTIONS = {
    "default": "using a classifier over tiles of the reference that also predicts the neighbourhood gene-gene "
    "covariance, corrected for each gene's detection efficiency on the two platforms and calibrated on held-out cells",
    "paper": "as published: alternating location and covariance networks, starting from Harmony-corrected expression "
    "and an ENVI estimate of the neighbourhood covariance, or a pair-distance network for a reference with several "
    "coordinate systems",
}


@dataclass(frozen=True, kw_only=True)
class Locate(Task):
    """Predict the tissue positions of a dataset's cells from a spatial reference, with REMAP."""

    name, title, command = "locate", "REMAP", "main"
    provides = Provides(
        is_model=True,
        has_layout=True,
        embeddings={"remap_spatial": "positions", "remap_spatial_mean": "mean_positions"},
    )
    version = 8

    reference: tuple[str, ...] = option(
        (), help="One or more spatial datasets of the same tissue.", refers_to="dataset"
    )
    pair_by: str | None = option(
        None,
        help="Map each group of this column to the reference cells that have the same value. By default, all cells "
        "are mapped to the whole reference.",
        refers_to="column",
    )
    layer: Literal["raw", "corrected"] = option(
        "raw", label="Reference layer", help="Train on the reference's raw counts or on its resolVI-corrected counts."
    )
    method: Literal["default", "paper"] = option(
        "default",
        help="The default predicts a distribution over positions for each cell; 'paper' is REMAP as published.",
    )
    model_of: str | None = option(
        None,
        label="Trained model of",
        help="Instead of training on a reference, reuse the model of this already mapped dataset.",
        refers_to="dataset",
        advanced=True,
    )
    section: tuple[str, ...] = option(
        (),
        label="Reference section",
        help="Use only these sections of the reference. One section gives tissue coordinates; several that do not "
        "overlap give pair distances.",
        advanced=True,
    )
    stitch: bool = option(True, help="Join the reference's sections where they overlap.", advanced=True)
    spots: Literal["split", "whole"] | None = option(
        None,
        help="Whether to deconvolve the reference's spots into pseudo-cells. By default, they are split if the "
        "reference was imported as spots and the query was not.",
        advanced=True,
    )
    effort: float = option(
        1.0, help="Multiplies the number of training steps.", minimum=0.01, maximum=20, advanced=True
    )
    seed: int = seed_option()
    device: DeviceName = device_option()

    def get_references(self, dataset: Dataset) -> list[Dataset]:
        return [dataset.library.dataset(name) for name in self.reference]

    def build_pairings(self, dataset: Dataset) -> list[Pairing]:
        return build_pairings(dataset, self.get_references(dataset), self.pair_by, self.section)

    def should_split_spots(self, dataset: Dataset) -> bool:
        if self.spots:
            return self.spots == "split"
        references_have_spots = all(_has_spots(reference) for reference in self.get_references(dataset))
        return self.method == "default" and references_have_spots and not _has_spots(dataset)

    def get_trained_result(self, dataset: Dataset) -> Result | None:
        """Return the result whose models are reused, or None if `model_of` is not set."""
        if self.model_of is None:
            return None
        source = dataset.library.dataset(self.model_of)
        if source.id == dataset.id or (result := source.get_current_result(self.name)) is None:
            raise NichelensError(
                f"{source.name} has no trained model that {dataset.name} can reuse. Set model_of to another dataset "
                "that has been mapped with REMAP."
            )
        return result

    def get_queue_name(self, dataset: Dataset) -> QueueName:
        return "analysis" if self.model_of else "fit"

    def estimate_memory_bytes(self, dataset: Dataset) -> int:
        """The reference is that of the largest pairing, and its sections are assumed to stay separate."""
        n_reference_cells, n_reference_genes, is_distance_based = 0, dataset.n_genes, False
        if trained_result := self.get_trained_result(dataset):
            is_distance_based = any(
                pairing.is_distance_based for pairing in LocateOutput.from_result(trained_result).pairings
            )
        elif references := self.get_references(dataset):
            n_reference_cells, n_systems = measure_largest_reference(references, self.pair_by, self.section)
            n_reference_genes, is_distance_based = max(reference.n_genes for reference in references), n_systems > 1
        return estimate_locate_bytes(
            n_query_cells=dataset.n_cells,
            n_query_genes=dataset.n_genes,
            n_reference_cells=n_reference_cells,
            n_reference_genes=n_reference_genes,
            is_distance_based=is_distance_based,
        )

    def get_dependencies(self, dataset: Dataset) -> list[tuple[Task, Dataset]]:
        from nichelens.models.tasks.denoise import Denoise

        references = self.get_references(dataset) if self.layer == "corrected" else []
        denoise = Denoise(device=self.device)
        return [(denoise, reference) for reference in references if not reference.get_current_result(Denoise.name)]

    def validate_dataset(self, dataset: Dataset) -> None:
        dataset.require_expression()
        if bool(self.reference) == bool(self.model_of):
            raise NichelensError(
                "Set either reference, to train a model, or model_of, to reuse that of a mapped dataset, but not both."
            )
        if trained_result := self.get_trained_result(dataset):
            assign_trained_models(dataset, LocateOutput.from_result(trained_result).get_model_genes(), self.pair_by)
            return
        self.build_pairings(dataset)
        for dependency, reference in self.get_dependencies(dataset):
            dependency.validate_dataset(reference)

    def get_inputs(self, dataset: Dataset) -> list[TaskInput | None]:
        """Return the inputs, which never include the query's measured positions."""
        query_groups = get_query_groups(dataset, self.pair_by)
        inputs: list[TaskInput | None] = [dataset.get_layer(), dataset.sections, query_groups]
        for reference in self.get_references(dataset):
            groups = get_reference_groups(reference, self.pair_by)
            inputs += [reference.get_layer(self.layer), reference.layout("measured"), reference.sections, groups]
            inputs.append(reference.replicates)  # sections of different replicates are never stitched
        return [*inputs, self.get_trained_result(dataset)]

    def describe_methods(self, dataset: Dataset) -> str:
        if trained_result := self.get_trained_result(dataset):
            reuse_sentence = f"That model was then applied to the cells of {dataset.name} without retraining."
            return f"{trained_result.task_methods} {reuse_sentence}"
        pairing_clause = f", separately for each {self.pair_by}," if self.pair_by else ""
        reference_names = ", ".join(reference.name for reference in self.get_references(dataset))
        section_clause = f" (sections {', '.join(self.section)})" if self.section else ""
        layer_name = "resolVI-corrected" if self.layer == "corrected" else "raw"
        sentences = [
            f"Cells of {dataset.name} were spatially mapped to the {layer_name} expression of {reference_names}"
            f"{section_clause}{pairing_clause} by Nichelens's implementation of REMAP, "
            f"{METHOD_DESCRIPTIONS[self.method]} (seed {self.seed})."
        ]
        pairings = self.build_pairings(dataset) if self.method == "default" else []
        if any(pairing.n_coordinate_systems > 1 for pairing in pairings):
            if self.stitch:
                sentences.append(
                    "Sections were stitched by rigid transforms only if their local variation in expression agreed."
                )
            sentences.append("Where sections remained separate, neighbours were derived from predicted pair distances.")
        largest_count = max((pairing.n_reference_cells for pairing in pairings), default=0)
        if (n_training_cells := count_training_cells(largest_count, self.effort)) < largest_count:
            sentences.append(
                f"The classifier was trained on {format_count(n_training_cells, 'random cell')} of the reference."
            )
        if any(pairing.is_large for pairing in pairings) and not self.should_split_spots(dataset):
            sentences.append(
                f"Expression states were fitted to {MAX_SAMPLE_CELLS:,} random cells of each dataset. Rare populations "
                "were searched among all cells, and mapped to the reference's cells of the same population."
            )
        if self.should_split_spots(dataset):
            sentences.append("Spots were first deconvolved into the query's expression states.")
        return " ".join(sentences)

    def run(self, dataset: Dataset, progress: Progress) -> LocateOutput:
        from nichelens.models.nn.device import run_on_device

        return run_on_device(self.device, lambda: self._map_cells(dataset, progress), progress)

    def _map_cells(self, dataset: Dataset, progress: Progress) -> LocateOutput:
        from threadpoolctl import threadpool_limits

        from nichelens.models.nn.device import single_thread
        from nichelens.models.remap.output_assembly import build_output
        from nichelens.models.remap.pipeline import predict_with_trained_models, train_and_predict

        stage = progress.start_stage(progress.stage, 0, MAPPING_PROGRESS_FRACTION)
        # Native threads would make the result depend on their count, so blocks and stages run in threads instead.
        with single_thread(), threadpool_limits(1):
            if trained_result := self.get_trained_result(dataset):
                results = predict_with_trained_models(dataset, trained_result, self.pair_by, self.seed, stage)
                trained_output = LocateOutput.from_result(trained_result)
                unit, y_down = trained_output.unit, trained_output.y_down
            else:
                results = train_and_predict(
                    dataset,
                    self.build_pairings(dataset),
                    self._get_fit_method(),
                    layer=self.layer,
                    should_split_spots=self.should_split_spots(dataset),
                    seed=self.seed,
                    progress=stage,
                )
                layout = self.get_references(dataset)[0].layout("measured")
                unit, y_down = layout.unit, layout.y_down
            stage = progress.start_stage("Assembling the output", MAPPING_PROGRESS_FRACTION, 1)
            return build_output(dataset, results, unit, y_down, stage)

    def _get_fit_method(self) -> Callable[..., TrainingResult]:
        from nichelens.models.remap.default_method import fit_default_method
        from nichelens.models.remap.paper.method import fit_paper_method

        if self.method == "paper":
            return partial(fit_paper_method, step_multiplier=self.effort)
        return partial(fit_default_method, stitch=self.stitch, step_multiplier=self.effort)


def _has_spots(dataset: Dataset) -> bool:
    return dataset.manifest.observation_type == "spots"
