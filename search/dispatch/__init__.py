"""Tuning for many sizes: a portfolio of variants, and a selector that picks one for each call."""
