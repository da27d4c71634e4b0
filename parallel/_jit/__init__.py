"""Tracing a function and turning its graph into an executable."""
