"""The same weights on any topology, and exact accumulation."""

from collections import namedtuple

import composer
import pytest
from composer.algorithms import SAM, LayerFreezing, MixUp
from support import largest_difference, on_ranks, spec_of
from training import Hook, Images, Sequences, TokenModel, classifier, train, trainer_for, weights_of

from loaderspec import DataError, Loader, split_batch, to_dataspec
from loaderspec.callbacks import SpecCallback


@pytest.mark.parametrize("algorithms", [lambda: [MixUp(alpha=1.0)], lambda: [SAM()]], ids=["mixup", "sam"])
@pytest.mark.slow_except("sam")
def test_1_2_and_3_ranks_end_on_the_same_weights(algorithms):
    def run(**options):
        return train(max_duration="20ba", algorithms=algorithms(), **options)

    expected = run()
    assert largest_difference(expected, run(seed=4)) > 1e-2
    assert largest_difference(expected, run(num_workers=2)) == 0
    for world in (2, 3) if isinstance(algorithms()[0], MixUp) else ():
        for weights in on_ranks(world, run):
            assert largest_difference(expected, weights) < 1e-5


def strided(batch, n):
    return [{key: value[start::n] for key, value in batch.items()} for start in range(n)]


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.slow_except("1", "2")
def test_gradients_equal_the_full_batchs(world):
    def main():
        errors = []
        for lengths in [8, 1, 0, 0, 3, 7, 2], [0, 0, 0, 5], [4, 2], [6]:
            data, reference = Sequences(lengths), TokenModel()
            batch = {"input_ids": data.ids, "labels": data.labels}
            loss = reference.loss(reference(batch), batch)
            loss.backward()
            expected = {name: (value - value.grad).detach() for name, value in reference.named_parameters()}
            for size in range(1, len(lengths) + 1):
                for options in {}, {"ddp_sync_strategy": "multi_auto_sync"}:
                    spec, losses = spec_of(data, split_fn=strided if size % 2 and options else split_batch), []
                    hook = Hook(
                        batch_end=lambda state, losses=losses: losses.append(state.total_loss_dict["loss/train/total"])
                    )
                    found = train(
                        TokenModel(),
                        spec,
                        lr=1,
                        max_duration="1ba",
                        device_train_microbatch_size=size,
                        callbacks=[hook],
                        **options,
                    )
                    errors += [largest_difference(expected, found), abs(losses[0] - loss.item())]
        return errors

    for errors in on_ranks(world, main):
        assert all(error < 1e-5 for error in errors)


def test_uneven_and_empty_ranks_weigh_and_count_rows_exactly():
    def run():
        seen = []

        def note(state):
            accuracy = float(state.train_metric_values["MulticlassAccuracy"])
            seen.append((int(state.timestamp.sample), round(accuracy, 5)))

        options = {
            "global_train_batch_size": 7,
            "callbacks": [Hook(batch_end=note)],
            "algorithms": [LayerFreezing(0.99)],
        }
        return train(classifier(dropout=0), spec_of(Images(15)), **options), seen

    expected, seen = run()
    assert [rows for rows, _ in seen] == [7, 14, 15, 22, 29, 30]
    for weights, theirs in on_ranks(3, run):
        assert largest_difference(expected, weights) < 1e-5
        assert theirs == seen


def test_batchnorm_survives_an_empty_rank():
    def main():
        shares = []
        note = Hook(batch_start=lambda state: shares.append(state.dataloader.real_rows))
        options = {"global_train_batch_size": 6, "device_train_microbatch_size": 1, "callbacks": [note]}
        return train(classifier(norm=True), spec_of(Images(8)), **options), shares

    [(expected, _)], ranks = on_ranks(1, main), on_ranks(3, main)
    assert [shares for _, shares in ranks] == [[2, 1, 2, 1], [2, 1, 2, 1], [2, 0, 2, 0]]
    assert largest_difference(ranks[0][0], ranks[2][0]) == 0
    assert largest_difference(expected, ranks[2][0]) < 1e-5


@pytest.mark.parametrize("world", [1, 2])
def test_a_batch_without_loss_tokens_has_zero_gradients(world):
    [found, *_] = on_ranks(world, lambda: train(TokenModel(), spec_of(Sequences([0] * 5))))
    assert largest_difference(found, weights_of(TokenModel())) == 0


