"""Masks as data over global positions."""
