"""A run hides old objects from Python's garbage collector, and leaves it as it was."""

import collections
import contextlib
import gc
import weakref

import pytest
import torch

import zoo
from tests.ranks import run_ranks


class Cycle:
    def __init__(self):
        self.itself, self.parts = self, [[] for _ in range(2000)]


def run(*callbacks, steps=3):
    state = zoo.TrainState.create({"w": torch.zeros(2)}, zoo.optim.sgd(0.5))
    zoo.train(lambda state, x: (state, {"loss": x}), state, [torch.ones(())] * steps, callbacks=callbacks)


def is_visited(obj):
    return any(x is obj for x in gc.get_objects())


def collections_visit_only_what_is_new_and_a_callbacks_garbage_stays_bounded():
    visited, kept, alive, most = [], collections.deque(maxlen=10), weakref.WeakSet(), []

    def watch(phase, info):
        if phase == "start" and info["generation"] == 2 and most:
            visited.append(len(gc.get_objects()))

    def litter(state, metrics):  # each cycle lives long enough to reach the oldest generation
        kept.append(Cycle())
        alive.add(kept[-1])
        most.append(len(alive))

    everything = len(gc.get_objects())
    gc.callbacks.append(watch)
    try:
        run(litter, steps=400)
    finally:
        gc.callbacks.remove(watch)
    assert len(visited) > 3 and max(visited) < min(everything, 150_000) and max(most) < 75


def a_run_leaves_the_collector_as_it_was(error):
    old, seen = [Cycle()], []
    gone = weakref.ref(old[0])

    def callback(state, metrics):
        seen.append(is_visited(old))
        old.clear()
        if error:
            raise error

    with pytest.raises(error) if error else contextlib.nullcontext():
        run(callback, steps=1)
    assert seen == [False] and is_visited(old) and gc.isenabled() and gc.get_threshold() == (700, 10, 10)
    gc.collect()
    assert gone() is None


def a_programs_own_choices_stand():
    old = []
    gc.disable()
    run(lambda *_: old.append(is_visited(old)), steps=1)
    assert old == [True] and not gc.isenabled()
    gc.enable()
    run(lambda *_: gc.freeze(), steps=1)
    assert not is_visited(old)
    new = []
    run()
    assert not is_visited(old) and is_visited(new)


def as_in_a_new_process():
    gc.unfreeze()
    gc.set_threshold(700, 10, 10)
    collections_visit_only_what_is_new_and_a_callbacks_garbage_stays_bounded()
    for error in (None, ZeroDivisionError, KeyboardInterrupt):
        a_run_leaves_the_collector_as_it_was(error)
    a_programs_own_choices_stand()


def test_the_collector():
    run_ranks(as_in_a_new_process, 1)  # pytest's own process has frozen its objects
