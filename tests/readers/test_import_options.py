"""Tests of the stored form of import options."""

import json

from nichelens.data.readers.common.import_options import ImportOptions

# The options of an import job, with every stored key.
STORED_OPTIONS = """{"sheet": "samples.csv", "cells": null, "section": "", "replicate": "animal", "condition": null,
"label": "cell_type", "part": "all", "modality": "rna", "matrix": "layers/counts", "values": "counts",
"genes_in": "rows",
"symbols": null, "keep_controls": true, "positions": null, "xy": ["x", "y"], "um_per_unit": 0.5, "y_down": false,
"registered": null, "bin_size": 20, "categorical": ["fov"], "numeric": [], "missing_label": [], "real_label": [],
"ids": null, "expression": ["CD*"], "metadata": [], "ignore": [], "absent_genes": "zero", "measured_genes": [],
"split_sections": false, "keep_off_tissue": false}"""


def test_stored_options_round_trip_with_identical_keys():
    options = ImportOptions.from_dict(json.loads(STORED_OPTIONS))
    assert (options.xy, options.section, options.bin_size) == (("x", "y"), "", 20)
    assert json.dumps(options.to_dict()) == json.dumps(json.loads(STORED_OPTIONS))


def test_missing_keys_get_defaults():
    assert ImportOptions.from_dict({"label": "cluster", "xy": []}) == ImportOptions(label="cluster")
