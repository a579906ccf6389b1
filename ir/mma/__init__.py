"""Sums of products that a warp hands to its tensor cores."""
