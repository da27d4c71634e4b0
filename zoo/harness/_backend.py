"""What lm-evaluation-harness asks of a model."""

import dataclasses
import itertools
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import lm_eval.models  # noqa: F401  (the harness registers its own back ends only while its registry is empty)
import torch
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from torch import Tensor, nn
from tqdm.auto import tqdm

import parallel
from zoo._data.read.records import Chat
from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._errors import InputError
from zoo._generation.cache import Cache
from zoo._generation.sampling import Sampling
from zoo._generation.spread import answers
from zoo._generation.stops import Stops
from zoo._generation.stream import Request
from zoo._models.decoder import Decoder
from zoo._models.model import Model, as_model
from zoo._models.score_head import no_language_head
from zoo._pretrained.load import load, load_tokenizer
from zoo._pretrained.source import find
from zoo._pretrained.stops import generation_stops
from zoo.harness._scores import score

_AUTO_REQUESTS, _AUTO_TOKENS = 64, 16384  # at a time, for batch_size="auto"; the second when scoring


@register_model("funczoo")
class LM(TemplateLM):
    """A model as lm-evaluation-harness wants it. Pass it to `lm_eval.simple_evaluate` as `model`.

    Args:
        mesh: shards scoring and generation.
        batch_size: requests at a time. "auto" takes 64, or fewer if they are long.
        max_length: a longer request loses its first tokens. By default `config.max_length`.
        seed: for tasks that sample.
        compile: the decode step, as for `zoo.generate`.
        add_bos_token: whether a text starts with the tokenizer's first token. By default as the tokenizer has it.

    >>> model = Model(preset("tiny"))
    >>> LM(model, model.init(), Tokenizer.bytes()).max_length
    1024
    """

    def __init__(
        self,
        model: Model | nn.Module,
        params: Mapping[str, Tensor],
        tokenizer: Tokenizer,
        mesh: Any = None,
        *,
        batch_size: int | Literal["auto"] = 8,
        max_length: int | None = None,
        seed: int = 0,
        compile: bool | Literal["trace"] = True,
        add_bos_token: bool | None = None,
    ) -> None:
        super().__init__()
        self._model, self._params = as_model(model), parallel.gather(dict(params))
        if isinstance(self._model._module, Decoder) and (labels := self._model.config.labels):
            raise no_language_head(f"This model is a classifier (labels={labels})")
        self._tokenizer, self._mesh, self._compile, self._seeds = tokenizer, mesh, compile, itertools.count(seed)
        self._device = next(iter(self._params.values())).device
        if max_length is None and not isinstance(self._model._module, Decoder):
            raise InputError("Your own module has no config to take the length of its context from. Pass max_length=.")
        if add_bos_token not in (None, True, False):
            raise InputError(f"add_bos_token must be True or False, got {add_bos_token!r}.")
        self._adds_bos, self._is_auto = add_bos_token, batch_size == "auto"
        self.batch_size = _AUTO_REQUESTS if batch_size == "auto" else batch_size
        self.max_length = self._model.config.max_length if max_length is None else max_length
        for name, value in (("batch_size", self.batch_size), ("max_length", self.max_length)):
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} must be a positive whole number, got {value!r}.")

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None) -> "LM":
        """For the harness's command line: `pretrained`, `revision`, `dtype`, `device` and the keywords above."""
        options = {name: value for name, value in (additional_config or {}).items() if value is not None} | arg_dict
        if "pretrained" not in options:
            raise InputError("Name a checkpoint, as in: --model_args pretrained=runs/a/final")
        name, revision = str(options.pop("pretrained")), options.pop("revision", None)
        given = str(options.pop("dtype", "float32"))
        dtype = getattr(torch, _stored_dtype(name, revision) if given == "auto" else given, None)
        if not isinstance(dtype, torch.dtype):
            raise InputError(f"dtype must be float32, bfloat16, float16 or auto, got {given}.")
        device = options.pop("device", None)
        if device in (None, "cuda:0"):  # the harness says cuda:0 unless it is told otherwise
            device = "cuda:0" if torch.cuda.is_available() else "cpu"
        if str(options.get("batch_size")).isdigit():
            options["batch_size"] = int(options["batch_size"])
        elif re.fullmatch(r"auto:\d+", str(options.get("batch_size"))):  # the number says how often to choose again
            options["batch_size"] = "auto"
        if unknown := options.keys() - {"batch_size", "max_length", "seed", "compile", "add_bos_token"}:
            raise InputError(
                f"The funczoo back end has no argument {', '.join(sorted(unknown))}. "
                "It takes pretrained, revision, dtype, device, batch_size, max_length, seed, compile and add_bos_token."
            )
        model, params = load(name, dtype=dtype, device=device, revision=revision)
        return cls(model, params, load_tokenizer(name, revision=revision), **options)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: dict[str, Any] | None = None) -> "LM":
        return cls.create_from_arg_obj(utils.simple_parse_args_string(arg_string), additional_config)

    @property
    def eot_token_id(self) -> int:
        return self._tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._bos is None else self._bos

    @property
    def _bos(self) -> int | None:
        first = self._tokenizer._named_tokens().get("bos_token")
        return self._tokenizer._backend.token_to_id(first) if first else None

    @property
    def tokenizer_name(self) -> str:
        return self._tokenizer._fingerprint

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template != "default":
            raise InputError(f"The funczoo back end applies only the default chat template, not {chat_template!r}.")
        return self._tokenizer._chat_templates().get("default") if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        chats = self._tokenizer._chat_format
        return (chats.prompt if add_generation_prompt else chats.continued)(Chat(chat_history), "A prompt")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # a chat template writes the first token itself
            is_there = string.startswith(self._tokenizer.decode([self.prefix_token_id]))
            add_special_tokens = self._adds_bos is not False and not is_there
        ids = self._tokenizer._ids([string], add_special_tokens)[0].tolist()
        is_missing = add_special_tokens and self._adds_bos and self._bos is not None and ids[:1] != [self._bos]
        return [self.prefix_token_id, *ids] if is_missing else ids

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        results: list[tuple[float, bool]] = []
        for batch in self._batches(requests, disable_tqdm):
            for _, context, rest in batch:
                if not context or not 0 < len(rest) <= self.max_length:
                    raise InputError(
                        f"Cannot score {len(rest)} tokens after {len(context)}: a request needs a context, and a "
                        f"continuation of 1 to max_length={self.max_length} tokens."
                    )
            pairs = [(_last(context, self.max_length + 1 - len(rest)), rest) for _, context, rest in batch]
            for (texts, _, _), result in zip(batch, score(self._model, self._params, pairs, self._mesh), strict=True):
                results.append(result)
                if texts is not None:
                    self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows: list[tuple[Any, ...]] = [
            (number, *utils.make_disjoint_window(window))
            for number, request in enumerate(requests)
            for window in utils.get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
            )
        ]
        scores = self._loglikelihood_tokens([(None, context, rest) for _, context, rest in windows], disable_tqdm)
        totals = [0.0] * len(requests)
        for (number, _, _), (log_probability, _) in zip(windows, scores, strict=True):
            totals[number] += log_probability
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        results, cache = [], Cache()  # it lives no longer than this call, so that scoring has the memory
        with tqdm(total=len(requests), desc="Generating", disable=disable_tqdm) as progress:
            for options, alike in itertools.groupby(requests, lambda request: request.args[1]):
                # Many at once keep the rows full, but the harness's cache should hear of results before the end.
                while prompts := [request.args[0] for request in itertools.islice(alike, 32 * self.batch_size)]:
                    for prompt, text in zip(prompts, self._continue(prompts, options, cache, progress), strict=True):
                        results.append(text)
                        self.cache_hook.add_partial("generate_until", (prompt, options), text)
        return results

    def _continue(self, prompts: list[str], given: dict[str, Any], cache: Cache, progress: Any) -> list[str]:
        options = dict(normalize_gen_kwargs(given))
        until = [text for text in options.pop("until") if text]
        most, samples = options.pop("max_gen_toks"), options.pop("do_sample")
        temperature, *cuts = (options.pop(name, None) for name in ("temperature", "top_k", "top_p", "min_p"))
        penalty = options.pop("repetition_penalty", 1.0)
        if unknown := [name for name, value in options.items() if (name, value) != ("num_beams", 1)]:
            raise InputError(f"The funczoo back end cannot generate with {', '.join(unknown)}. Leave that out.")
        if most >= self.max_length:
            raise InputError(f"{most} new tokens leave no room for a prompt within max_length={self.max_length}.")
        sampling = Sampling(1.0 if temperature is None else temperature, *cuts) if samples else Sampling()
        sampling = dataclasses.replace(sampling, repetition_penalty=penalty)
        stops = Stops(self._stop_ids(), until, self._tokenizer, in_prompt=False)
        request = Request(most, sampling, stops, next(self._seeds), self._compile, rows=self.batch_size)
        rows = [_last(self.tok_encode(text) or [self.prefix_token_id], self.max_length - most) for text in prompts]
        found = answers(self._model, self._params, rows, 1, request, cache, self._mesh, progress.update)
        texts = (self._tokenizer._backend.decode(ids, skip_special_tokens=True) for ids, _ in found)
        return [postprocess_generated_text(text, until, None) for text in texts]

    def _stop_ids(self) -> set[int]:
        own = generation_stops(self._model.config) if isinstance(self._model._module, Decoder) else []
        return {self.eot_token_id, *own}

    def _batches(self, requests: Sequence[Any], silent: bool) -> Iterator[Sequence[Any]]:
        with tqdm(total=len(requests), desc="Scoring", disable=silent) as progress:
            start = 0
            while batch := requests[start : start + self.batch_size]:
                if self._is_auto:
                    totals = itertools.accumulate(len(context) + len(rest) for _, context, rest in batch)
                    batch = batch[: max(sum(total <= _AUTO_TOKENS for total in totals), 1)]
                yield batch
                start += len(batch)
                progress.update(len(batch))


def _stored_dtype(name: str, revision: str | None) -> str:
    config = find(name, revision, "config.json").read_json("config.json")
    return str(config.get("dtype") or config.get("torch_dtype") or "float32")


def _last(ids: list[int], count: int) -> list[int]:
    if len(ids) > count:
        warnings.warn("Some requests are longer than max_length, and lose their first tokens.", stacklevel=1)
    return ids[-count:]
