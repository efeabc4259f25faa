"""A mixture under the Trainer: stages by its clock, and each source's figures against a plain loop."""

import copy
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
from chatting import conversations, pairs, save_tiny_model, tiny_tokenizer, write_chats, write_jsonl
from composer.algorithms import LabelSmoothing
from composer.loggers import InMemoryLogger
from composer.models import ComposerModel
from composer.utils import dist
from support import Counter as Stream
from support import no_warnings, on_ranks, spec_of
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from training import Hook, Images, Sequences, TokenModel, bits, classifier, train, trainer_for

from loaderspec import DataError, DataWarning, Loader
from loaderspec.datasets import bucketed, chat, mixture, preference, stream, synthetic
from loaderspec.models.huggingface import hf_causal_lm, hf_dpo
from loaderspec.specs._runtime import cursor_of


def of_lengths(first, stages=None, **options):
    """Rows of 1 to 8 tokens, which are all `first` in the source a, and one more in b."""
    lengths = np.arange(60) * 5 % 8 + 1
    sources = {
        name: spec_of([{"input_ids": torch.full([n], id), "labels": torch.full([n], id)} for n in lengths])
        for name, id in (("a", first), ("b", first + 1))
    }
    pads = {"input_ids": 0, "labels": -100}
    return bucketed.spec(
        mixture.spec(sources, weights=[1, 0], stages=stages), lengths=np.tile(lengths, 2), pad_values=pads, **options
    )


def seen_in(spec, tmp_path=None, **options):
    """For each step, the clock's tokens before it and its rows."""
    seen = []

    def note(state):
        seen.append((int(state.timestamp.token), cursor_of(state.dataloader).step.rows.indices.tolist()))

    saving = {} if tmp_path is None else {"save_folder": str(tmp_path), "autoresume": True, "save_interval": "1ba"}
    train(TokenModel(), spec, global_train_batch_size=4, callbacks=[Hook(batch_start=note)], **saving, **options)
    return seen


@pytest.mark.parametrize("options", [{}, {"max_tokens": 16}], ids=["bucketed", "budget"])
@pytest.mark.slow_except("bucketed")
def test_a_stage_in_tokens_starts_when_the_clock_has_counted_them(tmp_path, options):
    def spec():
        return of_lengths(1, [{"start": "1.5e2tok", "weights": [0, 1]}], **options)

    whole = seen_in(spec(), max_duration="2ep")
    assert all((min(rows) >= 60) == (max(rows) >= 60) == (tokens >= 150) for tokens, rows in whole)
    assert sum(len(rows) for _, rows in whole) == 240
    with no_warnings():
        in_parts = [step for steps in ("3ba", "16ba", "2ep") for step in seen_in(spec(), tmp_path, max_duration=steps)]
    assert in_parts == whole


