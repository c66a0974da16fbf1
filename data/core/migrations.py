"""Upgrade the records of results that earlier versions stored. The files on disk stay unchanged."""

from typing import Any

# Versions up to 0.3.0 did not store `provides`. Tasks that are not listed added only columns.
PROVIDES_UP_TO_0_3: dict[str, dict[str, Any]] = {
    "clusters": {"is_baseline": True, "label_column": "marker_cluster"},
    "denoise": {"is_model": True, "layer_prefix": "resolvi", "embeddings": {"X_resolvi": "latent"}},
    "export": {"is_download": True},
    "locate": {"is_model": True, "has_layout": True, "embeddings": {"remap_spatial": "positions"}},
    "niche-embedding": {"embeddings": {"niche_embedding_xy": "xy"}},
    "niches": {"embeddings": {"niches_loadings": "loadings"}},
    "selection-umap": {"embeddings": {"selection_umap_xy": "xy"}},
    "umap": {"is_baseline": True, "embeddings": {"X_umap": "xy"}},
}


def migrate_result_record(record: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `result.json` in the current form."""
    record = {"provides": PROVIDES_UP_TO_0_3.get(record["task"], {})} | record
    if record["task"] == "locate" and "mean_positions" not in record["arrays"]:  # the layout is the point estimate
        embeddings = {"remap_spatial": "positions", "remap_spatial_mean": "positions"}
        record["provides"] = record["provides"] | {"embeddings": embeddings}
    return record
