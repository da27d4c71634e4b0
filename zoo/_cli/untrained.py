"""A base model may never have seen the token that ends an answer. With a frozen head it then cannot learn to stop."""

import torch

import parallel
import zoo
from zoo._pretrained.vocabulary import TABLES

# Rows of tokens that pretraining never saw all get the same updates, and end up almost equal. Trained rows are some
# 70% of their length from the nearest other, and SmolLM2's unseen ones 2%.
_ALIKE = 0.05
_ROWS = 4096  # at a time, so that no second table is made


def untrained_end_notice(state: zoo.TrainState, tokenizer: zoo.Tokenizer) -> str | None:
    """Every rank must call it."""
    name = next(name for name in reversed(TABLES) if name in state.params)
    if name not in state.frozen:
        return None
    head = parallel.gather(state.params[name])
    for end in (end for end in tokenizer._turn_end_ids() if end < len(head)):
        row = head[end].float()
        distances = torch.cat([(rows.float() - row).norm(dim=1) for rows in head.split(_ROWS)])
        if (distances <= _ALIKE * row.norm()).sum() > 1:
            return (
                f"warning: {tokenizer.decode([end])} ends each answer, but the model seems never to have been trained "
                f"on it: its row of {name} is almost another token's. With that frozen, the model is unlikely to "
                f"learn to stop. Train it too (with --lora-rank, add --unfreeze {name}), or tune an instruct model."
            )
    return None
