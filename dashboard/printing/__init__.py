"""Lay out plotly figures and maps at a physical size, and write them as PDF, SVG or PNG without a browser."""
