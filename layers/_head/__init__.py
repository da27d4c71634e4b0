"""The loss head: cross-entropy from hidden states, without ever holding all the logits."""
