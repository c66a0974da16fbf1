"""Spatial domains: regions of tissue with a common expression profile or cell type composition."""
