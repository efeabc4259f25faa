import os

import pytest
import torch
from support import ByEpoch, Counter, global_batches, largest_difference, on_ranks, spec_of, states_after_each_step
from training import Images, classifier, train, trainer_for

from loaderspec import DataError, Loader
from loaderspec.datasets import stream


@pytest.mark.parametrize("shuffle", [False, True])
def test_resume_uses_the_streams_own_state(shuffle):
    spec = stream.spec(Counter(30), shuffle=shuffle, shuffle_buffer=8, drop_last=False)
    expected = global_batches(spec, 4, epochs=2)
    for step, state in enumerate(states_after_each_step(spec, 4, 1)[:-1]):
        spec.dataset.source.reads.clear()
        assert global_batches(spec, 4, 2, epochs=2, state=state) == expected[step:]
        assert spec.dataset.source.reads[0] == (4 * step // 8 * 8 if shuffle else 4 * step)
    assert global_batches(spec, 4, epochs=2, num_workers=1) == expected


def test_a_stream_without_state_replays_and_says_so():
    loader = Loader(stream.spec(lambda: range(20), shuffle=False), 4)
    loader.seek(0, 3)
    with pytest.warns(UserWarning, match="Replaying 12 rows"):
        assert next(iter(loader)).tolist() == [12, 13, 14, 15]


def test_a_spent_generator_and_a_wrong_length_are_errors():
    with pytest.raises(DataError, match="runs only once"):
        list(Loader(stream.spec(iter(range(8))), 4).epochs(2))

    class Longer(Counter):
        def __len__(self):
            return 8

    with pytest.raises(DataError, match="__len__ is 8"):
        list(Loader(spec_of(Longer(12)), 4))


def own_shard():
    return [range(3), range(3, 14), ()][int(os.environ["RANK"])]


def test_uneven_shards_end_together_and_resume():
    def main():
        torch.distributed.init_process_group("gloo")
        loader = Loader(stream.spec(own_shard, sharded=True, drop_last=False), 6)
        batches, states = zip(*[(batch.tolist(), loader.state_dict()) for batch in loader])
        loader.load_state_dict(states[1])
        assert tuple(batch.tolist() for batch in loader) == batches[2:]
        return batches, states

    results = on_ranks(3, main)
    assert [len(batches) for batches, _ in results] == [6] * 3
    assert sorted(row for batches, _ in results for batch in batches for row in batch) == list(range(14))
    assert results[0][1] == results[2][1]


def test_a_wrong_choice_of_sharding_is_detected():
    def main():
        torch.distributed.init_process_group("gloo")
        with pytest.raises(DataError, match="sharded=True"):
            list(Loader(stream.spec(own_shard), 2))
        with pytest.raises(DataError, match="same rows"):
            list(Loader(stream.spec(lambda: map(Images(20).__getitem__, range(20)), sharded=True), 4))

    on_ranks(2, main)


def test_a_bare_iterable_dataset_trains_resumes_and_evaluates(tmp_path):
    def data():
        return spec_of(Counter(36, Images(36).__getitem__))

    expected = train(data=data(), max_duration="7ba", save_folder=str(tmp_path), save_interval="1ba")
    for step in 2, 3, 4:
        [path] = tmp_path.glob(f"*ba{step}-*")
        assert largest_difference(expected, train(data=data(), max_duration="7ba", load_path=str(path))) == 0

    def main():
        trainer = trainer_for(classifier(), global_eval_batch_size=5)
        trainer.eval(data())
        return train(data=data(), max_duration="7ba"), int(trainer.state.eval_timestamp.sample)

    weights, evaluated = on_ranks(2, main)[1]
    assert largest_difference(expected, weights) < 1e-5
    assert evaluated == 36


def test_a_resume_within_the_first_buffer_keeps_its_epoch():
    spec = stream.spec(ByEpoch(12))
    assert (
        global_batches(spec, 4, epochs=2, state=states_after_each_step(spec, 4, 2)[4])
        == global_batches(spec, 4, epochs=2)[4:]
    )
