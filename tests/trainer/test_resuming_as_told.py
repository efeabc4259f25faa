"""A resume with other settings, of a stopped run, from an earlier checkpoint, or with an evaluation still to make."""

import os
import signal
import sys

import composer
import pytest
import torch
from composer.algorithms import EMA, GradientClipping
from composer.callbacks import EarlyStopper
from stand_ins import stand_in_for_gpus
from support import largest_difference, no_warnings, on_ranks, spec_of
from torch.optim import lr_scheduler
from training import Hook, Images, classifier, once_at, train, trainer_for

from loaderspec import DataError

SCHEDULES = {
    "none": lambda optimizer, rate: None,
    "cosine": lambda optimizer, rate: composer.optim.CosineAnnealingScheduler(alpha_f=rate),
    "warmup": lambda optimizer, rate: composer.optim.LinearWithWarmupScheduler(f"{round(10 * rate)}ba"),
    "exponential": lambda optimizer, rate: lr_scheduler.ExponentialLR(optimizer, rate),
    "step": lambda optimizer, rate: lr_scheduler.StepLR(optimizer, 2, rate),
    "one cycle": lambda optimizer, rate: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], round(10 / rate)),
    "in stages": lambda optimizer, rate: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, rate), lr_scheduler.CosineAnnealingLR(optimizer, 9)], [5]
    ),
}


def stop_at(step):
    def end():
        signal.raise_signal(signal.SIGTERM)

    return once_at("batch_start", step - 1, end)


def rates(schedule, lr=0.1, rate=0.5, until=None, **options):
    """The learning rate of each step that is trained."""
    model, seen = classifier(), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    note = Hook(batch_start=lambda state: seen.update({int(state.timestamp.batch): optimizer.param_groups[0]["lr"]}))
    options |= {"optimizers": optimizer, "schedulers": SCHEDULES[schedule](optimizer, rate)}
    options |= {} if schedule == "none" else {"step_schedulers_every_batch": True}
    try:
        train(model, callbacks=[note, *([stop_at(until)] if until else [])], **options)
    except SystemExit:
        assert until
    return seen


@pytest.mark.parametrize("change", [{}, {"lr": 0.004}, {"rate": 0.2}, {"max_duration": "3ep"}])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.slow_except("warmup-*", "*-change0")
def test_a_resume_takes_the_rates_of_a_run_that_was_given_its_settings_from_the_start(tmp_path, schedule, change):
    saving = {"save_folder": str(tmp_path), "autoresume": True}
    rates(schedule, until=3, **saving)
    found, expected = rates(schedule, **change, **saving), rates(schedule, **change)
    assert found == pytest.approx({step: rate for step, rate in expected.items() if step >= 3})


def test_a_rate_that_the_run_has_set_itself_stays(tmp_path):
    def lower(state):
        state.optimizers[0].param_groups[0]["lr"] = 0.03

    saving, seen = {"save_folder": str(tmp_path), "autoresume": True}, set()
    train(callbacks=[Hook(epoch_end=lower)], max_duration="1ep", **saving)
    train(callbacks=[Hook(batch_end=lambda state: seen.add(state.optimizers[0].param_groups[0]["lr"]))], **saving)
    assert seen == {0.03}


def test_other_settings_take_effect_too_and_only_the_seed_cannot(tmp_path):
    def run(momentum=0.9, threshold=1.0, **options):
        algorithms = [GradientClipping("norm", threshold), EMA(half_life=f"{round(4 * threshold)}ba")]
        options |= {"train_dataloader": spec_of(Images(48)), "global_train_batch_size": 12, "algorithms": algorithms}
        trainer = trainer_for(classifier(), momentum=momentum, save_folder=str(tmp_path), autoresume=True, **options)
        trainer.fit()
        return trainer.state.optimizers[0].param_groups[0]["momentum"], algorithms[0].clipping_threshold

    run(max_duration="1ep")
    with pytest.warns(UserWarning, match="seed is given as 4, but the checkpoint's 3 is in effect. To"):
        assert run(0.5, 0.5, seed=4, max_duration="2ep") == (0.5, 0.5)


def test_a_run_that_was_stopped_early_stays_finished_until_it_is_lengthened(tmp_path):
    def last_step(max_duration="50ep"):
        stopper = EarlyStopper("MulticlassAccuracy", "eval", patience="2ep", min_delta=0.99)
        options = {"eval_dataloader": spec_of(Images(7)), "callbacks": [stopper], "max_duration": max_duration}
        options |= {"save_folder": str(tmp_path), "autoresume": True, "save_interval": "100ep"}
        trainer = trainer_for(classifier(), train_dataloader=spec_of(Images(48)), global_train_batch_size=12, **options)
        trainer.fit()
        return int(trainer.state.timestamp.batch)

    first, again, once_more = (last_step() for _ in range(3))
    assert first == again == once_more < 50
    assert last_step("51ep") > first


