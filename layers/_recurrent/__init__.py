"""Linear recurrences along the sequence, and the mixers made of them."""
