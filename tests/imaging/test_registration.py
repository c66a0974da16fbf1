"""Registration recovers a planted transform and the right cells, and never guesses between slides."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from nichelens.data.editing.filtering import FilterChange, change_filter
from nichelens.data.imaging.affine import build_affine, transform_points
from nichelens.data.imaging.landmarks import fit_landmarks
from nichelens.data.imaging.registration import find_section_cells, register_source
from nichelens.data.imaging.sources import ImagingSource, SourceCells
from nichelens.data.runtime.errors import NichelensError
from tests.builders import build_imported_dataset

N_CELLS = 200
IDS = [f"aab{index:03d}-1" for index in range(N_CELLS)]
SLIDES = np.random.default_rng(0).uniform(0, 300, (3, N_CELLS, 2))
SPOTS = np.array([(2 * column + row % 2, row * 3**0.5) for row in range(20) for column in range(10)]) * 90


def build_transform(scale=1.0, degrees=0.0, shift=(0, 0), is_mirrored=False):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    rotation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    return build_affine(scale, shift) @ rotation @ build_affine((1, -1 if is_mirrored else 1))


def add_cells(library, ids, positions, sections=None, **fields):
    columns, roles = ({}, {}) if sections is None else ({"slide": pd.Categorical(sections)}, {"section": "slide"})
    imported = build_imported_dataset(np.arange(len(ids))[:, None] + 1, np.asarray(positions), columns, **roles)
    return library.add_dataset(replace(imported, cell_ids=pd.Index(ids), **fields), library.find_unused_name("Study"))


def build_source(positions, ids=IDS, **fields):
    return ImagingSource("Test", None, lambda: SourceCells(pa.array(ids), positions), **fields)


def add_slides(library, slides, **fields):
    names = np.repeat(list("abc"[: len(slides)]), N_CELLS)
    ids = [f"{name}:{cell_id}" for name, cell_id in zip(names, IDS * len(slides), strict=True)]
    return add_cells(library, ids, np.vstack(slides), names, **fields)


@pytest.mark.parametrize(
    "pattern", ["{}-1", "{}", "{}.1", "{}-1-0", "{}-1_2", "{}-3", "Mouse 2/left:{}-1", "s1_{}-1_7", "{}-1 #2"]
)
def test_filtered_and_moved_cells_are_matched_despite_affixes(library, pattern):
    generator = np.random.default_rng(list(pattern.encode()))
    rows = generator.permutation(N_CELLS)[:120]
    planted = build_transform(*generator.uniform(0.1, [9, 360]), generator.normal(0, 1e4, 2), generator.random() < 0.5)
    positions = transform_points(planted, SLIDES[0][rows]).astype(np.float32)
    dataset = add_cells(library, [pattern.format(IDS[row][:-2]) for row in rows], positions)
    registration = register_source(dataset, build_source(SLIDES[0]))
    np.testing.assert_allclose(transform_points(registration.transform, SLIDES[0][rows]), positions, atol=0.01)
    expected = np.full(N_CELLS + 2, -1)
    expected[rows] = np.arange(len(rows))
    queried_ids = pa.array([*IDS, None, "other"])
    for ids in queried_ids, queried_ids.dictionary_encode():
        np.testing.assert_array_equal(registration.find_cells(ids), expected)


@pytest.mark.parametrize("has_sections", [True, False])
def test_slide_is_found_by_its_positions_among_colliding_ids(library, has_sections):
    dataset = add_slides(library, SLIDES)
    if not has_sections:
        dataset = add_cells(library, dataset.cell_ids, np.vstack(SLIDES))
    for index, positions in enumerate(SLIDES):
        registration = register_source(dataset, build_source(positions))
        np.testing.assert_array_equal(registration.covered_cells, np.arange(N_CELLS) + index * N_CELLS)


def test_other_sample_is_refused_even_for_a_chosen_section(library):
    dataset = add_slides(library, SLIDES[:2])
    for positions, cells in (SLIDES[2], None), (SLIDES[0], find_section_cells(dataset, ["b"])):
        with pytest.raises(NichelensError, match="same sample"):
            register_source(dataset, build_source(positions), cells)


def test_spot_grids_are_told_apart_by_their_rounding(library):
    transforms = [build_transform(1 + index / 500, index / 5, (400 + 30 * index, 300)) for index in range(3)]
    slides = [transform_points(transform, SPOTS).round() for transform in transforms]
    dataset = add_slides(library, [slides[0] * 0.5, slides[1] * 0.6], observation_type="spots", um_per_file_unit=None)
    registration = register_source(dataset, build_source(slides[1]))
    assert registration.covered_cells.min() == N_CELLS
    np.testing.assert_allclose(registration.transform, build_affine(0.6), atol=1e-9)
    with pytest.raises(NichelensError, match="same sample"):
        register_source(dataset, build_source(slides[2]))


def test_shifted_grid_is_another_slide_if_the_spots_came_from_space_ranger(library):
    dataset = add_slides(
        library, [SPOTS * 0.5, (SPOTS + 40) * 0.5], observation_type="spots", source="2 sources: Visium"
    )
    assert register_source(dataset, build_source(SPOTS + 40)).covered_cells.min() == N_CELLS
    with pytest.raises(NichelensError, match="same sample"):
        register_source(dataset, build_source(SPOTS + 80))


def test_identical_slides_need_a_section_or_a_slide_name(library):
    dataset = add_slides(library, [SPOTS, SPOTS], observation_type="spots")
    with pytest.raises(NichelensError, match="Choose one of 'a', 'b' with --section"):
        register_source(dataset, build_source(SPOTS))
    assert register_source(dataset, build_source(SPOTS), find_section_cells(dataset, ["b"])).covered_cells[0] == N_CELLS
    assert register_source(dataset, build_source(SPOTS, slide_name="b")).covered_cells[0] == N_CELLS
    with pytest.raises(NichelensError, match="which section"):
        register_source(dataset, ImagingSource("Test", None, None))


def test_one_slide_covers_all_its_sections_unless_they_were_moved_apart(library):
    sections = np.array(["tiny", *np.where(SLIDES[0, 1:, 0] < 150, "left", "right")])
    dataset = add_cells(library, IDS, SLIDES[0] + 50, sections, is_registered=True)
    assert len(register_source(dataset, build_source(SLIDES[0])).covered_cells) == N_CELLS
    dataset = add_cells(library, IDS, SLIDES[0] - 150 * (sections == "right")[:, None], sections)
    with pytest.raises(NichelensError, match="several sections"):
        register_source(dataset, build_source(SLIDES[0]))
    registration = register_source(dataset, build_source(SLIDES[0]), find_section_cells(dataset, ["right"]))
    np.testing.assert_allclose(registration.transform, build_affine(1, (-150, -150)), atol=1e-9)


@pytest.mark.parametrize("n_cells", [1, 2, 3])
def test_few_cells_are_registered_only_if_they_agree(library, n_cells):
    dataset = add_cells(library, IDS[:n_cells], SLIDES[0, :n_cells] * 0.5, um_per_file_unit=0.5)
    registration = register_source(dataset, build_source(SLIDES[0, :n_cells], IDS[:n_cells]))
    np.testing.assert_allclose(registration.transform, build_affine(0.5))
    with pytest.raises(NichelensError, match="same sample"):
        register_source(dataset, build_source(SLIDES[1]))


def test_filtered_dataset_yields_imported_indices(library):
    dataset = add_cells(library, IDS, SLIDES[0])
    change_filter(dataset, FilterChange(thresholds={"min-counts": 50}))
    dataset = library.dataset(dataset.id)
    assert dataset.n_cells < N_CELLS
    registration = register_source(dataset, build_source(SLIDES[0]))
    np.testing.assert_array_equal(registration.find_cells(pa.array(IDS)), np.arange(N_CELLS))


def test_noisy_centroids_do_not_shift_the_imported_scale(library):
    noise = np.random.default_rng(1).normal(0, 0.7, (N_CELLS, 2))
    registration = register_source(add_cells(library, IDS, SLIDES[0]), build_source(SLIDES[0] + noise))
    np.testing.assert_array_equal(registration.transform, np.eye(3))
    assert len(registration.covered_cells) == N_CELLS


def test_renamed_and_resegmented_cells_are_matched_by_position(library):
    new_ids = [f"x{index}" for index in range(N_CELLS)]
    registration = register_source(add_cells(library, new_ids, SLIDES[0][::-1]), build_source(SLIDES[0]))
    np.testing.assert_array_equal(registration.find_cells(pa.array(IDS)), np.arange(N_CELLS)[::-1])
    dataset = add_cells(library, new_ids, SLIDES[0] + np.random.default_rng(1).normal(0, 2, (N_CELLS, 2)))
    assert register_source(dataset, build_source(SLIDES[0])).find_cells is None
    with pytest.raises(NichelensError, match="same sample"):
        register_source(dataset, build_source(SLIDES[1]))


def test_landmarks_recover_a_mirrored_transform_and_expose_a_misplaced_point():
    planted, points = build_transform(0.3, 70, (500, -20), is_mirrored=True), SLIDES[0, :8] * 10
    tissue_points = transform_points(planted, points)
    np.testing.assert_allclose(fit_landmarks(points[:3], tissue_points[:3]).transform, planted, atol=1e-9)
    tissue_points[5] += 40
    assert "at landmark 6" in fit_landmarks(points, tissue_points).describe("µm")
    with pytest.raises(NichelensError, match="image lie on one line"):
        fit_landmarks(np.array([[0, 0], [100, 101], [200, 200]]), tissue_points[:3])


def test_imported_slide_is_found_by_its_original_ids_although_another_slide_kept_them(library):
    """Without a section column, an import numbers the ids that repeat."""
    slides = SPOTS, transform_points(build_transform(1.01, 0.3, (30, 20)), SPOTS).round()
    imported = build_imported_dataset(np.ones((2 * N_CELLS, 1)), np.vstack(slides), {"local": pd.Series(IDS * 2)})
    ids = pd.Index([*IDS, *(f"{cell_id}-1" for cell_id in IDS)])
    dataset = library.add_dataset(replace(imported, cell_ids=ids), "Study")
    for id_columns in ["local"], []:
        registration = register_source(dataset, build_source(slides[1]), id_columns=id_columns, is_imported_source=True)
        np.testing.assert_array_equal(registration.covered_cells, np.arange(N_CELLS) + N_CELLS)