def test_automatic_microbatching_retries_exactly():
    def run(size, automatic):
        model = classifier()

        def run_out_of_memory(state):
            if len(state.batch[0]) > 3:
                raise RuntimeError("CUDA out of memory")

        options = {"global_train_batch_size": 12, "device_train_microbatch_size": size, "max_duration": "2ep"}
        trainer = trainer_for(
            model, train_dataloader=spec_of(Images(48)), callbacks=[Hook(after_forward=run_out_of_memory)], **options
        )
        # Composer allows "auto" only on a GPU; its retry loop is the same code here.
        trainer.state.auto_microbatching = automatic
        trainer.fit()
        return weights_of(model)

    with pytest.warns(RuntimeWarning, match="6 -> 3"):
        assert largest_difference(run(12, True), run(3, False)) == 0


def test_a_split_fn_that_loses_a_row_is_caught():
    with pytest.raises(DataError, match="split_fn turned 12 rows"):
        train(data=spec_of(Images(48), split_fn=lambda batch, n: split_batch(batch, n)[1:]))


Pair = namedtuple("Pair", "x y")


def test_prefetch_fn_sees_the_whole_batch_and_the_model_sees_its_type():
    sizes, types = [], set()
    spec = spec_of(Images(24), prefetch_fn=lambda batch: sizes.append(len(batch[0])) or Pair(*batch))
    train(data=spec, callbacks=[Hook(before_forward=lambda state: types.add(type(state.batch)))])
    assert (sizes, types) == ([12] * 4, {Pair})


def test_evaluating_never_changes_training():
    assert largest_difference(train(), train(eval_dataloader=spec_of(Images(7)), eval_interval="1ba")) == 0


def stock(make_data, callbacks):
    model, loader = classifier(), Loader(spec_of(Images(48)), 12)
    options = {"max_duration": "2ep", "device_train_microbatch_size": 2, "eval_interval": "3ba", "callbacks": callbacks}
    data = make_data(loader)
    trainer_for(model, trainer=composer.Trainer, train_dataloader=data, eval_dataloader=data, **options).fit()
    return weights_of(model)


def test_a_stock_trainer_with_the_callback_is_the_same_even_evaluating_its_training_loader():
    assert largest_difference(train(), stock(to_dataspec, [SpecCallback()])) == 0


@pytest.mark.parametrize(("wrap", "callbacks"), [(to_dataspec, []), (lambda x: x, []), (lambda x: x, [SpecCallback()])])
def test_a_stock_trainer_says_what_is_missing(wrap, callbacks):
    with pytest.raises(DataError, match="to_dataspec"):
        stock(wrap, callbacks)


@pytest.mark.parametrize("differing", ["seed", "rows"])
def test_ranks_that_disagree_refuse_to_start(differing):
    def main():
        rank = composer.utils.dist.get_global_rank()
        loader = Loader(spec_of(Images(48 + rank * (differing == "rows"))), 12, seed=rank * (differing == "seed"))
        with pytest.raises(DataError, match=f"Rank 1 disagrees with rank 0: {differing}"):
            train(data=loader)

    on_ranks(2, main)


class Damaged(Images):
    def __getitem__(self, index):
        return super().__getitem__(index if index not in (5, 30) else 999)


def test_ranks_replace_bad_rows_in_step_and_stop_together():
    def main(limit):
        try:
            return train(data=spec_of(Damaged(48)), max_bad_rows=limit)
        except DataError as error:
            return str(error)

    with pytest.warns(UserWarning, match="Row (5|30) could not be read"):
        assert largest_difference(main(2), on_ranks(2, main, 2)[1]) < 1e-5
    assert all("max_bad_rows is 1" in message for message in on_ranks(2, main, 1))


def test_an_unseeded_loader_follows_each_trainer_and_keeps_its_batch_size():
    loader = Loader(spec_of(Images(48)), 12)
    assert to_dataspec(loader) is to_dataspec(loader)
    for seed in 1, 2:
        assert largest_difference(train(data=loader, seed=seed), train(seed=seed)) == 0
    with pytest.raises(DataError, match="the Loader's is 12"):
        train(data=loader, global_train_batch_size=24)
