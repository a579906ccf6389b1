"""Rewrites that take the rarer features of loopy out of a kernel, so that steps and the generator never meet them."""
