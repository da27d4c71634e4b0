"""What the training loop needs of all kinds of batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from parallel import Buckets
from zoo._data.tokenize.corpus import Corpus
from zoo._data.tokenize.streams import Stream, sample_of
from zoo._models.batch import Batch

READING = "the version of the reading of records"


class Batches:
    """A sequence of `Batch`, each [rows, length]. `batches[n]` depends on the data, options, seed and n alone."""

    _sources: Sequence[Corpus | Stream] = ()
    _versions: Sequence[str] = ()  # for each stream, a hash of its files' sizes or of its commit
    _example: str | None = None  # a chat or a pair, with its targets marked
    _is_released = False  # whether the records were read as version 0.1 did
    _as_released: Callable[[], "Batches"] | None = None  # reads them so, for a run that it began

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_as_released"}  # a copy needs only the tokens

    def __len__(self) -> int:
        """TypeError if the batches never end, or come from a stream."""
        raise NotImplementedError

    def __getitem__(self, step: int) -> Batch:
        raise NotImplementedError

    def __bool__(self) -> bool:
        return True  # never empty, and an endless one has no length to ask

    def __iter__(self) -> Iterator[Batch]:
        return self._from(0)

    @property
    def _has_answers(self) -> bool:
        """Whether any source holds chats or pairs."""
        return any(sample_of(source).has_answers for source in self._sources)

    def _identity(self) -> dict[str, Any]:
        """All that decides which tokens form step n, as JSON values named as in messages."""
        raise NotImplementedError

    def _run_identity(self) -> dict[str, Any]:
        """What a run stores. A stream's hash covers only its start, so the reading is named too."""
        return self._identity() | ({} if self._is_released else {READING: 2})

    def _place(self, step: int) -> Any:
        """The JSON value that a checkpoint stores after `step` steps, for `_from`. None if `step` alone is enough.

        It is remembered for the last few hundred steps. For any other, a stream is read again.
        """
        return None

    def _from(self, step: int, place: Any = None) -> Iterator[Batch]:
        """The batches from `step` on. With `place`, from `_place(step)`, a stream need not be read from its start."""
        raise NotImplementedError


def identity(
    sources: Sequence[str], shares: Sequence[float], phases: Mapping[int, Buckets], seed: int, packed: bool
) -> dict[str, Any]:
    """Options at their defaults are left out. Do the same for a new option, or old runs will not resume."""
    schedule = ",".join(f"{step}:{buckets.lengths[-1]}" for step, buckets in phases.items())
    options = {
        "the mixture": len(sources) > 1 and list(shares),
        "the context's schedule": len(phases) > 1 and schedule,
        "packing": not packed and "off",
    }
    return {
        "the data": " with ".join(sources),
        "the data's seed": seed,
        "the number of tokens a step": phases[0].tokens_per_step,
        "the list of row lengths": sorted({length for buckets in phases.values() for length in buckets.lengths}),
    } | {name: value for name, value in options.items() if value}
