"""Paths, files and units, which every layer uses."""