@pytest.mark.parametrize("world", [1, 2])
def test_a_load_path_rolls_a_run_back_once_and_keeps_later_checkpoints_aside(tmp_path, world):
    saving = {"save_folder": str(tmp_path / "run"), "autoresume": True, "save_interval": "2ba", "bit_exact": True}
    back = {"load_path": str(tmp_path / "run/ep0-ba2-rank0.pt"), "skip_steps": [3]}

    def main():
        steps = []
        note = Hook(batch_start=lambda state: steps.append(int(state.timestamp.batch)))
        train(**saving)
        with pytest.raises(SystemExit):
            train(callbacks=[note, stop_at(6)], **saving, **back)
        found = train(callbacks=[note], **saving, **back)
        return steps, largest_difference(found, train(skip_steps=[3], bit_exact=True))

    assert on_ranks(world, main)[0] == ([2, 4, 5, 6, 7], 0)
    aside = sorted(os.listdir(tmp_path / "run/rolled-back-1"))
    assert aside == ["ep0-ba4-rank0.pt", "ep1-ba6-rank0.pt", "ep1-ba8-rank0.pt", "journal"]


def test_a_load_path_that_the_run_began_from_is_passed_over_and_another_is_refused(tmp_path):
    train(save_folder=str(tmp_path / "base"), save_interval="4ba")
    first, second = map(str, sorted(tmp_path.glob("base/ep*")))
    options = {"save_folder": str(tmp_path / "run"), "autoresume": True, "load_weights_only": True}
    train(load_path=first, max_duration="1ep", **options)
    with pytest.raises(DataError, match=f"load_path is {second}, but this run did not begin from it"):
        train(load_path=second, **options)
    with no_warnings():
        found = train(load_path=first, **options)
    assert largest_difference(found, train(load_path=first, load_weights_only=True)) == 0


@pytest.mark.parametrize("event", ["after_forward", "eval_start", "eval_batch_end"])
@pytest.mark.parametrize("step", [3, 8])
@pytest.mark.slow_except("3-*")
def test_an_evaluation_that_a_signal_cuts_short_is_made_by_the_resume(tmp_path, event, step):
    def scores(*callbacks, **options):
        def note(state):
            label = state.dataloader_label
            found.append((int(state.timestamp.batch), label, state.eval_metrics[label]["CrossEntropy"].compute()))

        found, data = [], {"first": spec_of(Images(30)), "second": spec_of(Images(31))}
        try:
            train(callbacks=[Hook(eval_end=note), *callbacks], eval_dataloader=data, eval_interval="3ba", **options)
        except SystemExit:
            assert callbacks
        return found

    saving = {"save_folder": str(tmp_path), "autoresume": True}
    hook = once_at(event, step - (event == "after_forward"), lambda: signal.raise_signal(signal.SIGTERM))
    assert scores(hook, **saving) + scores(**saving) == scores()


@pytest.mark.parametrize("max_duration", ["7ba", "8ba", "2ep"])
def test_the_last_evaluation_is_made_by_the_resume_if_the_run_dies_in_it(tmp_path, max_duration):
    options = {"eval_dataloader": spec_of(Images(7)), "eval_interval": "100ba", "max_duration": max_duration}
    options |= {"save_folder": str(tmp_path), "autoresume": True, "save_interval": "1ba"}
    with pytest.raises(SystemExit):
        train(callbacks=[Hook(eval_batch_end=lambda state: sys.exit())], **options)
    ends = []
    train(callbacks=[Hook(eval_end=ends.append)], **options)
    assert len(ends) == 1


@pytest.mark.parametrize(("world", "is_sharded", "bit_exact"), [(1, 0, False), (2, 0, True), (2, 1, False)])
def test_a_step_that_spoils_the_weights_is_named_and_replaces_no_checkpoint(tmp_path, world, is_sharded, bit_exact):
    rows = Images(48)
    rows.x[27] = torch.nan
    options = {"save_folder": str(tmp_path), "save_interval": "1ba", "save_num_checkpoints_to_keep": 1}
    options |= {"data": spec_of(rows, shuffle=False), "autoresume": True, "bit_exact": bit_exact, "max_duration": "4ba"}

    def main():
        if is_sharded:
            stand_in_for_gpus()
            options["parallelism_config"] = {"fsdp": {}}
        with pytest.raises(DataError, match="Step 2 has left .*weight with values that are not finite"):
            train(**options)
        saved = [path.name for path in tmp_path.glob("ep*")]
        train(**options, skip_steps=[2])
        return saved

    assert on_ranks(world, main) == [["ep0-ba2-rank0.pt"]] * world


def test_huge_weights_and_infinities_that_were_there_from_the_start_stop_no_run():
    model = classifier()
    model.mask = torch.nn.Parameter(torch.tensor([0.0, -torch.inf]))
    model.huge = torch.nn.Parameter(torch.full((4,), 3e38))
    assert train(model)["module.0.weight"].isfinite().all()
