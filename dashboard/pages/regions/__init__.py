"""The Regions page: named regions of the tissue, and cell types and genes by their distance to a target."""
