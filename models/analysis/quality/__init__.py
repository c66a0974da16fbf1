"""Quality control: suggested thresholds on cells, and outlying sections, fields and batches."""
