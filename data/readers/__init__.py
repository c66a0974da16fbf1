"""Readers that convert instrument output and other input files into an `ImportedDataset`.

The entry point is `pipeline.importer.read_dataset`. Each sub-package imports only those listed after it:
`pipeline`, `imaging`, `formats`, `detection`, `inference`, `tables`, `common`.
"""
