"""Load test: many users pan tissue maps that show an image, cells and transcripts.

    python -m benchmarks.tile_load LIBRARY [--dataset NAME] [--users 20] [--seconds 30]

The dataset needs an image with channels, and transcripts. Each user signs in and opens Explore with a gene, a contrast
and transcripts that no other user has, so the server's tile cache helps nobody. The users start at random positions,
at zoom levels from a quarter of the section down to 0.1 plane units per pixel, and drag the map once a second whether
or not its tiles have arrived. A tile is timed from the drag to its last byte, which includes the wait for one of the
browser's connections. Meanwhile one more user recolours a map every two seconds.
"""

import argparse
import asyncio
import math
import random
import time
from dataclasses import dataclass, field
from itertools import product
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import psutil

from benchmarks.load import SimulatedUser, open_linked_copy
from nichelens.dashboard.access.accounts import AccountStore
from nichelens.dashboard.components.tissue_controls import get_channel_parameters
from nichelens.dashboard.maps.tissue_layers import list_image_names, pool_channels
from nichelens.data.core.dataset import Dataset
from nichelens.data.library import Library
from tests.browser import run_server
from tests.server.clients import PASSWORD

MAP_SIZE_PX = np.array([1090, 560])  # of a single map in a window of 1366 x 768
N_CONNECTIONS = 5  # `MAX_TILE_REQUESTS` in assets/map_tile_store.js
N_TRANSCRIPT_GENES = 3
MIN_UNITS_PER_PX = 0.1
RECOLOUR_INTERVAL_S = 2
TARGET_TILE_S = 0.5  # 95% of the tiles should take at most this long


class PageUser(SimulatedUser):
    """Renders pages, and leaves their tiles to a `PanningUser`."""

    def request_tiles(self) -> None:
        pass


