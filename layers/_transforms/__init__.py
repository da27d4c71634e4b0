"""Function transforms that compose with torch.func."""
