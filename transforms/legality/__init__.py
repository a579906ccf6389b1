"""Dependence analysis: whether a step keeps what a kernel computes."""
