"""Pair and load the query and the reference, and derive the reference's neighbourhood covariance."""
