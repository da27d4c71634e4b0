"""The loss head: cross-entropy, divergence and entropy from hidden states, without ever holding all the logits."""
