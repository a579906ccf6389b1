"""Measurements, kept in SQLite."""
