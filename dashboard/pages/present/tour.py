"""The demo's story, which presents the simulated findings and thereby introduces the pages."""

from nichelens.dashboard.framework.url_state import DEFAULTS_PARAMETER, QueryValue, UrlState
from nichelens.dashboard.shell.slides import compute_tour_id
from nichelens.data.core.dataset import Dataset
from nichelens.data.library import Library
from nichelens.data.stories import Pin, Story, StoryStore
from nichelens.models.demo import DISSOCIATED_DATASET_NAME

TOUR_TITLE = "Tour: lesions in a simulated cortex"


def add_tour(spatial_dataset: Dataset) -> Story:
    """Return the tour of the demo's spatial dataset, and store it unless it exists, so that edits to it persist."""
    store, story_id = StoryStore(Library.from_dataset(spatial_dataset)), compute_tour_id(spatial_dataset.id)
    return store.find_story(story_id) or store.save_story(Story(TOUR_TITLE, _build_pins(spatial_dataset), story_id))


def _build_pins(spatial_dataset: Dataset) -> list[Pin]:
    """Return pins whose URLs name no results, so that they show the latest fits."""

    dissociated_id = spatial_dataset.library.dataset(DISSOCIATED_DATASET_NAME).id

    def build_pin(title: str, note: str, page: str, **query: QueryValue) -> Pin:
        query = {"dataset": spatial_dataset.id, DEFAULTS_PARAMETER: "denoised"} | query
        return Pin(title, str(UrlState(page, {}).with_changes(query)), note)

    return [
        build_pin(
            "Twelve simulated animals, three conditions",
            "Every view in a story is interactive: scroll to zoom, draw a lasso, or click the legend. "
            "The arrow keys go to the next and the previous slide.",
            "explore",
        ),
        build_pin(
            "resolVI corrects misassigned transcripts",
            "Cldn5 marks vascular cells, but segmentation assigns some of its transcripts to their neighbours. "
            "Once the fit is done, corrected counts are on the left and raw counts on the right.",
            "explore",
            layer="corrected",
            colour="gene",
            gene="Cldn5",
            section="Chronic 2",
            beside="raw",
        ),
        build_pin(
            "Differences between conditions, tested across animals",
            "Each test treats animals as the replicates, not cells. Click a finding to see one point per animal.",
            "compare",
        ),
        build_pin(
            "Microglia colocalize with T cells",
            "In lesions, microglia have fewer neurons among their neighbours, and more T cells and other microglia.",
            "colocalization",
            tab="surroundings",
            a="Microglia",
        ),
        build_pin(
            "The lesion is a distinct niche",
            "NMF of the cell types in three rings around each cell finds the cortical layers and the lesion.",
            "niches",
        ),
        build_pin(
            "Microglia change their expression in lesions",
            "Pseudobulk differential expression: Spp1, Lpl and Cst7 are upregulated, and P2ry12 and Tmem119 are "
            "downregulated.",
            "compare",
            tab="expression",
            expressed_in="Microglia",
        ),
        build_pin(
            "Spp1 and Cd44 are co-expressed at the lesion's rim",
            "Lesion microglia express the ligand next to reactive astrocytes, which express its receptor.",
            "genes",
            tab="signals",
            pair="Spp1:Cd44",
        ),
        build_pin(
            "Integration mixes the libraries and retains the lesion",
            "Each animal's dissociated cells are a library with its own batch effect (upper row). After integration "
            "they overlap, and only the lesions' microglia and astrocytes stay apart (lower row).",
            "train",
            dataset=dissociated_id,
            tab="integrate",
            integration="on",
        ),
        build_pin(
            "REMAP places dissociated cells in the tissue",
            "Gpnmb was measured only in dissociated cells. Mapped onto their own section, they show it in the lesions. "
            "Click a cell to see its other probable positions.",
            "explore",
            dataset=dissociated_id,
            integration="on",
            colour="gene",
            gene="Gpnmb",
            section="Chronic 2",
            beside="reference",
        ),
        build_pin(
            "Dissociated cells label the tissue",
            "Their cell types were transferred to the imaged cells, each with a probability. The report compares them "
            "with the tissue's own labels.",
            "train",
            tab="annotate",
        ),
        build_pin(
            "Imputation adds genes that the panel lacks",
            "Gpnmb is predicted for every imaged cell from the dissociated cells. It is marked as imputed, with its "
            "expected reliability, and never enters a test.",
            "explore",
            colour="gene",
            gene="Gpnmb",
            section="Chronic 2",
        ),
    ]
