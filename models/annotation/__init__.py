"""Label transfer from a labelled reference to a query, on top of their alignment."""
