"""Grids of settings and seeds: running them, and comparing their results."""
