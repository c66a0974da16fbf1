"""A memory-mapped store of transcripts, indexed by gene and by position."""
