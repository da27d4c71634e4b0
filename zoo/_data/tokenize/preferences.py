"""Preference pairs as token ids: those that TRL's DPOTrainer gets.

The prompt is tokenized alone and with each answer, and ends where the three first differ. So no answer is tokenized
without its context, and a token that lies across the join belongs to the answers.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from zoo._data.read import limits
from zoo._data.read.preference_rows import EMPTY, NO_PROMPT
from zoo._data.read.records import Chat, Pair, Preference, Reading, Record
from zoo._data.tokenize.encoding import GROUP_RECORDS, GROUP_SIZE, Group, check_id
from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._errors import InputError

PARTS = 3  # a pair is stored as so many documents: the prompt, the chosen answer and the rejected one


class _Written(NamedTuple):
    where: str
    notes: list[str]
    texts: tuple[str, ...] = ()  # the prompt, and the prompt with each answer; none for a pair that is left out
    is_chat: bool = False


def encode_preferences(
    records: Iterable[Record], tokenizer: Tokenizer, vocab_size: int, reading: Reading
) -> Iterator[Group]:
    """Three lengths for each pair, or one of 0 with a note on why it is left out."""
    group: list[_Written] = []
    size = empty = 0
    for value, where, _ in records:
        if not isinstance(value, Preference):
            raise InputError(f"{where} is plain text, with no chosen and rejected answer. Leave it out of the data.")
        group.append(written := _written(value, where, tokenizer, reading == "lenient"))
        limits.check_empty(empty := 0 if written.texts else empty + 1, where)
        if max(map(len, written.texts), default=0) > limits.ANSWERED:
            raise InputError(f"{where} is over the limit of {limits.ANSWERED:,} characters for a pair. Shorten it.")
        if (size := size + sum(map(len, written.texts))) >= GROUP_SIZE or len(group) == GROUP_RECORDS:
            yield _encoded(group, tokenizer, vocab_size)
            group, size = [], 0
    if group:
        yield _encoded(group, tokenizer, vocab_size)


def _left_out(fault: str) -> str:
    return f"{fault}, so the pair is left out"


def _written(pair: Preference, where: str, tokenizer: Tokenizer, allow_dropped: bool) -> _Written:
    if not pair.sides:
        return _Written(where, [_left_out(pair.fault)])
    chosen, rejected = pair.sides
    if isinstance(chosen, Pair) and isinstance(rejected, Pair):
        texts = (chosen.prompt + answer for answer in ("", chosen.completion, rejected.completion))
        return _Written(where, list(pair.notes), tuple(texts))
    assert isinstance(chosen, Chat) and isinstance(rejected, Chat)
    return _written_chats([chosen, rejected], list(pair.notes), where, tokenizer, allow_dropped)


def _written_chats(chats: list[Chat], notes: list[str], where: str, tokenizer: Tokenizer, lenient: bool) -> _Written:
    from zoo._data.tokenize.chat.format import without_template  # jinja2 is slow to import
    from zoo._data.tokenize.chat.messages import conversation_of

    places = [f"{where}, with the {side} answer" for side in ("chosen", "rejected")]
    for chat, place in zip(chats, places, strict=True):
        last_asked, *answer = conversation_of(chat, place).messages[chat.prompt - len(chat.messages) - 1 :]
        if answer[0].role != "assistant":
            return _Written(where, [_left_out("what follows the prompt is not an answer of the assistant")])
        if not any(each.calls or each.reasoning or str(each.content).strip() for each in answer):
            return _Written(where, [_left_out(EMPTY)])
        if last_asked.role == "assistant":
            notes.append("the prompt ends with a message of the assistant, and each answer is a second one")
        if not all(each.trained for each in answer):
            notes.append("an answer has messages that are not the assistant's or have the weight 0, and they count too")
    form = tokenizer._chat_format
    if chats[0].template_optional and not form.templates.sources:
        (chosen, spans), (rejected, _) = (without_template(chat, where) for chat in chats)
        return _Written(where, notes, (chosen[: spans[-1][0]], chosen, rejected))
    written = [form.render(chat, place, lenient) for chat, place in zip(chats, places, strict=True)]
    notes += [note for each in written for note in each.notes]
    return _Written(where, notes, (form.before_answer(chats[0], where), *(each.text for each in written)), True)


def _encoded(group: list[_Written], tokenizer: Tokenizer, vocab_size: int) -> Group:
    # A template writes its own special tokens.
    of_chats = iter(tokenizer._ids([text for each in group if each.is_chat for text in each.texts]))
    of_texts = iter(tokenizer._encode_arrays([text for each in group if not each.is_chat for text in each.texts]))
    parts, notes, largest = list[np.ndarray](), list[tuple[str, str]](), (-1, "")
    for where, own, texts, is_chat in group:
        ids = list(itertools.islice(of_chats if is_chat else of_texts, len(texts)))
        if texts and not is_chat:
            ids = [each[tokenizer._once(each)] for each in ids]
            ids[1:] = (_ended(each, tokenizer.eos_id) for each in ids[1:])
        split, fault = _split(*ids) if texts else ([], "")
        if fault:
            own = [_left_out(fault)]
        elif is_chat and len(split[0]) < len(ids[0]) - 1:
            own = [*own, "the template writes the prompt otherwise before an answer than for generation"]
        parts += split or [np.zeros(0, "<u4")]
        notes += [(note, where) for note in dict.fromkeys(own)]
        if (top := max((int(each.max()) for each in split), default=-1)) > largest[0]:
            check_id(top, where, vocab_size)
            largest = top, where
    joined = np.concatenate(parts, dtype=np.dtype("<u4"), casting="unsafe")
    return Group(joined, None, np.array(list(map(len, parts)), "<i8"), largest, tuple(notes))


def _ended(ids: np.ndarray, end: int) -> np.ndarray:
    return ids if len(ids) and ids[-1] == end else np.append(ids.astype("<u4"), end)


def _split(prompt: np.ndarray, chosen: np.ndarray, rejected: np.ndarray) -> tuple[list[np.ndarray], str]:
    """The three parts, or else none and the reason."""
    if np.array_equal(chosen, rejected):
        return [], "the two answers are equal"
    most = min(map(len, (prompt, chosen, rejected)))
    differ = (prompt[:most] != chosen[:most]) | (prompt[:most] != rejected[:most])
    shared = int(differ.argmax()) if differ.any() else most
    if not shared:
        return [], NO_PROMPT
    if shared in (len(chosen), len(rejected)):
        return [], EMPTY
    return [prompt[:shared], chosen[shared:], rejected[shared:]], ""
