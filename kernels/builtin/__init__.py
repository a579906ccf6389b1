"""The library's kernels and their recipes."""
