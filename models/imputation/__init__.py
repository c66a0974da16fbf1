"""Predict the genes that a panel lacks from a reference that measured them."""
