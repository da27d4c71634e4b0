"""Meshes, collectives and everything that runs on them."""
