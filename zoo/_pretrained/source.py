"""Where the files of a checkpoint come from: a folder, the Hugging Face Hub, or the Hub's cache."""

import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from zoo._data.tokenize.tokenizer import TOKENIZER_FILES, Tokenizer
from zoo._errors import InputError, warn
from zoo._parsing import load_json
from zoo._pretrained.mistaken import from_scratch, what_it_holds
from zoo._rate_limit import is_rate_limit, retried

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_HUB_TIMEOUT = 10  # seconds


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    files: frozenset[str]
    folder: Path  # from the Hub, it holds only the files that were fetched
    commit: str | None = None  # set if files can be downloaded
    advice: str = "Copy or download the checkpoint again."  # for a missing file

    def fetch(self, file: str) -> Path:
        if file not in self.files:
            raise InputError(f"{self.name} has no {file}. {self.advice}")
        return _download(self.name, file, self.commit) if self.commit else self.folder / file

    def read_json(self, file: str) -> dict[str, Any]:
        return read_json(self.fetch(file))

    def read_tokenizer(self) -> Tokenizer:
        for file in sorted(self.files):
            if any(fnmatchcase(file, pattern) for pattern in TOKENIZER_FILES):
                self.fetch(file)
        return Tokenizer._from_folder(self.folder, self.name)


def find(name: str | os.PathLike[str], revision: str | None, needed: str) -> Source:
    """The folder or else the Hub repository called `name`, which must hold the file `needed`."""
    if not isinstance(name, str | os.PathLike) or name == "":
        raise InputError(f'Name a folder or a model on the Hub, such as "HuggingFaceTB/SmolLM2-135M"; got {name!r}.')
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        if revision is not None:
            raise InputError(f"{name} is a folder, which has no revisions. Leave out revision={revision!r}.")
        source = Source(str(name), _list(path), path)
        if needed not in source.files:
            if found := what_it_holds(str(name), source.files, path, needed):
                raise InputError(found)
            inside = sorted(str(file.parent) for file in path.glob(f"*/{needed}"))
            advice = f"Did you mean {inside[0]}?" if inside else f"Name a checkpoint's folder that holds {needed}."
            raise InputError(f"There is no {needed} in {name}. {advice}")
        return source
    if path.exists():
        scratch = f" {from_scratch(str(name), ())}" * (path.name == "config.json")
        raise InputError(f"{name} is a file. Name the folder that holds the checkpoint.{scratch}")
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(name):
        raise InputError(f'There is no folder {name}. Check the path, or give a Hub name such as "owner/model".')
    return _find_on_hub(name, revision, needed)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = load_json(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON ({error}). Repair it or fetch it again.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object. Repair it or fetch it again.")
    return content


def _list(folder: Path) -> frozenset[str]:
    return frozenset(path.relative_to(folder).as_posix() for depth in ("*", "*/*") for path in folder.glob(depth))


def _find_on_hub(name: str, revision: str | None, needed: str) -> Source:
    import huggingface_hub as hub

    # One request with a time limit. A download would retry for minutes where there is no network.
    try:
        info = retried(lambda: hub.model_info(name, revision=revision, timeout=_HUB_TIMEOUT))
    except hub.errors.HFValidationError as error:
        raise InputError(f"{name} is neither a folder nor a valid name on the Hub: {error}") from None
    except Exception as error:  # the classes depend on the HTTP library behind the client's version
        cached = hub.try_to_load_from_cache(name, needed, revision=revision)
        if not isinstance(cached, str):
            at = f" at revision {revision!r}" if revision else ""
            raise InputError(f"Cannot find {name}{at}: it is not a folder or in the cache. {_why(error)}") from None
        folder = Path(cached).parent
        busy = is_rate_limit(error) or getattr(getattr(error, "response", None), "status_code", 0) >= 500
        if busy and folder.name != revision:
            warn(f"The Hub did not say which commit of {name} is the newest. Taking {folder.name} from the cache.")
        return Source(name, _list(folder), folder, advice=f"Only its cached files were searched. {_why(error)}")
    files = frozenset(file.rfilename for file in info.siblings or ())
    if needed not in files:
        found = what_it_holds(name, files, None, needed)
        raise InputError(found or f"{name} on the Hub has no {needed}. Choose a repository that holds one.")
    # A download by branch name tells the cache where the branch points, for use offline. All others go by commit, so
    # that they belong together even if the branch moves meanwhile.
    _download(name, needed, revision)
    return Source(name, files, _download(name, needed, info.sha).parent, info.sha, "The repository is incomplete.")


def _download(name: str, file: str, revision: str | None) -> Path:
    import huggingface_hub as hub

    try:
        return Path(retried(lambda: hub.hf_hub_download(name, file, revision=revision)))
    except Exception as error:
        raise InputError(f"Cannot download {file} of {name}. {_why(error)}") from error


def _why(error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set; unset it to download."
    if isinstance(error, errors.GatedRepoError):
        return "The model is gated: accept its terms on the Hub, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return "The model has no such revision. Give one of its branches, tags or commits."
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        return "The Hub does not offer it. Check the spelling; for a private model, run `hf auth login`."
    if is_rate_limit(error):
        return "The Hub has had too many requests. Try again later; `hf auth login` raises the limit."
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        return _why(error.__cause__)
    reason = str(error).strip().partition("\n")[0]
    return f"The request to the Hub failed ({type(error).__name__}: {reason}). Check the network and try again."
