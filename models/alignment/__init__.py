"""The alignment of two platforms, on which spatial mapping, label transfer and gene imputation are built."""
