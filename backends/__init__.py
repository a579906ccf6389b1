"""Devices, code generation and the runtimes."""
