"""Stores for the images, cell outlines and transcripts that are attached to a dataset."""
