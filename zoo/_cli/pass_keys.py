"""Prompts that hide pass keys in filler text, and then ask for one (Mohtashami and Jaggi, arXiv:2305.16300)."""

import itertools
import random
import re
from collections.abc import Callable
from typing import NamedTuple

import zoo
from zoo._errors import InputError

ANSWER_TOKENS = 10  # a key, also where each digit is a token, and a few marks before it
NAMES = """
    apple bridge castle desert engine forest garden harbour island jacket kitchen lantern mirror needle orange piano
    queen rocket silver tiger umbrella violin window yellow anchor basket candle dragon eagle feather guitar hammer
""".split()  # noqa: SIM905
_OPENING = "The text below holds pass keys among sentences that do not matter. A question about them follows it."
_KEY = " The pass key for {name} is {key}. Keep it in mind."
_QUESTION = " That is the whole text.\n\nWhat is the pass key for {name}?"
_ANSWER = "The pass key for {name} is"
_FILLER = (
    " The road runs along the river.",
    " A light wind comes from the hills.",
    " The fields are quiet in the morning.",
    " Clouds drift over the town.",
    " People walk to the market and back.",
    " It rains a little, and then it stops.",
    " The days grow longer in spring.",
    " Nothing else happens for a while.",
)


class Trial(NamedTuple):
    prompt: list[int]
    key: str


def is_right(answer: str, key: str) -> bool:
    """Only the first number counts, so a list of all the keys is no answer."""
    return re.findall(r"\d+", answer)[:1] == [key]


class PassKeys:
    """A prompt is joined from the ids of its sentences, so its length is exact, and a long one is quick to make."""

    def __init__(self, tokenizer: zoo.Tokenizer, chat: bool, seed: int) -> None:
        self._tokenizer, self._chat, self._seed = tokenizer, chat, seed
        self._opening = _ids_up_to(self._with_question, _OPENING)
        self._filler = list(map(self._sentence, _FILLER))

    def trial(self, length: int, depth: float, keys: int, number: int) -> Trial:
        """The prompt leaves `ANSWER_TOKENS` of `length`. The key that it asks for follows `depth` of the filler."""
        rng = random.Random(f"{self._seed} {length} {depth} {keys} {number}")
        names, values = rng.sample(NAMES, keys), rng.sample(range(10_000, 100_000), keys)
        hidden = [self._sentence(_KEY.format(name=name, key=key)) for name, key in zip(names, values, strict=True)]
        question = _OPENING + _QUESTION.format(name=names[0])
        frame = _ids_up_to(lambda answer: self._with_question(question, answer), _ANSWER.format(name=names[0]))
        if frame[: len(self._opening)] != self._opening:
            raise InputError("The chat template writes a question in another way once it is answered. Omit --chat.")
        if (room := length - ANSWER_TOKENS - len(frame) - sum(map(len, hidden))) < 0:
            raise InputError(
                f"A length of {length} is too short: the question, {keys} key{'s' * (keys > 1)} and the answer take "
                f"about {length - room} tokens. Raise --lengths, or lower --keys."
            )
        filler, starts = list[int](), [room]
        while len(filler) < room:
            starts.append(len(filler))
            filler += rng.choice(self._filler)
        del filler[room:]
        places = [min(starts, key=lambda at: abs(at - depth * room)), *rng.choices(starts, k=keys - 1)]
        for at, ids in sorted(zip(places, hidden, strict=True), reverse=True):
            filler[at:at] = ids
        return Trial([*self._opening, *filler, *frame[len(self._opening) :]], str(values[0]))

    def _with_question(self, question: str, answer: str | None = None) -> list[int]:
        if not self._chat:
            return self._tokenizer.encode(question if answer is None else f"{question} {answer}")
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer or "None."}]
        return self._tokenizer.encode_chat(turns, generation_prompt=False)

    def _sentence(self, text: str) -> list[int]:
        """Its ids in the middle of a text. Many tokenizers give it others at the start of one."""
        before, both = (_ids_up_to(self._tokenizer.encode, "End." + x) for x in ("", text))
        return both[len(before) :]


def _ids_up_to(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Without what a tokenizer or a template adds after the text. That is where two ways to go on from it part."""
    pairs = zip(encode(f"{text}1"), encode(f"{text} A"), strict=False)
    return [a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
