"""One dataset of a library, with methods that fit models, run analyses and return results."""

from collections.abc import Sequence
from typing import Literal, overload

import pandas as pd

from nichelens.data.core.outdated import list_result_messages
from nichelens.data.core.results import Result
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.formatting import format_count
from nichelens.models.api.attachments import AttachmentMethods
from nichelens.models.api.cells import CellMethods
from nichelens.models.api.console import report_progress
from nichelens.models.api.edits import EditMethods
from nichelens.models.api.exports import ExportMethods
from nichelens.models.api.regions import RegionMethods
from nichelens.models.framework.registry import get_task_class
from nichelens.models.framework.task import Task
from nichelens.models.running import run


class Atlas(AttachmentMethods, CellMethods, EditMethods, ExportMethods, RegionMethods):
    """A handle on a dataset, which `Workspace.add` and `workspace[name]` return. It always reads the latest state."""

    def __repr__(self) -> str:
        dataset = self.dataset
        kind = "spatial" if dataset.is_spatial else "dissociated"
        task_names = ", ".join(dataset.manifest.current_results) or "none"
        size = f"{dataset.describe_cell_count()} x {format_count(dataset.n_genes, 'gene')}"
        return f"{dataset.name}: {kind}, {size}; results: {task_names}"

    def denoise(
        self,
        *,
        use_labels: bool = False,
        reference: Atlas | str | None = None,
        anchor: Atlas | str | None = None,
        label: str | None = None,
        clean_labels: bool = True,
        batch: str | None = None,
        covariates: Sequence[str] = (),
        likelihood: Literal["negative-binomial", "poisson"] = "negative-binomial",
        min_counts: int = 20,
        seed: int = 0,
        device: Literal["auto", "cpu", "cuda", "mps"] = "auto",
    ) -> Result:
        """Fit resolVI, which removes the transcripts that segmentation assigned to the wrong cell.

        Parameters
        ----------
        use_labels
            Whether to train on the cell type labels, which may be partly missing, and to predict them.
        reference
            A denoised dataset onto whose model this one is mapped (scArches).
        anchor
            A dissociated dataset of the same tissue, whose cells bound each cell type's true expression.
        label
            The column of labels. The default is the dataset's.
        clean_labels
            Whether to ignore labels that disagree with those of similar cells.
        batch
            The column of technical batches. The default is the section.
        covariates
            Further categorical or continuous columns to keep out of the latent space.
        likelihood
            The distribution of the counts.
        min_counts
            The library size below which a cell is flagged as low-count.
        seed
            The seed of the random number generator.
        device
            Where to compute. "auto" is "cuda" if there is an NVIDIA GPU. The CPU takes over if the GPU fails.

        Returns
        -------
        The fit. It adds the corrected and generated layers and the latent embedding to the dataset.
        """
        return self.run(
            "denoise",
            use_labels=use_labels,
            reference=reference,
            anchor=anchor,
            label=label,
            clean_labels=clean_labels,
            batch=batch,
            covariates=covariates,
            likelihood=likelihood,
            min_counts=min_counts,
            seed=seed,
            device=device,
        )

    def locate(
        self,
        reference: Atlas | str | Sequence[Atlas | str] = (),
        *,
        pair_by: str | None = None,
        layer: Literal["raw", "corrected"] = "raw",
        method: Literal["default", "paper"] = "default",
        model_of: Atlas | str | None = None,
        section: Sequence[str] = (),
        stitch: bool = True,
        spots: Literal["split", "whole"] | None = None,
        effort: float = 1.0,
        seed: int = 0,
        device: Literal["auto", "cpu", "cuda", "mps"] = "auto",
    ) -> Result:
        """Predict the positions of these cells in a spatial reference with REMAP.

        Parameters
        ----------
        reference
            One or more spatial datasets of the same tissue.
        pair_by
            A column of both datasets. Each of its groups is mapped onto the reference cells with the same value.
        layer
            The layer of the reference to train on.
        method
            "default" predicts a distribution over positions; "paper" is the published method.
        model_of
            A dataset that is already mapped, whose model is applied without training.
        section
            The sections of the reference to use. The default is all of them.
        stitch
            Whether overlapping sections of the reference are registered to one coordinate system.
        spots
            Whether the reference's spots are deconvolved into cells. By default they are if it was imported as spots.
        effort
            A multiplier of the number of training steps.
        seed
            The seed of the random number generator.
        device
            Where to compute. "auto" is "cuda" if there is an NVIDIA GPU. The CPU takes over if the GPU fails.

        Returns
        -------
        The fit. It adds the predicted layout to the dataset.
        """
        return self.run(
            "locate",
            reference=reference,
            pair_by=pair_by,
            layer=layer,
            method=method,
            model_of=model_of,
            section=section,
            stitch=stitch,
            spots=spots,
            effort=effort,
            seed=seed,
            device=device,
        )

    def annotate(
        self,
        reference: Atlas | str,
        *,
        reference_label: str | None = None,
        min_probability: float = 0.0,
        assign_all: bool = False,
        mode: Literal["labels", "proportions"] | None = None,
        layer: Literal["raw", "corrected"] = "raw",
        reference_layer: Literal["raw", "corrected"] = "raw",
        seed: int = 0,
    ) -> Result:
        """Transfer cell type labels from a labelled reference.

        Parameters
        ----------
        reference
            A labelled dataset of the same tissue, dissociated or spatial.
        reference_label
            The reference's column to transfer. The default is its cell types.
        min_probability
            The probability below which a cell is also left unassigned.
        assign_all
            Whether cells get their most probable type even if they do not match the reference.
        mode
            Whether to classify cells or to deconvolve spots. By default, spots and bins are deconvolved.
        layer, reference_layer
            The counts of this dataset and of the reference to use.
        seed
            The seed of the random number generator.

        Returns
        -------
        The result. It adds the columns `predicted_label` and `predicted_label_probability` to the dataset, and for
        spots one column of proportions per type.
        """
        return self.run(
            "annotate",
            reference=reference,
            reference_label=reference_label,
            min_probability=min_probability,
            assign_all=assign_all,
            mode=mode,
            layer=layer,
            reference_layer=reference_layer,
            seed=seed,
        )

    def impute(self, reference: Atlas | str, *, layer: Literal["raw", "corrected"] = "raw", seed: int = 0) -> Result:
        """Predict the genes that this dataset's panel lacks.

        Parameters
        ----------
        reference
            A dataset of the same tissue that has more genes.
        layer
            The counts of this dataset from which genes are predicted.
        seed
            The seed of the random number generator.

        Returns
        -------
        The fit. Its main table has each gene's `expected_r`, and its table "validation" has the held-out panel genes.
        """
        return self.run("impute", reference=reference, layer=layer, seed=seed)

    def integrate(self, integrate: bool = True, *, batch: str | None = None, keep_conditions: bool = True) -> Result:
        """Choose how batches are integrated, and compute the UMAP and the clusters accordingly.

        Parameters
        ----------
        integrate
            Whether to remove the differences between batches from all later clusterings, UMAPs and pseudotimes.
        batch
            The column of technical batches. The default is the section, else the replicate.
        keep_conditions
            Whether to keep the differences between conditions.

        Returns
        -------
        The stored choice. `analyze("integration-report")` measures its effect.
        """
        return self.run("integrate", integrate=integrate, batch=batch, keep_conditions=keep_conditions)

    @overload
    def analyze(self, kind: Task, *, table: str | None = None) -> pd.DataFrame: ...
    @overload
    def analyze(self, kind: str, *, table: str | None = None, **options: object) -> pd.DataFrame: ...
    def analyze(self, kind: Task | str, *, table: str | None = None, **options: object) -> pd.DataFrame:
        """Run an analysis and return one of its tables.

        Parameters
        ----------
        kind, options
            As for `run`.
        table
            The name of the table. The default is the main one, which `nichelens analyze` writes.

        Returns
        -------
        The table. Its `attrs` hold `result` (the key), `methods` and `notes`.
        """
        result = self._run_task(kind, options)
        result_table = result.table(table)
        result_table.attrs = {"result": result.key, "methods": result.metadata.methods, "notes": list(result.notes)}
        return result_table

    @overload
    def run(self, kind: Task) -> Result: ...
    @overload
    def run(self, kind: str, **options: object) -> Result: ...
    def run(self, kind: Task | str, **options: object) -> Result:
        """Run a task, or read its result from the cache, and make that the dataset's current result.

        Parameters
        ----------
        kind
            A task with its typed options, such as `Niches(factors=4)`, or the name of one, such as "niches".
        options
            The options of a task that is specified by name. One that refers to a dataset also accepts an Atlas, and
            one that refers to a selection also accepts a boolean mask of cells.

        Returns
        -------
        The result, with all its tables and arrays.
        """
        return self._run_task(kind, options)

    def _run_task(self, kind: Task | str, options: dict[str, object]) -> Result:
        if isinstance(kind, str):
            task_class, arguments = get_task_class(kind), self._convert_options(kind, options)
        elif isinstance(kind, Task) and not options:
            task_class, arguments = type(kind), kind.parameters
        else:
            raise NichelensError(f"kind must be a name, or a task that holds all its options, not {kind!r}.")
        dataset = self.dataset
        with report_progress(quiet=self.quiet) as progress:
            result = run(task_class.from_arguments(dataset, **arguments), dataset, progress)
            for note in list_result_messages(result, self.dataset):
                progress.log_message(note)
        return result
