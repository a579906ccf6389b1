"""Schedules, their steps, recipes and spaces."""
