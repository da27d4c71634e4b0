"""New special tokens: in the tokenizer's files, and as rows of the embedding and the head."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers
import torch
from torch import Tensor

import parallel
from layers._core import Params, check_params
from parallel._internal import beside
from zoo._data.read.records import check_text
from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._errors import InputError
from zoo._models.model import Model
from zoo._parsing import parse_json

TABLES = "embed.weight", "head.weight"  # with a row for each token; a tied model lacks the second


def add_tokens(
    model: Model, params: Mapping[str, Tensor], tokenizer: Tokenizer, tokens: Sequence[str]
) -> tuple[Model, Params, Tokenizer]:
    """All three with new special tokens, whose ids follow the tokenizer's last.

    They take the model's spare rows first, and then it grows. Each starts, in the embedding and in the head, as the
    mean of the tokens that spelt it before. Add tokens before adapters, and leave those two weights unfrozen.

    >>> model = Model(preset("tiny", layers=1))
    >>> model, params, tokenizer = add_tokens(model, model.init(), Tokenizer.bytes(), ["<call>"])
    >>> tokenizer.encode("a<call>"), params["embed.weight"].shape
    ([97, 257], torch.Size([258, 128]))
    """
    if not isinstance(model, Model) or not isinstance(tokenizer, Tokenizer):
        raise TypeError("add_tokens takes a zoo.Model, its params, a zoo.Tokenizer and a list of strings.")
    check_params(model._module, params)
    longer = with_tokens(tokenizer, tokens)
    model = rebuilt(model, vocab_size=max(model.config.vocab_size, longer.vocab_size))
    vars(model._module)["_has_new_tokens"] = True  # so that adapters are saved with the tables
    return model, with_rows(params, tokenizer, tokens), longer


def rebuilt(model: Model, **changes: Any) -> Model:
    """The plain decoder, with other fields in its config."""
    if hasattr(model._module, "_needed") or any(name.endswith(".lora_a") for name in model.shapes):
        raise InputError("This model has patches or adapters, and would lose them. Start from the plain one.")
    return Model(dataclasses.replace(model.config, **changes), **model._options)


def with_tokens(tokenizer: Tokenizer, tokens: Sequence[str]) -> Tokenizer:
    _check_new(tokenizer, tokens)
    backend = tokenizers.Tokenizer.from_str(tokenizer._backend.to_str())
    # A tokenizer that reads the text of its special tokens as any other could never give these.
    special = not tokenizer._backend.encode_special_tokens
    flags = {"lstrip": False, "normalized": False, "rstrip": False, "single_word": False, "special": special}
    backend.add_tokens([tokenizers.AddedToken(token, **flags) for token in tokens])
    ids = {token: tokenizer.vocab_size + n for n, token in enumerate(tokens)}
    if any(backend.token_to_id(token) != n for token, n in ids.items()):
        raise InputError(f"The ids of {tokenizer} have gaps, so new ones would be taken already. Use its own tokens.")

    names = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
    files = {name: dict(parse_json(tokenizer._files[name])) for name in names if name in tokenizer._files}
    config = files.setdefault(names[0], {})
    if "added_tokens_decoder" in config:  # transformers then goes by this list alone
        declared = {str(n): {"content": token} | flags for token, n in ids.items()}
        config["added_tokens_decoder"] = (config["added_tokens_decoder"] or {}) | declared
    if special:
        key = (
            "extra" if isinstance(config.get("extra_special_tokens"), list) else "additional"
        )  # as transformers 5 or 4
        others = files.get(names[1], {})
        for each in (config, others) if f"{key}_special_tokens" in others else (config,):
            listed = each.get(f"{key}_special_tokens") or others.get(f"{key}_special_tokens") or []
            each[f"{key}_special_tokens"] = [*listed, *tokens]
    files.get(names[2], {}).update(ids)
    texts = {name: json.dumps(content, indent=2) for name, content in files.items()}
    texts["tokenizer.json"] = backend.to_str()
    return Tokenizer(tokenizer._files | {name: text.encode() for name, text in texts.items()}, tokenizer._origin)


def with_rows(params: Mapping[str, Tensor], old: Tokenizer, tokens: Sequence[str]) -> Params:
    """The tables with a row for each of `tokens`, after those of `old`. On a mesh, one table at a time is whole."""
    params, end = dict(params), old.vocab_size + len(tokens)
    for name in [name for name in TABLES if name in params]:
        whole = parallel.gather(params[name].detach())
        known = min(len(whole), old.vocab_size)
        table = torch.cat([whole, whole.new_zeros(max(end - len(whole), 0), whole.shape[1])])
        # A mean of other rows gives a logit that is the mean of theirs, so the new token is not suddenly likely.
        # A tokenizer may also have had more ids than the model had rows.
        texts = [old.decode([n]) for n in range(known, old.vocab_size)] + list(tokens)
        for n, ids in enumerate(old._ids(texts), known):
            pieces = [int(piece) for piece in ids if piece < known] or list(range(0, known, -(-known // 256)))
            table[n] = sum(whole[pieces].cpu().double()) / len(pieces)  # added in order, so any machine gets these bits
        params[name] = beside(table, params[name])
    return params


def _check_new(tokenizer: Tokenizer, tokens: Sequence[str]) -> None:
    # A set has another order in each process, and a dict's keys would be taken for the tokens.
    if not isinstance(tokens, list | tuple) or not tokens or not all(isinstance(token, str) for token in tokens):
        raise InputError(f"The new tokens must be a list of one or more strings, got {tokens!r}.")
    seen = set()
    for token in tokens:
        if not check_text(token, "A new token").strip():
            raise InputError(f"A new token needs more than white space, got {token!r}.")
        if token in seen:
            raise InputError(f"The new token {token!r} is given twice. Leave one out.")
        if (known := tokenizer._backend.token_to_id(token)) is not None:
            raise InputError(f"The tokenizer has {token!r} already, as id {known}. Leave it out of the new tokens.")
        seen.add(token)
