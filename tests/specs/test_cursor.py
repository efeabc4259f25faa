"""The cursor against a model of what the docs say, under any sequence of moves."""

import copy
import json
import pickle

import pytest
from hypothesis import settings, strategies
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import Counter, spec_of

from loaderspec import DataError, Loader
from loaderspec.datasets import bucketed, stream, weighted
from loaderspec.specs._runtime import cursor_of

BATCH, EPOCHS = 4, 12
SPECS = {
    "short last batch": lambda: spec_of(range(10)),
    "drop_last": lambda: spec_of(range(14), drop_last=True),
    "token budget": lambda: bucketed.spec(range(9), lengths=[1, 2, 3] * 3, max_tokens=6),
    "weighted": lambda: weighted.spec(spec_of(range(5)), weights=range(5), num_samples=11),
    "stream": lambda: stream.spec(SizedCounter(10), shuffle_buffer=3, drop_last=False),
}


class SizedCounter(Counter):
    def __len__(self):
        return self.size


class CursorMachine(RuleBasedStateMachine):
    """The model: `handed` is the epoch and step reached, `began` where that pass did, and `sought` a chosen start."""

    @initialize(name=strategies.sampled_from(list(SPECS)))
    def make(self, name):
        reference = Loader(SPECS[name](), BATCH)
        self.truth = [[batch.tolist() for batch in reference] for _ in range(EPOCHS + 2)]
        self.steps, self.cursor = len(reference), cursor_of(Loader(SPECS[name](), BATCH))
        self.handed, self.sought, self.stays = (0, 0), None, False
        self.batches, self.saved, self.began = None, [], (0, 0)

    def next_start(self):
        was_a_look = self.handed[1] < min(self.steps, self.began[1] + 2)
        epoch, step = self.sought or (self.began if was_a_look else (self.handed[0] + 1, 0))
        return (epoch + 1, 0) if step == self.steps and not self.stays else (epoch, step)

    def is_running(self):
        return self.batches is not None and self.handed[1] < self.steps

    def leave(self):
        self.batches = None

    @precondition(lambda self: self.next_start()[0] < EPOCHS)
    @rule()
    def begin_a_pass(self):
        self.leave()
        self.batches, self.handed, self.sought = self.cursor.batches(), self.next_start(), None
        self.began = self.handed
        self.take()

    @precondition(lambda self: self.batches is not None)
    @rule()
    def take(self):
        epoch, step = self.handed
        batch = next(self.batches, None)
        if step == self.steps:
            assert batch is None
            self.leave()
        else:
            assert batch.tolist() == self.truth[epoch][step]
            self.handed = epoch, step + 1

    @rule()
    def break_off(self):
        self.leave()

    @rule()
    def peek(self):
        epoch, step = self.handed if self.is_running() else self.next_start()
        if step == self.steps:
            with pytest.raises(DataError, match="no batch left"):
                self.cursor.peek()
        else:
            assert self.cursor.peek().tolist() == self.truth[epoch][step]

    @rule(epoch=strategies.integers(0, 3), data=strategies.data())
    def seek(self, epoch, data):
        step = data.draw(strategies.integers(0, self.steps))
        self.cursor.seek(epoch, step)
        self.sought, self.stays = (epoch, step), True

    @rule(epoch=strategies.integers(0, 3))
    def set_epoch(self, epoch):
        self.cursor.set_epoch(epoch)
        place = self.sought or self.next_start()
        self.sought, self.stays = place if place[0] == epoch else (epoch, 0), True

    @rule(epoch=strategies.integers(0, 3), data=strategies.data())
    def resume_at(self, epoch, data):
        step, known = data.draw(strategies.integers(0, self.steps)), self.sought or self.handed
        self.cursor.resume_at(epoch * self.steps + step, epoch, step)
        self.sought, self.stays = known if step and known[0] == epoch and known[1] else (epoch, step), True

    @rule()
    def save(self):
        self.saved.append((json.dumps(self.cursor.state_dict()), self.sought or self.handed))

    @precondition(lambda self: self.saved)
    @rule(data=strategies.data())
    def load(self, data):
        state, self.sought = data.draw(strategies.sampled_from(self.saved))
        self.cursor.load_state_dict(json.loads(state), strict=True)
        self.stays = False

    @rule()
    def stop(self):
        epoch = self.epoch()
        self.cursor.stop()
        self.leave()
        self.handed, self.began, self.sought = (epoch, 0), (epoch, 0), None

    @rule(duplicate=strategies.sampled_from([copy.copy, lambda cursor: pickle.loads(pickle.dumps(cursor))]))
    def go_on_with_a_copy(self, duplicate):
        self.leave()
        self.cursor.release()
        self.cursor = duplicate(self.cursor)

    def epoch(self):
        return self.handed[0] if self.is_running() else self.next_start()[0]

    @invariant()
    def knows_its_epoch(self):
        assert self.cursor.epoch == self.epoch()


TestCursor = pytest.mark.filterwarnings("ignore:Replaying")(CursorMachine.TestCase)
TestCursor.settings = settings(max_examples=200, stateful_step_count=25)


def test_a_copied_loader_has_a_position_of_its_own():
    loader = Loader(spec_of(range(10)), BATCH)
    copy.copy(loader).seek(3)
    assert loader.epoch == 0
