"""A transcript store returns what was written, as a brute-force search finds it."""

import errno
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from scipy.spatial import KDTree

from nichelens.data.imaging.affine import transform_points
from nichelens.data.imaging.sources import TranscriptBatch, TranscriptSource
from nichelens.data.imaging.transcripts import queries, sorting, spilling
from nichelens.data.imaging.transcripts.store import estimate_transcript_bytes, open_transcripts
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.data.store.filesystem import get_directory_size
from tests.imaging.transcript_builders import Transcripts, simulate_transcripts, write_store

EVERYWHERE = -np.inf, -np.inf, np.inf, np.inf


@pytest.fixture(scope="module", autouse=True)
def use_small_chunks():
    """Give small inputs several chunks, buckets and bands."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spilling, "CHUNK_SIZE", 3000)
        patch.setattr(sorting, "MIN_BAND_SIZE", 2000)
        patch.setattr(sorting, "MIN_OVERVIEW_BIN_SIZE", 1)
        patch.setattr(queries, "MAX_SMALL_TABLE_SIZE", 2000)
        yield


@pytest.fixture(scope="module")
def transcripts():
    return simulate_transcripts(30_000)


@pytest.fixture(scope="module")
def directory(transcripts, tmp_path_factory):
    return transcripts.write(tmp_path_factory.mktemp("transcripts") / "store")


def assert_stores_exactly(directory, transcripts, tolerance):
    """Check that the store has each transcript once, within `tolerance`, with its gene and cell."""
    x, y, genes, cells = open_transcripts(directory).query(EVERYWHERE)
    expected = np.column_stack([transcripts.x, transcripts.y, transcripts.genes * 1e3, transcripts.cells * 1e3])
    distances, indices = KDTree(expected).query(np.column_stack([x, y, genes * 1e3, cells * 1e3]))
    assert distances.max() < tolerance
    assert len(x) == len(set(indices)) == len(expected)


@pytest.mark.parametrize("order", ["random", "by gene", "by position"])
def test_any_input_order_is_stored_completely(transcripts, order, tmp_path):
    indices = np.argsort({"random": transcripts.x % 0.01, "by gene": transcripts.genes}.get(order, -transcripts.y))
    reordered = Transcripts(*(column[indices] for column in vars(transcripts).values()))
    assert_stores_exactly(reordered.write(tmp_path / "store"), transcripts, 0.001)
    assert open_transcripts(tmp_path / "store").gene_counts.tolist() == np.bincount(transcripts.genes).tolist()


@pytest.mark.parametrize(
    ("scale", "offset", "tolerance"),
    [(375, 0, 0.1), (1, -150_000, 0.001), (1e-3, 0, 1e-6), (1e3, 1e9, 1)],
    ids=["wide in pixels", "far from the origin", "millimetres", "nanometres"],
)
def test_positions_are_accurate_in_any_unit(scale, offset, tolerance, tmp_path):
    transcripts = simulate_transcripts(5000)
    transcripts = replace(transcripts, x=transcripts.x * scale + offset, y=transcripts.y * scale + offset)
    assert_stores_exactly(transcripts.write(tmp_path / "store"), transcripts, tolerance)


@pytest.mark.parametrize("count", [1, 2, 3, 40])
def test_few_transcripts_are_stored(count, tmp_path):
    transcripts = simulate_transcripts(count)
    assert_stores_exactly(transcripts.write(tmp_path / "store"), transcripts, 0.002)


def test_outliers_cost_no_accuracy(tmp_path):
    transcripts = simulate_transcripts(5000)
    transcripts.x[::10] = np.random.default_rng(0).uniform(-1e8, 1e8, 500)
    assert_stores_exactly(transcripts.write(tmp_path / "store"), transcripts, 0.001)


def test_tile_that_exceeds_a_bucket_is_stored(tmp_path):
    transcripts = simulate_transcripts(20_000)
    transcripts.x[:15_000] = transcripts.y[:15_000] = -7
    store = open_transcripts(transcripts.write(tmp_path / "store"))
    assert sorted(store.query((-7.01, -7.01, -6.99, -6.99))[2]) == sorted(transcripts.genes[:15_000])
    assert store.count_transcripts() == 20_000


def test_queries_match_brute_force(directory):
    store, rng = open_transcripts(directory), np.random.default_rng(1)
    stored = np.column_stack(store.query(EVERYWHERE))
    for gene_indices in [None, [], [3], [29, 0, 7, 7], [5, 1000]] * 6:
        (x0, y0), (x1, y1) = np.sort(rng.uniform(-50, 450, (2, 2)), axis=0)
        is_expected = (stored[:, 0] >= x0) & (stored[:, 0] <= x1) & (stored[:, 1] >= y0) & (stored[:, 1] <= y1)
        is_expected &= gene_indices is None or np.isin(stored[:, 2], gene_indices)
        found = np.column_stack(store.query((x0, y0, x1, y1), gene_indices))
        assert sorted(found.tolist()) == sorted(stored[is_expected].tolist())


@pytest.mark.parametrize("level", range(12, 22))
@pytest.mark.parametrize("gene_indices", [None, [4, 1000, 9]])
def test_bin_counts_are_exact(directory, level, gene_indices):
    store = open_transcripts(directory)
    x, y, _, _ = store.query(EVERYWHERE, gene_indices)
    columns, rows = transform_points(np.linalg.inv(store.lattice_matrix), np.column_stack([x, y])).T / 2**level
    expected = np.histogram2d(rows, columns, [np.arange(-9, 24), np.arange(-21, 12)])[0]
    assert expected.any()
    np.testing.assert_array_equal(store.sum_bins(level, (-21, -9), 32, gene_indices)[..., 0], expected)


def test_overview_estimates_values_without_bias(directory, transcripts):
    def compute_values(cells, genes):
        return np.where(cells < 0, np.nan, genes / 30).astype(np.float32)

    sums = open_transcripts(directory).sum_bins(15, (-100, -100), 200, None, compute_values=compute_values)
    count, known_count, value_sum, _ = sums.sum(axis=(0, 1))
    assert count == len(transcripts.x)
    assert known_count / count == pytest.approx((transcripts.cells >= 0).mean(), abs=0.015)
    assert value_sum / known_count == pytest.approx(transcripts.genes.mean() / 30, abs=0.015)


@pytest.mark.parametrize("gene_indices", [None, [4, 9, 17]])
def test_sampled_bin_counts_match_those_of_all_transcripts(directory, gene_indices):
    store = open_transcripts(directory)
    points = transform_points(
        np.linalg.inv(store.lattice_matrix), np.column_stack(store.query(EVERYWHERE, gene_indices)[:2])
    )
    sampled_counts = store.sample_bin_counts(gene_indices, 600)
    for level in 14, 15, 16:
        counts = np.unique(points // 2**level, axis=0, return_counts=True)[1]
        assert sampled_counts[:, level].mean() == pytest.approx((counts**2).sum() / counts.sum(), rel=0.06)


def test_omitted_transcripts_are_counted_in_notes(tmp_path):
    transcripts = simulate_transcripts(1000)
    transcripts.genes[:30], transcripts.genes[30:35] = -1, -2
    transcripts.x[35:38], transcripts.y[38:40] = (np.nan, np.inf, 1e308), (-np.inf, 1e20)
    assert write_store(tmp_path / "store", transcripts.build_source(batch_size=33)) == [
        "Left out 35 transcripts of 2 features that the dataset lacks, such as controls: 'Blank-1', 'Blank-2'.",
        "Left out 5 transcripts whose positions are missing or far outside any slide.",
    ]
    kept = Transcripts(*(column[40:] for column in vars(transcripts).values()))
    assert_stores_exactly(tmp_path / "store", kept, 0.002)


@pytest.mark.parametrize("dtype", [pa.large_string(), pa.binary(), pa.dictionary(pa.int8(), pa.string())])
def test_gene_columns_may_have_any_text_type_and_nulls(dtype, tmp_path):
    genes = pa.array(["G2", None, "G0", "G2"]).cast(dtype)
    batch = TranscriptBatch(np.arange(4), np.arange(4, dtype=np.float32), genes, None)
    write_store(tmp_path / "store", TranscriptSource(lambda: iter([batch]), 0))
    assert open_transcripts(tmp_path / "store").gene_counts.tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("count", "changes", "message"),
    [(0, {}, "No transcript was found"), (9, {"genes": -1}, "features are 'Blank-1'"), (9, {"y": np.nan}, "position")],
)
def test_source_without_usable_transcripts_is_refused(count, changes, message, tmp_path):
    transcripts = replace(simulate_transcripts(count), **{name: np.full(count, changes[name]) for name in changes})
    with pytest.raises(NichelensError, match=message):
        transcripts.write(tmp_path / "store")
    assert list(tmp_path.iterdir()) == []


def test_cells_are_located_only_without_cell_ids(tmp_path):
    transcripts = simulate_transcripts(500)
    options = {"find_containing_cells": lambda batch: (batch.x > batch.y).astype(np.int32)}
    write_store(tmp_path / "with-ids", transcripts.build_source(), **options)
    write_store(tmp_path / "located", transcripts.build_source(has_cell_ids=False), **options)
    write_store(tmp_path / "unassigned", transcripts.build_source(has_cell_ids=False))
    assert_stores_exactly(tmp_path / "with-ids", transcripts, 0.002)
    assert_stores_exactly(tmp_path / "located", replace(transcripts, cells=transcripts.x > transcripts.y), 0.002)
    assert open_transcripts(tmp_path / "located").has_cell_assignments
    assert not open_transcripts(tmp_path / "unassigned").has_cell_assignments


def test_foreign_cell_ids_are_reported(tmp_path):
    source = simulate_transcripts(50).build_source()
    [note] = write_store(tmp_path / "store", source, find_cells=lambda ids: np.full(len(ids), -1))
    assert note.startswith("No cell id")


def test_progress_ascends_to_one(transcripts, tmp_path):
    updates = []
    write_store(tmp_path / "store", transcripts.build_source(), progress=Progress(updates.append))
    fractions = [round(update.fraction, 9) for update in updates]
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1


def test_store_has_the_estimated_size_and_no_temporary_files(transcripts, tmp_path, monkeypatch):
    monkeypatch.setattr(sorting, "MIN_BAND_SIZE", 10**6)
    monkeypatch.setattr(sorting, "MIN_OVERVIEW_BIN_SIZE", 8)
    directory = transcripts.write(tmp_path / "store")
    assert {path.suffix for path in directory.iterdir()} == {".bin", ".json"}
    assert get_directory_size(directory) == pytest.approx(estimate_transcript_bytes(transcripts.build_source()), 0.3)


def test_full_disk_leaves_nothing_behind(transcripts, tmp_path, monkeypatch):
    def raise_full_disk(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sorting._RecordWriter, "_write_array", raise_full_disk)
    with pytest.raises(OSError, match="No space"):
        transcripts.write(tmp_path / "store")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("has_inventory", [True, False])
@pytest.mark.parametrize("damage", ["missing", "truncated"])
@pytest.mark.parametrize("name", ["positions.bin", "weights.bin", "tiles.bin", "ranges.bin", "transcripts.json"])
def test_damage_is_detected_in_a_store_that_was_open(directory, name, damage, has_inventory, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "store")
    open_transcripts(copy)
    if not has_inventory:
        (copy / "inventory.json").unlink()
    content = (copy / name).read_bytes()
    (copy / name).unlink()
    if damage == "truncated":
        (copy / name).write_bytes(content[:-8])
    with pytest.raises(NichelensError, match="missing or damaged"):
        open_transcripts(copy)
