"""The decoder, its presets, and models as pure functions."""
