"""What some families have in place of the usual parts of a decoder."""
