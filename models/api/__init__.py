"""The public Python API of Nichelens. It runs the same tasks as the pages and the commands, in the same library.

Examples
--------
>>> from nichelens.models.api import Niches, Workspace
>>> tissue = Workspace("my-library").add(adata, "Cortex", section="sample", label="cell_type")
>>> tissue.denoise()
>>> niches = tissue.analyze(Niches(factors=4))
>>> denoised = tissue.to_anndata()
"""

from nichelens.data.core.dataset import Dataset
from nichelens.data.core.outputs import Output, array_field, info_field, table_field
from nichelens.data.core.provides import Provides
from nichelens.data.core.results import Result
from nichelens.data.export.pseudobulk import PseudobulkTables
from nichelens.data.runtime.errors import NichelensError
from nichelens.data.runtime.progress import Progress
from nichelens.data.simulation.atlas import simulate_atlas
from nichelens.models.api.atlas import Atlas
from nichelens.models.api.labels import Labels
from nichelens.models.api.task_tables import analyses, options
from nichelens.models.api.workspace import Workspace
from nichelens.models.demo import add_demo
from nichelens.models.framework.options import option, seed_option, selection_option
from nichelens.models.framework.task import Task, TaskInput
from nichelens.models.tasks.agreement import Agreement
from nichelens.models.tasks.annotate import Annotate
from nichelens.models.tasks.annotate_report import AnnotateReport
from nichelens.models.tasks.cellular_neighbourhoods import CellularNeighbourhoods
from nichelens.models.tasks.clusters import Clusters
from nichelens.models.tasks.colocalization import Colocalization
from nichelens.models.tasks.compare_abundance import CompareComposition, CompareMilo
from nichelens.models.tasks.compare_expression import CompareExpression
from nichelens.models.tasks.compare_ligand_receptor import CompareLigandReceptor
from nichelens.models.tasks.compare_overview import CompareOverview
from nichelens.models.tasks.compare_regions import CompareDistances, CompareDomains, CompareRegions, CompareWithin
from nichelens.models.tasks.compare_replicates import CompareReplicates
from nichelens.models.tasks.compare_spatial import CompareColocalization, CompareNeighbourhood, CompareNiches
from nichelens.models.tasks.denoise import Denoise
from nichelens.models.tasks.denoise_report import DenoiseReport
from nichelens.models.tasks.differential import Differential, Markers
from nichelens.models.tasks.distance_genes import DistanceGenes
from nichelens.models.tasks.distances import Distances
from nichelens.models.tasks.domains import Domains
from nichelens.models.tasks.dot_plot import DotPlot
from nichelens.models.tasks.enrichment import Enrichment
from nichelens.models.tasks.export_pseudobulk import ExportPseudobulk
from nichelens.models.tasks.gene_modules import GeneModules
from nichelens.models.tasks.impute import Impute
from nichelens.models.tasks.integrate import Integrate, IntegrationReport
from nichelens.models.tasks.latent_niches import NicheAbundance, NicheEmbedding
from nichelens.models.tasks.ligand_receptor import LigandReceptor, LocalLigandReceptor
from nichelens.models.tasks.line_profile import LineProfile
from nichelens.models.tasks.locate import Locate
from nichelens.models.tasks.locate_report import LocateReport
from nichelens.models.tasks.lvm_de import LvmDe
from nichelens.models.tasks.neighbourhood_composition import NeighbourhoodComposition
from nichelens.models.tasks.niches import Niches, Subpopulations
from nichelens.models.tasks.pseudotime import Pseudotime
from nichelens.models.tasks.qc import Qc
from nichelens.models.tasks.regions import Regions
from nichelens.models.tasks.umap import Umap

__all__ = [  # noqa: RUF022  (grouped by purpose)
    # Datasets and results
    "Atlas",
    "Labels",
    "NichelensError",
    "Result",
    "Workspace",
    "add_demo",
    "analyses",
    "options",
    "simulate_atlas",
    # Tasks, whose fields are their options
    "Agreement",
    "Annotate",
    "AnnotateReport",
    "CellularNeighbourhoods",
    "Clusters",
    "Colocalization",
    "CompareColocalization",
    "CompareComposition",
    "CompareDistances",
    "CompareDomains",
    "CompareExpression",
    "CompareLigandReceptor",
    "CompareMilo",
    "ExportPseudobulk",
    "PseudobulkTables",
    "CompareNeighbourhood",
    "CompareNiches",
    "CompareOverview",
    "CompareRegions",
    "CompareReplicates",
    "CompareWithin",
    "Denoise",
    "DenoiseReport",
    "Differential",
    "DistanceGenes",
    "Distances",
    "Domains",
    "DotPlot",
    "Enrichment",
    "GeneModules",
    "Impute",
    "Integrate",
    "IntegrationReport",
    "LigandReceptor",
    "LineProfile",
    "LocalLigandReceptor",
    "Locate",
    "LocateReport",
    "LvmDe",
    "Markers",
    "NeighbourhoodComposition",
    "NicheAbundance",
    "NicheEmbedding",
    "Niches",
    "Pseudotime",
    "Qc",
    "Regions",
    "Subpopulations",
    "Umap",
    # For packages that define tasks
    "Dataset",
    "Output",
    "Progress",
    "Provides",
    "Task",
    "TaskInput",
    "array_field",
    "info_field",
    "option",
    "seed_option",
    "selection_option",
    "table_field",
]
