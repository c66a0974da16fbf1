"""Time the export of figures, in CPU seconds.

    python -m benchmarks.figures [--cells 1000000]

The simulated tissue has 12 sections and 12 cell types. Analyses are computed before the timing starts.
"""

import argparse
import tempfile
from pathlib import Path
from time import process_time

from nichelens.dashboard.api import FigureFormat, list_figures, save_figure
from nichelens.models.api import Workspace
from tests.builders import simulate_striped_tissue

MAP_LINK = "explore?beside=none"
PANEL_LINKS = [MAP_LINK, f"{MAP_LINK}&colour=gene&gene=Gene0", "genes#dots", "genes?tab=de#volcano"]
EXPORTS = {
    "One map, 89 mm, PDF": ([MAP_LINK], "pdf", FigureFormat(width_mm=89)),
    "Four panels, 183 mm, PDF": (PANEL_LINKS, "pdf", FigureFormat()),
    "Four panels, 183 mm, PNG": (PANEL_LINKS, "png", FigureFormat()),
    "Four panels at the resolution of the preview": (PANEL_LINKS, "png", FigureFormat(dpi=200)),
    "Source data of one map": ([MAP_LINK], "csv", FigureFormat()),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=1_000_000)
    n_cells = parser.parse_args().cells
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(Path(directory, "library"), quiet=True)
        workspace.library.add_dataset(simulate_striped_tissue(n_cells, n_types=12, n_sections=12), "tissue")
        for link in PANEL_LINKS:
            list_figures(workspace, link)
        print("| Export | Time | Size |\n|---|---|---|")
        for title, (links, suffix, figure_format) in EXPORTS.items():
            path, start = Path(directory, f"figure.{suffix}"), process_time()
            save_figure(workspace, links, path, figure_format, overwrite=True)
            print(f"| {title} | {process_time() - start:.1f} s | {path.stat().st_size / 1e6:.1f} MB |")


if __name__ == "__main__":
    main()
