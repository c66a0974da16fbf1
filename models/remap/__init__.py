"""REMAP: predict the tissue positions of dissociated cells (the query) from a spatial reference.

The modules form these layers, each of which imports only the earlier ones:

- `concurrency`: overlaps independent stages in threads.
- `inputs`: pairs query cells with reference cells, and loads and aligns their expression.
- `model`: the default method's tile classifier, and the records that all models return.
- `registration`: stitches the reference sections that overlap.
- `default_method` and `paper`: train a model by the default or by the published REMAP method.
- `pipeline`, `output` and `storage`: run a method on datasets and store the result. `memory` estimates its peak.

Throughout, `counts` are non-negative expression values on a linear scale, which need not be integers, and a `system`
is a coordinate system. docs/methods/remap.md describes the methods.
"""
