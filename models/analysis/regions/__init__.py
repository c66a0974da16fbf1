"""Outlines of regions, distances of cells to them, and profiles along those distances."""
