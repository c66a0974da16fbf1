"""Save and load trained REMAP models as npz files, without pickle.

A model is a tree of dataclasses, lists and weight dictionaries. Each array is stored under the path of keys that leads
to it, such as `PositionModel/locator/tiles/centres`. The keys in the tables below are part of the library's format and
must never change.
"""

from dataclasses import fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from nichelens.data.store.atomic_io import translate_read_errors
from nichelens.models.alignment.features import FeatureScaler
from nichelens.models.alignment.states import ExpressionStates
from nichelens.models.remap.model.calibration import Calibration
from nichelens.models.remap.model.classifier import TileClassifier
from nichelens.models.remap.model.distance_embedding import DistanceEmbedding
from nichelens.models.remap.model.population_sites import PopulationSites
from nichelens.models.remap.model.positions import PositionEstimator
from nichelens.models.remap.model.prediction import MappingModel
from nichelens.models.remap.model.sites import PositionSampler
from nichelens.models.remap.model.state_matcher import StateMatcher
from nichelens.models.remap.model.tile_models import DistanceModel, PositionModel
from nichelens.models.remap.model.tiles import Tiles
from nichelens.models.remap.paper.envi import Envi
from nichelens.models.remap.paper.features import FeatureExtractor
from nichelens.models.remap.paper.location import LocationModel
from nichelens.models.remap.paper.pair_distance import PairDistanceModel

MODEL_KEYS: dict[type, str] = {
    PositionModel: "PositionModel",
    DistanceModel: "DistanceModel",
    LocationModel: "LocationModel",
    PairDistanceModel: "PairModel",
}
_TILE_MODEL_KEYS = {
    "states": "states",
    "thinning_rates": "rates",
    "classifier": "locator",
    "matcher": "matcher",
    "populations": "populations",
}
# For each class, the stored key of each field.
FIELD_KEYS: dict[type, dict[str, str]] = {
    PositionModel: _TILE_MODEL_KEYS | {"estimator": "positioner", "sampler": "sites"},
    DistanceModel: _TILE_MODEL_KEYS | {"embedding": "embedder", "sampler": "sites"},
    LocationModel: {
        "states": "states",
        "feature_extractor": "inputs",
        "location_networks": "location_networks",
        "covariance_networks": "covariance_networks",
        "centre": "centre",
        "extent": "extent",
    },
    PairDistanceModel: {
        "states": "states",
        "feature_extractor": "inputs",
        "encoder": "encoder",
        "head": "head",
        "max_distance": "longest",
        "n_axes": "n_axes",
    },
    ExpressionStates: {
        "means": "means",
        "proportions": "shares",
        "library_sizes": "library_sizes",
        "signal_fractions": "signal_fractions",
    },
    StateMatcher: {"state_tiles": "state_tiles", "niche_states": "niche_states", "niche_tiles": "niche_tiles"},
    PopulationSites: {
        "state_indices": "states",
        "state_populations": "state_populations",
        "tile_probabilities": "tile_probabilities",
        "centroids": "centroids",
        "radii": "radii",
    },
    FeatureScaler: {"target_sum": "depth", "mean": "mean", "scale": "spread"},
    Tiles: {"centres": "centres", "coordinate_system_indices": "frame", "spacing": "spacing"},
    Calibration: {"tile_covariance": "tile_covariance", "weights": "weights"},
    TileClassifier: {"tiles": "tiles", "scaler": "scaler", "network_weights": "networks", "calibration": "calibration"},
    PositionEstimator: {
        "tiles": "tiles",
        "landmark_means": "landmark_means",
        "landmarks": "landmarks",
        "tile_landmark_distances": "tile_to_landmark",
        "error_coefficients": "error_law",
    },
    PositionSampler: {"positions": "positions", "cell_counts": "counts", "cell_spacing": "gap"},
    DistanceEmbedding: {"tiles": "tiles", "axes": "axes"},
    FeatureExtractor: {
        "gene_mean": "gene_mean",
        "gene_std": "gene_spread",
        "reference_sample": "anchors",
        "envi": "envi",
        "covariance_mean": "covariance_mean",
        "covariance_std": "covariance_spread",
    },
    Envi: {
        "scaler": "scaler",
        "encoder": "encoder",
        "decoder": "decoder",
        "sqrt_mean": "root_mean",
        "sqrt_axes": "root_axes",
        "covariance_axes": "covariance_axes",
    },
}


def get_model_file_name(pairing_index: int) -> str:
    return f"model{pairing_index}.npz"


def save_model(model: MappingModel, path: Path) -> None:
    np.savez(path, allow_pickle=False, **_flatten_value(model, MODEL_KEYS[type(model)]))


def load_model(result_directory: Path, pairing_index: int) -> MappingModel:
    """Load the model of one pairing from the directory of a `locate` result."""
    path = result_directory / get_model_file_name(pairing_index)
    tree: dict[str, Any] = {}
    with translate_read_errors(path), np.load(path, allow_pickle=False) as npz_file:
        for key_path in npz_file.files:
            *parent_keys, leaf_key = key_path.split("/")
            node = tree
            for key in parent_keys:
                node = node.setdefault(key, {})
            node[leaf_key] = npz_file[key_path]
    ((model_key, model_tree),) = tree.items()
    model_classes = {key: model_class for model_class, key in MODEL_KEYS.items()}
    return _decode_value(model_classes[model_key], model_tree)


def _flatten_value(value: Any, key_path: str) -> dict[str, np.ndarray]:
    """Return all arrays below `value` by their key paths, which start with `key_path`."""
    if value is None:
        return {}
    if is_dataclass(value):
        value = {FIELD_KEYS[type(value)][field.name]: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {key_path: np.asarray(value)}
    arrays: dict[str, np.ndarray] = {}
    for key, child in value.items():
        arrays |= _flatten_value(child, f"{key_path}/{key}")
    return arrays


def _decode_value(value_type: Any, node: Any) -> Any:
    """Convert `node`, an array or a nested dictionary of arrays, to the annotated `value_type`."""
    if isinstance(value_type, UnionType):  # an optional field, which has no key if it is None
        return None if node is None else _decode_value(get_args(value_type)[0], node)
    if isinstance(value_type, type) and is_dataclass(value_type):
        keys, annotations = FIELD_KEYS[value_type], get_type_hints(value_type)
        return value_type(**{name: _decode_value(annotations[name], node.get(key)) for name, key in keys.items()})
    if get_origin(value_type) is list:
        return [_decode_value(get_args(value_type)[0], child) for child in node.values()]
    return value_type(node) if value_type in (int, float) else node
