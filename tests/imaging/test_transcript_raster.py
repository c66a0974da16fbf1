"""Transcripts are drawn where they are, in the right colour, however the map is cut into windows."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from nichelens.dashboard.maps.facet_arrangement import FacetSpec, build_facet_grid
from nichelens.dashboard.maps.layers import TranscriptLayer
from nichelens.dashboard.maps.transcript_colours import (
    NEUTRAL_COLOUR,
    PROBABILITY_PALETTE,
    build_transcript_key,
    compute_own_probabilities,
)
from nichelens.dashboard.maps.transcript_density import OPACITY_EXPONENT
from nichelens.dashboard.maps.transcript_raster import (
    TranscriptHit,
    find_transcript_at,
    rasterize_transcripts,
)
from nichelens.dashboard.maps.transcript_style import choose_transcript_style
from nichelens.dashboard.maps.window import RasterWindow
from nichelens.data.core.attachments import Attachment
from nichelens.data.core.groups import Groups
from nichelens.data.core.manifest import SectionOrientation
from nichelens.data.core.palette import convert_to_oklab, parse_hex_colour
from nichelens.data.imaging.affine import build_affine, encode_affine, transform_points
from nichelens.data.imaging.placement import Placement
from tests.imaging.transcript_builders import Transcripts, build_correction, simulate_transcripts

RED, BLUE = "#ff0000", "#0000ff"
RARE_GENE = 2
# Each case has an orientation, whether y grows downwards, and the transform of the attachment.
GEOMETRIES = [
    (SectionOrientation(), False, np.eye(3)),
    (SectionOrientation(is_flipped=True, rotation_degrees=33), True, build_affine((0.5, -0.5), (30, 220))),
]


def build_grid(orientation=None, y_down=False, section_count=1):
    positions = np.tile([[0.0, 0.0], [400, 400], [0, 400], [400, 0]], (section_count, 1))
    sections = Groups(np.repeat(np.arange(section_count), 4), tuple("ab"[:section_count]))
    orientations = {"a": orientation} if orientation else {}
    return build_facet_grid(FacetSpec("corners", positions, sections, y_down=y_down, orientation=orientations))


def place_store(directory, transform=None, section_index=0):
    transform = np.eye(3) if transform is None else transform
    attachment = Attachment(id=directory.name, kind="transcripts", name="", transform=encode_affine(transform))
    return Placement(attachment, directory, transform, frozenset([section_index]))


def build_window(centre, units_per_css_px, size=96, pixel_ratio=1):
    (x, y), reach = centre, size * units_per_css_px / pixel_ratio / 2
    return RasterWindow((x - reach, x + reach, y - reach, y + reach), size, size, pixel_ratio)


def draw(grid, layer, window):
    return np.asarray(rasterize_transcripts(grid, layer, window).convert("RGBA")).astype(float)


def draw_at(layer, position, units_per_css_px):
    """Return the RGBA colour at a position of the section."""
    grid = build_grid()
    return draw(grid, layer, build_window(grid.facets[0].to_plane(np.array(position)), units_per_css_px, 1))[0, 0]


@pytest.fixture(scope="module")
def tissue():
    """Genes 0 and 1 are abundant, and mixed 1:3 on the left and 3:1 on the right. `RARE_GENE` lies on a grid."""
    transcripts = simulate_transcripts(60_000)
    transcripts.genes = (np.random.default_rng(1).random(60_000) < np.where(transcripts.x < 200, 0.75, 0.25)) * 1
    transcripts.genes[:100], transcripts.cells[:100] = RARE_GENE, np.arange(100)
    transcripts.y[:100], transcripts.x[:100] = np.array(np.divmod(np.arange(100), 10)) * 40 + 20.3
    return transcripts


@pytest.fixture(scope="module")
def directory(tissue, tmp_path_factory):
    return tissue.write(tmp_path_factory.mktemp("transcripts") / "store")


@pytest.fixture(scope="module")
def counts():
    """Raw and corrected counts, and the passing cells."""
    rng = np.random.default_rng(2)
    raw_counts = rng.integers(0, 6, (100, 3))
    return raw_counts, raw_counts * rng.random((100, 3)), rng.random(100) < 0.8


def compute_expected_probability(counts, cell, gene):
    raw_counts, corrected_counts, is_passing = counts
    is_known = cell >= 0 and is_passing[cell] and raw_counts[cell, gene] > 0
    return corrected_counts[cell, gene] / raw_counts[cell, gene] if is_known else np.nan


@pytest.mark.parametrize("pixel_ratio", [1, 2])
@pytest.mark.parametrize(("orientation", "y_down", "transform"), GEOMETRIES)
def test_points_are_centred_on_their_transcripts(tissue, directory, orientation, y_down, transform, pixel_ratio):
    grid, layer = build_grid(orientation, y_down), TranscriptLayer((place_store(directory, transform),), {2: RED})
    window = build_window((0, 0), 1, 640 * pixel_ratio, pixel_ratio)
    alphas = draw(grid, layer, window)[..., 3]
    labels, point_count = ndimage.label(alphas)
    centres = np.array(ndimage.center_of_mass(alphas, labels, range(1, point_count + 1)))[:, ::-1] + 0.5
    section_positions = transform_points(transform, np.column_stack([tissue.x, tissue.y])[:100])
    expected = transform_points(window.matrix, grid.facets[0].to_plane(section_positions))
    assert point_count == 100
    assert np.linalg.norm(centres[:, None] - expected, axis=2).min(axis=0).max() < 0.1


@pytest.mark.parametrize("gene_colours", [None, {0: RED, 1: BLUE}])
@pytest.mark.parametrize(("orientation", "y_down", "transform"), GEOMETRIES)
def test_density_is_registered_and_has_the_stated_scale(orientation, y_down, transform, gene_colours, tmp_path):
    # A faint spot, whose opacity is not clipped, beside a dense one that determines the scale.
    rng = np.random.default_rng(0)
    positions = np.vstack([rng.normal((90, 300), 12, (1500, 2)), rng.normal((300, 90), 12, (20_000, 2))])
    transcripts = Transcripts(*positions.T, np.arange(21_500) % 2, np.full(21_500, -1))
    layer = TranscriptLayer((place_store(transcripts.write(tmp_path / "store"), transform),), gene_colours)
    grid, units_per_css_px = build_grid(orientation, y_down), 1.5 * abs(transform[0, 0])
    centre = grid.facets[0].to_plane(transform_points(transform, positions[:1500])).mean(axis=0)
    style = choose_transcript_style(layer, units_per_css_px)
    alphas = draw(grid, layer, build_window(centre, units_per_css_px))[..., 3] / 255
    counts = alphas ** (1 / OPACITY_EXPONENT) * style.full_density * units_per_css_px**2
    assert style.is_density
    assert counts.sum() == pytest.approx(1500, rel=0.04)
    assert ndimage.center_of_mass(counts) == pytest.approx((47.5, 47.5), abs=0.15)
    assert alphas[0, 0] == 0


@pytest.mark.parametrize("units_per_css_px", [0.05, 0.2, 1, 4])
@pytest.mark.parametrize("colouring", ["all", "genes", "probability", "probability of genes"])
def test_picture_does_not_depend_on_the_windows(directory, counts, colouring, units_per_css_px):
    orientation, y_down, transform = GEOMETRIES[1]
    grid = build_grid(orientation, y_down)
    gene_colours = {0: RED, 1: BLUE, 2: "#00ff00"} if "genes" in colouring else None
    correction = build_correction(*counts) if "probability" in colouring else None
    layer = TranscriptLayer((place_store(directory, transform),), gene_colours, correction)
    centre = grid.facets[0].to_plane(np.array([130.0, 120.0]))
    whole = draw(grid, layer, build_window(centre, units_per_css_px))
    columns_x, rows_y = centre[:, None] + np.array([[-32, 0, 32], [32, 0, -32]]) * units_per_css_px
    rows = [[draw(grid, layer, build_window((x, y), units_per_css_px, 32)) for x in columns_x] for y in rows_y]
    pieces = np.vstack([np.hstack(row) for row in rows])
    assert whole[..., 3].any()
    assert np.abs(pieces * pieces[..., 3:] - whole * whole[..., 3:]).max() / 255 <= 2


def test_density_mixes_colours_by_share(directory):
    layer = TranscriptLayer((place_store(directory),), {1: BLUE, 0: RED})
    assert draw_at(layer, (100, 200), 20)[:3] == pytest.approx((64, 0, 191), abs=12)
    assert draw_at(layer, (300, 200), 20)[:3] == pytest.approx((191, 0, 64), abs=12)


def test_sections_share_one_scale(tmp_path):
    rng, placements = np.random.default_rng(0), []
    for index, count in enumerate([40_000, 10_000]):
        transcripts = Transcripts(*rng.uniform(0, 400, (2, count)), np.zeros(count, int), np.full(count, -1))
        placements.append(place_store(transcripts.write(tmp_path / str(index)), section_index=index))
    grid, layer = build_grid(section_count=2), TranscriptLayer(tuple(placements), {0: RED})
    windows = [build_window(facet.to_plane(np.array([200, 200])), 8, 32) for facet in grid.facets]
    dense, sparse = ((draw(grid, layer, window)[..., 3] ** (1 / OPACITY_EXPONENT)).mean() for window in windows)
    assert dense / sparse == pytest.approx(4, rel=0.1)


def test_abundant_gene_switches_once_and_rare_gene_never(directory):
    abundant, rare = (TranscriptLayer((place_store(directory),), {gene: RED}) for gene in (0, RARE_GENE))
    zooms = 2.0 ** np.arange(-8, 12, 0.5)
    are_densities = [choose_transcript_style(abundant, zoom).is_density for zoom in zooms]
    assert are_densities == sorted(are_densities)
    assert 0.25 < zooms[are_densities.index(True)] < 1.5  # the transcripts are about 1.8 units apart
    assert not any(choose_transcript_style(rare, zoom).is_density for zoom in zooms)


def test_rare_gene_is_points_over_the_density_of_others(tissue, directory):
    grid, layer = build_grid(), TranscriptLayer((place_store(directory),), {0: RED, 1: RED, RARE_GENE: BLUE})
    position = np.array([tissue.x[44], tissue.y[44]])
    assert choose_transcript_style(layer, 2).rare_gene_indices == (RARE_GENE,)
    assert draw_at(layer, position, 2).tolist() == [0, 0, 255, 255]
    assert draw_at(layer, position + 20, 2)[:3] == pytest.approx((255, 0, 0), abs=2)
    assert find_transcript_at(grid, layer, *grid.facets[0].to_plane(position), 2) == TranscriptHit(RARE_GENE, 44, None)
    assert find_transcript_at(grid, layer, *grid.facets[0].to_plane(position + 20), 2) is None


@pytest.mark.parametrize("units_per_css_px", [1e-9, 1e4])
def test_extreme_zooms_are_drawn(directory, units_per_css_px):
    layer = TranscriptLayer((place_store(directory),), None)
    alphas = draw(build_grid(), layer, build_window((0, 0), units_per_css_px))[..., 3]
    assert not alphas[0].any()
    assert alphas.any() == (units_per_css_px > 1)


@pytest.mark.parametrize("gene_colours", [{}, {77: RED}])
def test_genes_without_transcripts_draw_nothing(directory, gene_colours):
    layer = TranscriptLayer((place_store(directory),), gene_colours)
    assert not draw(build_grid(), layer, build_window((0, 0), 5))[..., 3].any()


@pytest.mark.parametrize("is_filtered", [False, True])
def test_probabilities_match_brute_force(counts, is_filtered):
    correction = build_correction(*counts[: 3 if is_filtered else 2])
    counts = counts if is_filtered else (*counts[:2], np.ones(100, bool))
    cells, genes = np.repeat(np.arange(-1, 100), 3), np.tile(np.arange(3), 101)
    expected = [compute_expected_probability(counts, cell, gene) for cell, gene in zip(cells, genes, strict=True)]
    np.testing.assert_allclose(compute_own_probabilities(correction, cells, genes), expected, rtol=1e-5)
    np.testing.assert_allclose(compute_own_probabilities(correction, cells[1::3], 1), expected[1::3], rtol=1e-5)


def test_points_have_the_colour_of_their_probability(tissue, directory, counts):
    layer = TranscriptLayer((place_store(directory),), {RARE_GENE: RED}, build_correction(*counts))
    for cell in range(100):
        probability = compute_expected_probability(counts, cell, RARE_GENE)
        index = None if np.isnan(probability) else round(probability * (len(PROBABILITY_PALETTE) - 1))
        expected = parse_hex_colour(NEUTRAL_COLOUR if index is None else PROBABILITY_PALETTE[index])
        assert draw_at(layer, (tissue.x[cell], tissue.y[cell]), 1).tolist() == [*expected, 255]


def test_misassigned_transcripts_are_on_top(tmp_path):
    transcripts = Transcripts(np.full(4, 5.0), np.full(4, 5.0), np.zeros(4, int), np.array([0, 1, 0, -1]))
    correction = build_correction(np.array([[2], [1]]), np.array([[2], [0]]))
    layer = TranscriptLayer((place_store(transcripts.write(tmp_path / "store")),), None, correction)
    assert draw_at(layer, (5, 5), 1)[:3].tolist() == parse_hex_colour(PROBABILITY_PALETTE[0])


@pytest.mark.parametrize("gene_colours", [None, {0: RED, 1: BLUE}])
def test_density_shows_the_mean_probability(directory, gene_colours):
    raw_counts = np.full((100, 3), 4) * (np.arange(100) < 70)[:, None]
    layer = TranscriptLayer(
        (place_store(directory),), gene_colours, build_correction(raw_counts, raw_counts * [1, 0, 0])
    )
    grid, palette = build_grid(), np.array([parse_hex_colour(colour) for colour in PROBABILITY_PALETTE])
    for centre, expected in ((100, 140), 0.25), ((300, 140), 0.75):
        pixels = draw(grid, layer, build_window(grid.facets[0].to_plane(np.array(centre)), 4, 36)).reshape(-1, 4)
        indices = np.linalg.norm(pixels[pixels[:, 3] == 255, None, :3] - palette, axis=2).argmin(axis=1)
        assert indices.mean() / (len(palette) - 1) == pytest.approx(expected, abs=0.04)
    assert draw_at(layer, (200, 360), 8)[:3] == pytest.approx(parse_hex_colour(NEUTRAL_COLOUR), abs=4)


def test_probability_scale_is_ordered_by_lightness():
    lightness = convert_to_oklab(np.array([parse_hex_colour(colour) for colour in PROBABILITY_PALETTE]))[:, 0]
    assert (np.diff(lightness[::5]) < 0).all()
    assert 0.45 < lightness.min() < lightness.max() < 0.88


@pytest.mark.parametrize(("orientation", "y_down", "transform"), GEOMETRIES)
def test_point_under_the_pointer_is_found(tissue, directory, counts, orientation, y_down, transform):
    grid = build_grid(orientation, y_down)
    layer = TranscriptLayer((place_store(directory, transform),), {RARE_GENE: RED}, build_correction(*counts))
    points = grid.facets[0].to_plane(transform_points(transform, np.column_stack([tissue.x, tissue.y])[:20]))
    for cell, (x, y) in enumerate(points):
        probability = compute_expected_probability(counts, cell, RARE_GENE)
        expected = TranscriptHit(RARE_GENE, cell, None if np.isnan(probability) else pytest.approx(probability, 1e-5))
        assert find_transcript_at(grid, layer, x + 0.5, y - 0.5, 0.5) == expected
        assert find_transcript_at(grid, layer, x + 5, y, 0.5) is None
    assert find_transcript_at(grid, replace(layer, gene_colours=None), x, y, 10) is None


def test_key_lists_genes_or_the_probability_scale(counts):
    layer = TranscriptLayer((), {2: RED, 0: BLUE})
    assert build_transcript_key(layer, ["A", "B", "C"]).legend_key == (("C", RED), ("A", BLUE))
    key = build_transcript_key(replace(layer, correction=build_correction(*counts)), ["A", "B", "C"])
    assert (key.limits, key.palette, key.legend_entries[0].colour) == ((0, 1), PROBABILITY_PALETTE, NEUTRAL_COLOUR)
