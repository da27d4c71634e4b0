"""Data sets on the Hugging Face Hub, named as owner/name@revision:config:split."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from parallel._internal import Channel
from zoo._data.read.files import has_data_suffix
from zoo._errors import InputError
from zoo._rate_limit import is_rate_limit, retried

_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?(?::([^:]*)(?::(.*))?)?")
_TIMEOUT = 10  # seconds
_AGREED: dict[str, str] = {}  # the commits of names, within `same_commits`


class Unreachable(InputError):
    """The Hub gave no answer, so what was cached may serve."""


class HubName(NamedTuple):
    repository: str
    revision: str | None
    config: str | None
    split: str

    def __str__(self) -> str:
        return f"{self.repository}{f'@{self.revision}' if self.revision else ''}:{self.config or ''}:{self.split}"


def hub_name(given: Any) -> HubName | None:
    """None for what looks like a local path, so that a typo in one does not download someone's data set."""
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    if not (match := _NAME.fullmatch(text)) or os.path.lexists(text):
        return None
    if text == match[1] and (os.path.isdir(text.partition("/")[0]) or has_data_suffix(text)):
        return None
    return HubName(match[1], match[2], match[3] or None, match[4] or "train")


@contextmanager
def same_commits(sources: Iterable[Any], channel: Channel) -> Iterator[None]:
    """Within it, a name means the same commit on every rank: that which the first rank to reach the Hub was told."""
    own = {}
    with channel.patiently():
        for name in filter(None, map(hub_name, sources if channel.size > 1 else ())):
            with suppress(Unreachable):
                own[str(name)] = find_commit(name)
    for each in reversed(channel.exchange(own)):
        _AGREED.update(each)
    try:
        yield
    finally:
        _AGREED.clear()


def find_commit(name: HubName) -> str:
    """One request with a time limit. `datasets` would retry for minutes where there is no network."""
    import huggingface_hub as hub

    if str(name) in _AGREED:
        return _AGREED[str(name)]
    missing = f"There is no file or folder {name.repository!r}"
    try:
        return str(retried(lambda: hub.dataset_info(name.repository, revision=name.revision, timeout=_TIMEOUT)).sha)
    except hub.errors.RevisionNotFoundError:
        raise InputError(f"{name.repository} on the Hub has no revision {name.revision!r}.") from None
    except Exception as error:  # the classes depend on the HTTP library behind the client's version
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, hub.errors.HFValidationError):
            raise InputError(
                f"{missing}, and the Hub offers no such data set. Check the spelling; for a private or gated one, "
                "accept its terms and run `hf auth login`."
            ) from None
        raise Unreachable(f"{missing}, and the Hub cannot be reached ({_reason(error)}). Check the network.") from None


def load(name: HubName, commit: str, streaming: bool) -> Any:
    """The split, as `datasets.load_dataset` gives it."""
    import datasets

    try:
        builder = retried(lambda: datasets.load_dataset_builder(name.repository, name.config, revision=commit))
        splits = [str(split) for split in builder.config.data_files]
        # Checked here, as datasets would download every split first.
        if not all(part.partition("[")[0].strip() in splits for part in name.split.split("+")):
            raise ValueError(f"it has the splits {', '.join(splits)}")
        if streaming:
            if name.split not in splits:
                raise ValueError("a stream takes one whole split")
            return builder.as_streaming_dataset(name.split)
        retried(builder.download_and_prepare)
        return builder.as_dataset(name.split)
    except Exception as error:
        if is_rate_limit(error):
            raise InputError(f"Cannot load {name}: the Hub has had too many requests. Try again later.") from error
        raise InputError(
            f"Cannot load {name} ({_reason(error)}). Name a config and a split as {name.repository}:CONFIG:SPLIT."
        ) from error


def _reason(error: BaseException) -> str:
    text = str(error.__cause__ or error).partition("Example of usage")[0]
    return " ".join(text.split())[:1000].rstrip(".") or type(error).__name__
