"""Recorded timings as files, and searches replayed on them."""
