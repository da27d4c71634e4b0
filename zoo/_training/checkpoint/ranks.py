"""Run file operations on several ranks. A failure is raised on all of them, so none hangs in a collective."""

from collections.abc import Callable
from typing import Any

from parallel._internal import Channel
from zoo._errors import InputError


class Damaged(InputError):
    """A checkpoint's files are not as they were written."""


def on_all_ranks(channel: Channel, work: Callable[[], Any]) -> list[Any]:
    """Each rank's JSON result of `work`, which may take any time. If it fails on any rank, it fails on all."""
    failure = None
    with channel.patiently():
        try:
            result = work()
        except (InputError, OSError) as error:
            failure = error
    if failure is not None:
        channel.exchange({"error": str(failure), "damaged": isinstance(failure, Damaged)})
        raise failure
    answers = channel.exchange({"result": result})
    for answer in answers:
        if "error" in answer:
            raise (Damaged if answer["damaged"] else InputError)(answer["error"])
    return [answer["result"] for answer in answers]


def on_rank_zero(channel: Channel, work: Callable[[], Any]) -> Any:
    """Rank 0 runs `work`, and all get its JSON result or its failure."""
    return on_all_ranks(channel, work if channel.rank == 0 else lambda: None)[0]
