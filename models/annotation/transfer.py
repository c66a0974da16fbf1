"""Align a query to a labelled reference, predict the type of each cell, and find the cells that no type fits."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from nichelens.data.core.groups import Groups, select_groups
from nichelens.data.runtime.errors import NichelensError, format_choices
from nichelens.data.runtime.parallel import parallel_map
from nichelens.data.runtime.progress import Progress
from nichelens.models.alignment.agreement import Agreement
from nichelens.models.alignment.aligned_cells import AlignedCells, align_cells
from nichelens.models.alignment.cells import ObservedCells
from nichelens.models.alignment.novelty import flag_novel_states
from nichelens.models.alignment.populations import PopulationMatch, flag_unmatched_populations, match_populations
from nichelens.models.alignment.validation import validate_alignment
from nichelens.models.annotation.classifier import LabelClassifier
from nichelens.models.annotation.proportions import estimate_proportions
from nichelens.models.annotation.rare_types import RareTypeModel
from nichelens.models.annotation.type_fit import compute_type_features, flag_unfit_cells

MIN_AGREEMENT_Z_SCORE = 1.645  # a one-sided test at the 5% level


@dataclass(frozen=True, eq=False)
class LabelPrediction:
    """The predicted types of a query's cells. Every array has one row per cell.

    Attributes
    ----------
    labels
        The most probable type of each cell, whether it fits or not.
    probabilities
        The probability of that type, or its proportion in a spot.
    proportions
        The proportion of every type, of shape (n_spots, n_types). It is None unless spots were deconvolved.
    is_novel
        Whether the cell belongs to a population that the reference lacks.
    agreement, cell_scores
        The agreement on held-out genes of the whole query and of each cell.
    """

    labels: Groups
    probabilities: np.ndarray
    proportions: np.ndarray | None
    is_novel: np.ndarray
    agreement: Agreement
    cell_scores: np.ndarray

    @property
    def is_rejected(self) -> bool:
        """Whether the datasets do not match, or share too few genes to tell and agree no better than by chance."""
        agreement = self.agreement
        return agreement.level == "mismatch" or agreement.score < MIN_AGREEMENT_Z_SCORE * agreement.null_std


def transfer_labels(
    reference: ObservedCells,
    labels: Groups,
    query: ObservedCells,
    rng: np.random.Generator,
    progress: Progress,
    *,
    deconvolve: bool = False,
) -> LabelPrediction:
    """Predict the types of the cells of `query`.

    Parameters
    ----------
    reference, query
        Cells with the same shared genes. Every cell of `reference` is labelled.
    labels
        The types of all cells of the dataset of which `reference` is a view. Their frequencies set the priors.
    rng
        The random number generator.
    progress
        The receiver of progress updates.
    deconvolve
        Whether the query consists of spots, which are mixtures of the types.
    """
    progress.start_stage("Aligning the datasets", 0, 0.2)
    sampled_labels, type_sizes = _select_labels(labels, reference.expression.cell_indices)
    aligned_reference, aligned_query = align_cells(reference, query, rng)
    validation = validate_alignment(aligned_query.alignment.reference_states, aligned_query.alignment.query_states)
    if deconvolve:
        progress.start_stage("Deconvolving spots", 0.2, 1)
        proportions = estimate_proportions(reference.expression, sampled_labels, aligned_query, rng)
        codes, probabilities = proportions.argmax(axis=1), proportions.max(axis=1)
        is_novel = np.zeros(len(query), bool)  # a mixture of known types need not resemble any one of them
    else:
        progress.start_stage("Training the classifier", 0.2, 0.3)
        common_query = aligned_query.without_populations()
        classifier = LabelClassifier.fit(aligned_reference, sampled_labels, type_sizes, common_query, rng)
        type_features = compute_type_features(aligned_reference, sampled_labels)
        state_types, label_shares = classifier.summarize_sample(rng)
        rare_model = RareTypeModel.from_shares(common_query, state_types, type_features, type_sizes, label_shares)
        match = match_populations(aligned_query, np.vstack([type_features, aligned_reference.state_features]))
        stage = progress.start_stage("Predicting labels", 0.3, 1)
        codes, probabilities = _predict_cells(aligned_query, classifier, rare_model, match, stage)
        proportions = None
        is_novel = flag_novel_states(aligned_query, validation, reference=reference)
        is_novel |= flag_unfit_cells(common_query, state_types, aligned_reference, type_features)
        is_novel = flag_unmatched_populations(aligned_query, is_novel, match)
    return LabelPrediction(
        labels=Groups(codes.astype(np.int32), sampled_labels.names),
        probabilities=np.minimum(probabilities, 1).astype(np.float32),
        proportions=proportions,
        is_novel=is_novel,
        agreement=validation.agreement,
        cell_scores=validation.compute_cell_scores(aligned_query),
    )


def _predict_cells(
    query: AlignedCells,
    classifier: LabelClassifier,
    rare_model: RareTypeModel,
    match: PopulationMatch,
    progress: Progress,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the type and its probability for every cell of `query`, whose rare populations have this `match`."""
    add_count, is_rare = progress.create_counter(len(query)), np.zeros(len(query), bool)
    matched_types = np.full(len(query), -1, np.int32)  # the types are the first candidates of `match`
    for index, members in enumerate(query.cells.list_population_rows()):
        is_rare[members], matched_types[members] = match.is_distinct[index], match.candidate_indices[index]

    def predict_block(block: slice) -> sparse.csr_array:
        probabilities, rows = classifier.predict_probabilities(block), np.arange(*block.indices(len(query)))
        if is_rare[block].any():  # without self-training, because the principal components lack their markers
            probabilities[is_rare[block]] = classifier.ensemble.predict_probabilities(query, rows[is_rare[block]])
        add_count(len(rows))
        return rare_model.select_candidates(probabilities)

    candidates = sparse.vstack(parallel_map(predict_block, query.cells.expression.list_block_rows()), format="csr")
    return rare_model.predict_labels(candidates, matched_types)


def _select_labels(labels: Groups, cell_indices: np.ndarray) -> tuple[Groups, np.ndarray]:
    """Return the types of `cell_indices` without the empty ones, and the sizes of those types among all cells."""
    selected = Groups(labels.codes[cell_indices], labels.names)
    names = [name for name, size in zip(labels.names, selected.sizes, strict=True) if size]
    if len(names) < 2:
        raise NichelensError(
            f"Only the reference type {format_choices(names)} expresses any shared gene, and label transfer needs at "
            "least 2 types. Choose another reference."
        )
    return select_groups(selected, names), labels.sizes[selected.sizes > 0]
