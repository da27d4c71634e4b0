"""Stateless layers, and the functions that initialise and run them."""