@pytest.mark.parametrize(
    ("duration", "subset", "step"), [("10ba", -1, 7), ("2ep", -1, 30), ("2ep", 6, 9), ("40sp", -1, 8)]
)
def test_a_stage_starts_at_a_share_of_the_run(duration, subset, step):
    stages = [{"start": "0.8dur" if "sp" in duration else "0.75dur", "weights": [0, 1]}]
    spec = mixture.spec([spec_of(Sequences([3] * 40)), spec_of(Sequences([4] * 40))], weights=[1, 0], stages=stages)
    sources = [
        {row // 40 for row in rows} for _, rows in seen_in(spec, max_duration=duration, train_subset_num_batches=subset)
    ]
    assert sources == [{0}] * step + [{1}] * (len(sources) - step) and len(sources) > step


def test_a_share_of_the_run_moves_when_a_second_fit_makes_it_longer():
    sources = [spec_of(Sequences([3] * 40)), spec_of(Sequences([4] * 40))]
    spec, seen = mixture.spec(sources, weights=[1, 0], stages=[{"start": "0.5dur", "weights": [0, 1]}]), []
    note = Hook(batch_start=lambda state: seen.append(cursor_of(state.dataloader).step.rows.indices.tolist()))
    trainer = trainer_for(TokenModel(), train_dataloader=spec, global_train_batch_size=4, callbacks=[note])
    trainer.fit(duration="4ba")
    trainer.fit(duration="12ba")
    assert [rows[0] // 40 for rows in seen] == [0] * 2 + [1] * 2 + [0] * 4 + [1] * 8
    assert len({row for rows in seen for row in rows}) == 64


def test_a_stage_in_tokens_needs_tokens():
    spec = mixture.spec([synthetic.spec(48, 6)], weights=[1], stages=[{"start": "9tok", "weights": [1]}])
    with pytest.raises(DataError, match="has none to count"):
        train(data=spec)


def logged(model, spec, steps=3, **options):
    """Each source's figures at each step, from a model that does not move."""
    logger = InMemoryLogger()
    options = {"global_train_batch_size": 7, "device_train_microbatch_size": 3, "max_duration": f"{steps}ba", **options}
    trainer_for(model, lr=0, train_dataloader=spec, loggers=[logger], **options).fit()
    return {
        key.removeprefix("sources/"): [value for _, value in values]
        for key, values in logger.data.items()
        if key.startswith("sources/")
    }


def by_a_plain_loop(model, spec, loss_and_weight, steps=3):
    """Runs each row by itself."""
    found, split = {"a/loss": [], "b/loss": [], "a/rows": [], "b/rows": []}, len(spec.dataset.sources[0].dataset)
    indices = list(Loader(spec, 7, seed=3, rank=0, world_size=1).sampler)
    for step in range(steps):
        for name in "ab":
            own = [index for index in indices[7 * step :][:7] if (index < split) == (name == "a")]
            batches = ((spec.collate_fn or torch.utils.data.default_collate)([spec.dataset[index]]) for index in own)
            with torch.no_grad():
                losses, weights = zip(*(loss_and_weight(batch) for batch in batches))
            found[f"{name}/loss"].append(
                np.average([loss if weight else 0 for loss, weight in zip(losses, weights)], weights=weights)
            )
            found[f"{name}/rows"].append(len(own))
    return found


class FlatTokenModel(TokenModel):
    def forward(self, batch):
        return super().forward(batch).flatten(0, 1)

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch["labels"].flatten())


def case(kind, folder):
    """A model, a mixture for it, and what a row's loss is a mean over."""
    if kind in ("causal", "dpo"):
        base, options = str(folder / "base"), {"tokenizer": tiny_tokenizer(), "max_seq_len": 128}
        sources = [
            (chat if kind == "causal" else preference).spec(folder / f"{kind}{part}.jsonl", **options) for part in "ab"
        ]
        model = hf_causal_lm(base) if kind == "causal" else hf_dpo(base)
        return (
            model,
            sources,
            (lambda batch: int((batch["labels"][:, 1:] != -100).sum())) if kind == "causal" else lambda _: 1,
        )
    if kind == "classifier":
        return classifier(dropout=0), [synthetic.spec(20, 6, seed=seed) for seed in (0, 1)], lambda _: 1
    sources = [spec_of(Sequences([1, 8, 0, 3, 5] * 4)), spec_of(Sequences([2, 7, 4] * 5))]
    return (
        (TokenModel if kind == "tokens" else FlatTokenModel)(),
        sources,
        lambda batch: int((batch["labels"] != -100).sum()),
    )


@pytest.mark.parametrize(("ranks", "bit_exact"), [(1, False), (2, False), (3, True)])
@pytest.mark.parametrize("kind", ["classifier", "tokens", "flat tokens", "causal", "dpo"])
@pytest.mark.slow_except("*-1-False", "tokens-3-True")
def test_each_sources_loss_is_that_of_its_own_rows(tmp_path, kind, ranks, bit_exact):
    if kind in ("causal", "dpo"):
        save_tiny_model(tmp_path / "base")
        for part, chosen in zip("ab", (slice(14), slice(14, None))):
            write_chats(tmp_path / f"causal{part}.jsonl", conversations(24)[chosen])
            write_jsonl(tmp_path / f"dpo{part}.jsonl", pairs(24)[chosen])

    def main():
        model, sources, weigh = case(kind, tmp_path)
        spec, plain = mixture.spec(dict(zip("ab", sources)), weights=[4, 3]), copy.deepcopy(model)
        expected = by_a_plain_loop(plain, spec, lambda batch: (float(plain.loss(plain(batch), batch)), weigh(batch)))
        return logged(model, spec, bit_exact=bit_exact), expected, len(sources[1].dataset)

    found, expected, size = on_ranks(ranks, main)[0]
    for name, values in expected.items():
        assert found[name] == pytest.approx(values, rel=1e-4), name
    assert found["b/passes"] == pytest.approx(np.cumsum(expected["b/rows"]) / size)


def test_a_compiled_hugging_face_models_losses_come_from_its_logits(tmp_path):
    save_tiny_model(tmp_path / "base")
    for part, chosen in zip("ab", (slice(14), slice(14, None))):
        write_chats(tmp_path / f"causal{part}.jsonl", conversations(24)[chosen])

    def losses():
        model, sources, _ = case("causal", tmp_path)
        return logged(model, mixture.spec(dict(zip("ab", sources)), weights=[4, 3]))["b/loss"]

    with patch("loaderspec.trainer._recording.losses._kept_by_autograd", lambda *_: None):
        from_logits = losses()
    assert from_logits == pytest.approx(losses(), rel=1e-5)


class Contrasting(ComposerModel):
    loss_scope = "batch"

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return self.scale * batch[0]

    def row_losses(self, outputs, batch):
        return (outputs @ outputs.T).logsumexp(1)

    def loss(self, outputs, batch):
        return self.row_losses(outputs, batch).mean()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_loss_over_the_whole_batch_is_divided_by_the_models_own_method(ranks):
    spec = mixture.spec({name: synthetic.spec(20, 6, seed=seed) for seed, name in enumerate("ab")}, weights=[4, 3])
    loader = Loader(spec, 7, seed=3)
    losses, is_a = Contrasting().row_losses(loader.peek()[0], None).numpy(), np.array(list(loader.sampler)[:7]) < 20
    found = on_ranks(ranks, lambda: logged(Contrasting(), spec, steps=1))[0]
    assert [*found["a/loss"], *found["b/loss"]] == pytest.approx([losses[is_a].mean(), losses[~is_a].mean()])


def test_a_streams_rows_are_told_by_source_through_its_shuffle_buffer(tmp_path):
    class Sixes(Stream):
        def state_dict(self):
            return {"at": self.at, "no JSON": torch.zeros(1)}

    class Means(Contrasting):
        loss_scope = None

        def row_losses(self, outputs, batch):
            return outputs.mean(1)

    sources = {"a": stream.spec(Sixes(9, lambda _: (torch.full([2], 6.0), 0))), "b": spec_of([(torch.ones(2), 0)] * 14)}
    found = logged(Means(), mixture.spec(sources, weights=[1, 1]), steps=6, save_folder=str(tmp_path))
    assert set(found["a/loss"]) == {6} and set(found["b/loss"]) == {1} and found["b/passes"][-1] == 1.5


def test_the_journal_of_a_script_has_no_text_of_its_settings(tmp_path):
    class Notifier(Hook):
        def __init__(self, address):
            super().__init__()
            self.address = address

    train(save_folder=str(tmp_path), callbacks=[Notifier("https://example.com/T0/hidden")], max_duration="1ba")
    [facts] = tmp_path.glob("journal/*/start.json")
    assert "Notifier.address" in facts.read_text() and "hidden" not in facts.read_text()


def test_each_sources_tokens_add_up_to_the_clocks():
    spec = of_lengths(1, [{"start": 1, "weights": [1, 1]}])
    found = on_ranks(2, lambda: logged(TokenModel(), spec, steps=5))[0]
    counted = [Counter(batch["input_ids"].flatten().tolist()) for batch in Loader(spec, 7, seed=3)][:5]
    assert (found["a/tokens"], found["b/tokens"]) == ([each[1] for each in counted], [each[2] for each in counted])


class Keeping(ComposerModel):
    """Its loss draws, and keeps a running mean that it uses."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.calls, self.forwards = torch.nn.Linear(6, 3), 0, []
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, batch):
        self.forwards.append(len(batch[1]))
        return self.net(batch[0])

    def loss(self, outputs, batch):
        loss = functional.cross_entropy(outputs - self.mean.clone() + 1e-3 * torch.randn_like(outputs), batch[1])
        self.calls += 1
        self.mean.lerp_(outputs.detach().mean(0), 0.1)
        return loss


def two_of_images():
    return mixture.spec({"a": spec_of(Images(30)), "b": spec_of(Images(20))}, weights=[1, 1])


def test_the_figures_change_no_bit_of_the_run_and_need_no_second_forward_pass():
    def run(model):
        with no_warnings():
            weights = train(model, two_of_images(), device_train_microbatch_size=12, algorithms=[LabelSmoothing(0.5)])
        return bits(weights), bits(model.mean), model.calls, model.forwards

    with patch("loaderspec.trainer._recording.recorder.Recorder._begin_tally"):
        without = run(Keeping())
    assert run(Keeping()) == without


class Early(Keeping):
    def forward(self, batch):
        return {"loss": functional.cross_entropy(logits := self.net(batch[0]), batch[1]), "logits": logits}

    def loss(self, outputs, batch):
        return outputs["loss"]


class Stashing(Keeping):
    def forward(self, batch):
        self.kept = functional.cross_entropy(logits := self.net(batch[0]), batch[1])
        return logits

    def loss(self, outputs, batch):
        return self.kept


class Summing(Keeping):
    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch[1], reduction="sum")


class Exchanging(Keeping):
    def loss(self, outputs, batch):
        torch.distributed.all_reduce(torch.ones(1))
        return functional.cross_entropy(outputs, batch[1])


@pytest.mark.parametrize(
    ("model", "options", "why"),
    [
        (Early, {}, "forward has already worked it out"),
        (Stashing, {}, "forward has already worked it out"),
        (Summing, {}, "not the mean of its rows' losses"),
        (Summing, {"loss_scope": "batch"}, 'its loss_scope is "batch"'),
        (Exchanging, {}, "exchanges values with other ranks"),
    ],
)
def test_another_loss_gets_the_other_figures_and_is_told_why(model, options, why):
    def main():
        with (
            pytest.warns(DataWarning, match=f"loss is not logged by source, since .*{why}")
            if dist.get_global_rank() == 0
            else no_warnings()
        ):
            return logged(model(), two_of_images(), device_train_microbatch_size=7, **options)

    assert on_ranks(1 + (model is Exchanging), main)[0].keys() == {
        f"{name}/{key}" for name in "ab" for key in ("rows", "passes")
    }


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("bit_exact", [False, True])
def test_the_journal_and_the_figures_add_no_collective_and_no_wait_for_the_device(tmp_path, ranks, bit_exact):
    waits = {torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu, torch.Tensor.nonzero}
    waits |= {torch.Tensor.__bool__, torch.Tensor.__int__, torch.Tensor.__float__}

    def counted(spec, **options):
        counts, model = Counter(), classifier()

        class Waits(TorchFunctionMode):
            def __torch_function__(self, function, types, arguments=(), keywords=None):
                counts["waits"] += function in waits
                return function(*arguments, **(keywords or {}))

        class Collectives(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
                counts["collectives"] += "c10d" in function.namespace
                return function(*arguments, **(keywords or {}))

        modes = Waits(), Collectives()

        def begin(state):
            for mode in modes if state.timestamp.batch == 2 else ():
                mode.__enter__()

        def end(state):
            for mode in modes[::-1] if state.timestamp.batch == 3 else ():
                mode.__exit__(None, None, None)

        train(
            model,
            spec,
            max_duration="4ba",
            bit_exact=bit_exact,
            callbacks=[Hook(before_dataloader=begin, batch_end=end)],
            **options,
        )
        return counts

    def main():
        sources = {"a": synthetic.spec(30, 6), "b": synthetic.spec(30, 6, seed=1)}
        return counted(synthetic.spec(60, 6)), counted(
            mixture.spec(sources, weights=[1, 1]), save_folder=str(tmp_path), save_interval="4ba"
        )

    bare, recorded = on_ranks(ranks, main)[0]
    assert recorded == bare and bare["waits"] and bool(bare["collectives"]) == (ranks > 1)
