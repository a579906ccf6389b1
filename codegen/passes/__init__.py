"""Rewrites of a kernel or its loop nest, before any code is written."""
