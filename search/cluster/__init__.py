"""A search on a Dask cluster."""
