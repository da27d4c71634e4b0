"""Checkpoints and tokenizers in the Hugging Face layout."""
