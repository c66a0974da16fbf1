"""Measure the time and peak memory of `nichelens add` on large generated files.

python -m benchmarks.readers [--cells N] [--directory DIR] [CASE...]
"""

import argparse
import multiprocessing
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.interfaces import CommandInterface
from nichelens.data.library import Library

N_GENES = 500
N_BLANKS = 50  # MERSCOPE control probes
DENSITY = 0.2  # fraction of non-zero values
# The whole-transcriptome case has more genes, but fewer cells and a lower density.
N_WIDE_GENES = 30_000
WIDE_CELL_FRACTION = 0.03
WIDE_DENSITY = 0.03


def iter_count_blocks(n_cells: int, n_genes: int, density: float) -> Iterator[np.ndarray]:
    """Yield one random block of counts repeatedly, up to `n_cells` rows. The values do not affect read speed."""
    rng, shape = np.random.default_rng(0), (5_000_000 // n_genes, n_genes)
    block = (rng.random(shape) < density) * rng.geometric(0.4, shape).astype(np.float32)
    return (block[: n_cells - start] for start in range(0, n_cells, len(block)))


def build_cell_table(n_cells: int) -> pd.DataFrame:
    """Return random cell metadata with MERSCOPE's columns and 19-digit ids."""
    rng = np.random.default_rng(0)
    names = ["volume", "anisotropy", "perimeter_area_ratio", "solidity"]
    names += [f"{end}_{axis}" for end in ("center", "min", "max") for axis in "xy"]
    table = pd.DataFrame(rng.uniform(0, 10_000, (n_cells, len(names))), columns=names)
    table = table.assign(fov=np.arange(n_cells) // 500, transcript_count=rng.poisson(250, n_cells))
    return table.set_axis((2317032900000100001 + np.arange(n_cells)).astype(str))


def write_h5ad(directory: Path, n_cells: int, n_genes: int, density: float, *, dense: bool) -> None:
    """Write an .h5ad file block by block, so that a dense matrix is never held in memory."""
    obs = build_cell_table(n_cells)
    obs["cell_type"] = pd.Categorical.from_codes(np.arange(n_cells) % 30, [f"Type {index}" for index in range(30)])
    var = pd.DataFrame(index=[f"Gene{gene}" for gene in range(n_genes)])
    path = directory / "a.h5ad"
    ad.AnnData(None, obs, var, obsm={"spatial": obs[["center_x", "center_y"]].to_numpy()}).write_h5ad(path)
    with h5py.File(path, "r+") as file:
        file.pop("X", None)
        if not dense:
            blocks = [sparse.csr_array(block) for block in iter_count_blocks(n_cells, n_genes, density)]
            ad.io.write_elem(file, "X", sparse.vstack(blocks, "csr"))
            return
        matrix, start = file.create_dataset("X", (n_cells, n_genes), np.float32), 0
        for block in iter_count_blocks(n_cells, n_genes, density):
            matrix[start : start + len(block)], start = block, start + len(block)


def write_merscope(directory: Path, n_cells: int) -> None:
    cell_table = build_cell_table(n_cells)
    cell_table.sample(frac=1, random_state=0).to_csv(directory / "cell_metadata.csv", index_label="EntityID")
    counts = next(iter_count_blocks(n_cells, N_GENES + N_BLANKS, DENSITY)).astype(int)
    rows = [",".join(map(str, row)) for row in counts.tolist()]
    names = [f"Gene{gene}" for gene in range(N_GENES)] + [f"Blank-{blank}" for blank in range(N_BLANKS)]
    with (directory / "cell_by_gene.csv").open("w") as file:
        file.write(f"cell,{','.join(names)}\n")
        file.writelines(f"{cell},{rows[index % len(rows)]}\n" for index, cell in enumerate(cell_table.index))


CASES: dict[str, Callable[[Path, int], None]] = {
    "h5ad": lambda directory, n_cells: write_h5ad(directory, n_cells, N_GENES, DENSITY, dense=False),
    "h5ad-dense": lambda directory, n_cells: write_h5ad(directory, n_cells, N_GENES, DENSITY, dense=True),
    "merscope": write_merscope,
    "wide-dense": lambda directory, n_cells: write_h5ad(
        directory, int(n_cells * WIDE_CELL_FRACTION), N_WIDE_GENES, WIDE_DENSITY, dense=True
    ),
}


def measure_import(source: Path) -> str:
    """Import the directory `source` into a temporary library, and return a summary line."""
    with tempfile.TemporaryDirectory(dir=source.parent) as library:
        usage = CommandInterface(Library(library)).measure_command("add", source, "--name", "big")
    size_bytes = sum(path.stat().st_size for path in source.iterdir())
    return f"{size_bytes / 1e9:.1f} GB on disk, {usage['command']:.1f} s, {usage['resident_gb']:.2f} GB at the peak"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--cells", type=int, default=1_000_000)
    parser.add_argument("--directory", type=Path, help="keep the generated files here for the next run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in arguments.cases or CASES:
            source = (arguments.directory or Path(temporary_directory)) / f"{name}-{arguments.cells}"
            if not source.exists():
                generate_case(name, source, arguments.cells)
            print(f"{name}: {measure_import(source)}", flush=True)


def generate_case(name: str, directory: Path, n_cells: int) -> None:
    """Generate the files of the case `name`. `directory` is created only if all of them were written."""
    partial_directory = directory.with_name(f"{directory.name}.partial")
    partial_directory.mkdir(parents=True, exist_ok=True)
    # A separate process writes the files, because a child inherits its parent's peak memory.
    writer = multiprocessing.Process(target=write_case, args=(name, partial_directory, n_cells))
    writer.start()
    writer.join()
    if writer.exitcode:
        shutil.rmtree(partial_directory)
        raise RuntimeError(f"The process that writes the case {name!r} failed with exit code {writer.exitcode}.")
    partial_directory.rename(directory)


def write_case(name: str, directory: Path, n_cells: int) -> None:
    CASES[name](directory, n_cells)


if __name__ == "__main__":
    main()