@dataclass
class PanningUser:
    """Requests tiles over raw connections, which cost far less CPU time than those of an HTTP library."""

    page: PageUser
    zoom_fraction: float  # from 0 for the farthest view to 1 for the closest
    pixel_ratio: int
    records: list[dict[str, Any]] = field(default_factory=list)
    requested_paths: set[str] = field(default_factory=set)
    connections: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = field(default_factory=asyncio.Queue)

    def __post_init__(self) -> None:
        self.scene, self.url = self.page.maps["tissue"]["data-scene"], urlsplit(self.page.server_url)
        self.cookies = "; ".join(f"{name}={value}" for name, value in self.page.session.cookies.items())
        left, right, bottom, top = self.scene["extent"]
        minimum, size = np.array([left, -top]), np.array([right - left, top - bottom])
        octaves = np.interp(self.zoom_fraction, [0, 1], np.log2([(size / MAP_SIZE_PX).min() / 2, MIN_UNITS_PER_PX]))
        self.level = math.ceil(-octaves * self.scene["levelsPerOctave"])
        self.units_per_px = 2 ** (-self.level / self.scene["levelsPerOctave"])
        # The top left corner of the view stays within `range_px` of `origin_px`.
        self.origin_px, self.range_px = minimum / self.units_per_px, size / self.units_per_px - MAP_SIZE_PX
        self.offset_px = self.range_px * [self.page.rng.random(), self.page.rng.random()]

    async def open_view(self) -> None:
        for _ in range(N_CONNECTIONS):
            self.connections.put_nowait(await asyncio.open_connection(self.url.hostname, self.url.port))
        await self._load_view("first view", time.monotonic())

    async def pan_map(self, duration_s: float, distance_px: float) -> None:
        start_time, angle = time.monotonic(), self.page.rng.uniform(0, math.tau)
        async with asyncio.TaskGroup() as tasks:
            for pan_time in start_time + np.arange(self.page.rng.random(), duration_s):
                await asyncio.sleep(pan_time - time.monotonic())
                self.offset_px += distance_px * np.array([math.cos(angle), math.sin(angle)])
                tasks.create_task(self._load_view("pan", pan_time))

    async def _load_view(self, step: str, start_time: float) -> None:
        # The view is reflected at the edges of the tissue.
        corner_px = self.origin_px + np.abs((self.offset_px + self.range_px) % (2 * self.range_px) - self.range_px)
        first, last = (
            (point // self.scene["tileSizePx"]).astype(int) for point in (corner_px, corner_px + MAP_SIZE_PX)
        )
        async with asyncio.TaskGroup() as tasks:
            for column, row, layer in product(*map(range, first, last + 1, strict=True), self.scene["tileLayers"]):
                path = f"{layer['key']}/{self.pixel_ratio}/{self.level}/{column}/{row}"
                if path not in self.requested_paths:
                    self.requested_paths.add(path)
                    record = {"step": step, "layer": layer["name"], "units_per_px": round(self.units_per_px, 2)}
                    tasks.create_task(self._load_tile(path, start_time, record))

    async def _load_tile(self, path: str, start_time: float, record: dict[str, Any]) -> None:
        reader, writer = connection = await self.connections.get()
        headers = f"Host: {self.url.netloc}\r\nCookie: {self.cookies}\r\nAccept-Encoding: gzip"
        writer.write(f"GET {self.url.path}_tiles/{path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        n_bytes = len(await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0])))
        self.connections.put_nowait(connection)
        status = int(head.split()[1])
        self.records.append(record | {"seconds": time.monotonic() - start_time, "kb": n_bytes / 1e3, "status": status})


def open_tissue_page(server_url: str, dataset: Dataset, user_index: int) -> PageUser:
    """Sign in and render a map whose three layers differ from those of every other user."""
    page, image_name = PageUser(server_url, dataset, user_index), list_image_names(dataset)[0]
    gene_names, channels = dataset.genes["name"].tolist(), pool_channels(dataset, image_name)
    low, high = channels[0].default_limits
    page.request_page(
        {
            "beside": "none",
            "colour": "gene",
            "gene": gene_names[user_index % len(gene_names)],
            "cell-style": "filled",
            "channels": [channel.name for channel in channels],
            get_channel_parameters(image_name, channels[0].name)[1]: [str(low), str(high * (1 + user_index / 100))],
            "transcripts": ",".join(random.Random(user_index).sample(gene_names, N_TRANSCRIPT_GENES)),
        }
    )
    return page


def time_recolouring(page: PageUser, duration_s: float) -> list[float]:
    """Return the response times of page renders, each with another gene."""
    end_time, durations_s = time.monotonic() + duration_s, []
    while (start_time := time.monotonic()) < end_time:
        page.select_gene()
        durations_s.append(time.monotonic() - start_time)
        time.sleep(max(RECOLOUR_INTERVAL_S - durations_s[-1], 0))
    return durations_s


async def run_users(server_url: str, dataset: Dataset, arguments: argparse.Namespace) -> None:
    """Open each user's first view alone, then let all pan at once, and print the results."""
    (server,) = (child for child in psutil.Process().children() if "serve" in child.cmdline())
    *pages, recoloured_page = (open_tissue_page(server_url, dataset, index) for index in range(arguments.users + 1))
    if len({layer["key"] for page in pages for layer in page.maps["tissue"]["data-scene"]["tileLayers"]}) != 3 * len(
        pages
    ):
        raise SystemExit("Each user needs three layers of their own. Use a dataset with an image and transcripts.")
    zoom_fractions = np.linspace(0, 1, len(pages))
    users = [PanningUser(*pair, arguments.pixel_ratio) for pair in zip(pages, zoom_fractions, strict=True)]
    for user in users:
        await user.open_view()
    start_cpu_s = sum(server.cpu_times()[:2])
    render_durations_s, *_ = await asyncio.gather(
        asyncio.to_thread(time_recolouring, recoloured_page, arguments.seconds),
        *(user.pan_map(arguments.seconds, arguments.distance) for user in users),
    )
    cpu_s = sum(server.cpu_times()[:2]) - start_cpu_s
    tiles = pd.DataFrame([record for user in users for record in user.records])
    pans, first_views = tiles[tiles["step"] == "pan"], tiles[tiles["step"] == "first view"]
    print("Seconds until the first view is sharp, for one user at a time:")
    print(first_views.groupby("units_per_px")["seconds"].max().round(2).to_string())
    print(pans.groupby("layer").agg(tiles=("kb", "size"), kb=("kb", "mean"), median_s=("seconds", "median")).round(3))
    durations_s = pans["seconds"]
    print(
        f"{len(pans):,} tiles while panning ({len(pans) / arguments.seconds:.0f} a second), "
        f"{(tiles['status'] != 200).sum()} errors\n"
        f"median {durations_s.median():.3f} s, 95% within {durations_s.quantile(0.95):.3f} s, "
        f"{(durations_s <= TARGET_TILE_S).mean():.1%} within {TARGET_TILE_S} s\n"
        f"page renders: median {np.median(render_durations_s):.2f} s, at most {max(render_durations_s):.2f} s\n"
        f"server: {1e3 * cpu_s / len(pans):.1f} CPU ms per tile, "
        f"{1e3 * cpu_s / arguments.seconds / len(users):.0f} per drag, both with the page renders, "
        f"{server.memory_info().rss / 1e6:.0f} MB; load average {psutil.getloadavg()[0]:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library")
    parser.add_argument("--dataset", help="The default is the dataset with the most cells.")
    parser.add_argument("--users", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--distance", type=float, default=300, help="The length of each drag, in CSS pixels.")
    parser.add_argument("--pixel-ratio", type=int, choices=[1, 2], default=1)
    arguments = parser.parse_args()
    source_library = Library(arguments.library)
    name = arguments.dataset or max(source_library.list_datasets(), key=lambda dataset: dataset.n_cells).id
    with open_linked_copy(source_library) as library:
        for user_index in range(arguments.users + 1):
            AccountStore(library).add_account(f"user{user_index}", "viewer", PASSWORD)
        with run_server(library) as url:
            asyncio.run(run_users(url, library.dataset(name), arguments))


if __name__ == "__main__":
    main()
