"""Responses stay small with hundreds of cell types and sections and many datasets, and all content stays reachable."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from nichelens.dashboard.components.builder import build_components
from nichelens.dashboard.framework.cards import TableSpec
from nichelens.dashboard.framework.elements import Container
from nichelens.dashboard.framework.result_service import ResultService
from nichelens.dashboard.framework.url_state import UrlState
from nichelens.dashboard.pages.datasets.library_tab import CARDS_PER_PAGE
from nichelens.dashboard.style import truncate_text
from nichelens.data.library import Library
from tests.builders import build_imported_dataset
from tests.forms.helpers import create_context, get_row_data, render_url
from tests.server.clients import create_client, get_page_text

N_CELLS, N_GENES, N_TYPES, N_SECTIONS = 3600, 600, 300, 100
MAX_RESPONSE_BYTES, MAX_COMPONENTS = 500_000, 1000


@pytest.fixture(scope="module")
def atlas_library(tmp_path_factory):
    rng, cells = np.random.default_rng(0), np.arange(N_CELLS)
    sections = rng.permutation(cells % N_SECTIONS)
    codes = {"cell_type": cells % N_TYPES, "section": sections, "animal": sections % 6, "condition": sections % 2}
    columns = {name: pd.Categorical([f"{name} {code}" for code in values]) for name, values in codes.items()}
    rates = np.where(np.arange(N_GENES) % N_TYPES == codes["cell_type"][:, None], 5, 0.05)
    counts, positions = sparse.csr_array(rng.poisson(rates)), rng.uniform(0, 100, (N_CELLS, 2))
    roles = {"label": "cell_type", "section": "section", "replicate": "animal", "condition": "condition"}
    library = Library(tmp_path_factory.mktemp("library"))
    for name in "atlas", "reference":
        library.add_dataset(build_imported_dataset(counts, positions, columns, **roles), name)
    return library


@pytest.mark.parametrize(
    "url",
    [
        "datasets?tab=qc",
        "explore?beside=none",
        "annotate",
        "colocalization",
        "colocalization?tab=surroundings",
        "colocalization?tab=agreement",
        "niches?tab=neighbourhoods",
        "niches?tab=profile",
        "genes?tab=markers",
        "compare?tab=composition",
    ],
)
def test_response_is_small_with_many_types_and_sections(atlas_library, url):
    if url != "annotate":  # it would only add a UMAP
        render_url(atlas_library, (url_state := UrlState.from_url(url)).page, **url_state.query)
    with patch.object(ResultService, "submit_job", return_value=None):
        text = get_page_text(create_client(atlas_library), url)
    assert '"type": "map"' in text or '"type": "graph"' in text
    assert len(text) < MAX_RESPONSE_BYTES
    assert text.count('"namespace"') < MAX_COMPONENTS


def test_every_dataset_is_on_one_page_of_cards_and_can_be_found(library):
    imported = build_imported_dataset(np.ones((4, 2), int))
    card_ids = [f"card-{library.add_dataset(imported, f'Study {index}').id}" for index in range(CARDS_PER_PAGE + 2)]

    def list_cards(**query):
        containers = render_url(library, "datasets", **query).find_elements(Container)
        return [container.id for container in containers if container.id in card_ids]

    assert list_cards() == card_ids[:1:-1]
    assert list_cards(**{"from": CARDS_PER_PAGE}) == card_ids[1::-1]
    assert list_cards(find="study 0") == card_ids[:1]


def test_more_rows_are_sent_on_request(library):
    table, row_counts, query = TableSpec("genes", "Genes", pd.DataFrame({"rank": np.arange(600)})), [], {}
    for _ in range(2):
        header, grid, *_ = build_components(table, create_context(library, "genes", **query)).children
        row_counts.append((len(get_row_data(grid)), "More rows" in str(header)))
        query = {"rows-genes": 2500}
    assert row_counts == [(500, True), (600, False)]


def test_truncated_subtypes_remain_distinct():
    assert [truncate_text(f"Glutamatergic {suffix}", 10) for suffix in ("7", "112", "a")] == [
        "Glutamat…7",
        "Glutam…112",
        "Glutamate…",
    ]


def test_title_of_the_marker_plot_states_how_many_types_it_shows(atlas_library):
    assert render_url(atlas_library, "genes", tab="markers").figures["dots"].title == "Top markers of 36 of 300 types"
