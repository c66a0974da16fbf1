"""The Annotate page: naming, merging, splitting and colouring the groups of a column."""
