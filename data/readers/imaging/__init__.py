"""Readers that describe each vendor's images, outlines and transcripts as `ImagingSource`s. See `discovery`."""
