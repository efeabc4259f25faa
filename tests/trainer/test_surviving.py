"""Runs that are interrupted, ended, started twice, or out of disk."""

import errno
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import time

import composer
import pytest
import torch
from composer.algorithms import EMA, SAM
from composer.utils import dist
from support import Counter, largest_difference, on_ranks, spec_of
from training import Hook, Images, classifier, once_at, train, trainer_for, weights_of

from loaderspec import DataError, Loader, to_dataspec
from loaderspec.callbacks import SpecCallback
from loaderspec.datasets import stream

SIZES = {"global_train_batch_size": 12, "device_train_microbatch_size": 2, "max_duration": "2ep"}
# Importing Composer makes Ctrl-C an exit.
INTERRUPTS = KeyboardInterrupt, SystemExit


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def interrupted_run(callbacks=(), data=None, **options):
    model = classifier(norm=True)
    options = {"eval_dataloader": spec_of(Images(7)), "eval_interval": "2ba", **SIZES, **options}
    trainer = trainer_for(model, train_dataloader=data or spec_of(Images(48)), callbacks=list(callbacks), **options)
    if callbacks:
        with pytest.raises(INTERRUPTS):
            trainer.fit()
    trainer.fit()
    assert (trainer.state.timestamp.batch, trainer.state.timestamp.sample) == (8, 96)
    return model.state_dict() if options.get("bit_exact") else weights_of(model)


@pytest.mark.parametrize("bit_exact", [False, True])
@pytest.mark.slow_except("True")
def test_fit_goes_on_after_an_interrupt_anywhere_as_if_there_had_been_none(bit_exact):
    expected = interrupted_run(bit_exact=bit_exact)
    in_a_step = ["before_dataloader", "after_dataloader", "after_forward", "after_backward", "after_train_batch"]
    moments = [(event, step) for event in in_a_step for step in (0, 2, 3)]
    moments += [(event, step) for event in ("batch_end", "eval_start", "eval_batch_end") for step in (2, 4)]
    for event, step in [*moments, ("epoch_end", 4), ("epoch_start", 4)]:
        found = interrupted_run([once_at(event, step, press_ctrl_c)], bit_exact=bit_exact)
        assert largest_difference(expected, found) == 0, (event, step)


@pytest.mark.parametrize("event", ["after_backward", "after_train_batch"])
def test_an_exception_leaves_an_exact_runs_buffers_as_the_step_found_them(event):
    found = interrupted_run([once_at(event, 2, sys.exit)], bit_exact=True)
    assert largest_difference(interrupted_run(bit_exact=True), found) == 0


def test_an_interrupt_just_after_the_optimizers_update_does_not_repeat_the_batch():
    class Impatient(torch.optim.lr_scheduler.ConstantLR):
        def step(self):
            super().step()
            if self.last_epoch == 3:
                press_ctrl_c()

    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    options = {"optimizers": optimizer, "schedulers": Impatient(optimizer, 1.0), "step_schedulers_every_batch": True}
    trainer = trainer_for(model, train_dataloader=spec_of(Images(48)), **SIZES, **options)
    with pytest.raises(INTERRUPTS):
        trainer.fit()
    assert trainer.state.timestamp.batch == 3
    trainer.fit()
    assert largest_difference(train(), weights_of(model)) == 0


def test_ranks_and_streams_go_on_after_an_interrupt():
    def main():
        rows = stream.spec(Counter(48, Images(48).__getitem__))
        options = {"data": rows, "max_duration": "8ba"}
        found = interrupted_run([once_at("after_forward", 2, press_ctrl_c)], **options)
        return largest_difference(interrupted_run(**options), found)

    assert on_ranks(2, main) == [0, 0]


def test_a_checkpoint_saved_after_an_interrupt_loses_no_batch(tmp_path):
    data, hook = to_dataspec(Loader(spec_of(Images(48)), 12)), once_at("after_forward", 2, press_ctrl_c)
    options = {"device_train_microbatch_size": 2, "max_duration": "2ep", "callbacks": [SpecCallback(), hook]}
    trainer = trainer_for(classifier(), trainer=composer.Trainer, train_dataloader=data, **options)
    with pytest.raises(INTERRUPTS):
        trainer.fit()
    assert largest_difference(train(), train(load_path=trainer.save_checkpoint(str(tmp_path / "now.pt")))) == 0


@pytest.mark.parametrize("skipped", [[0, 1], ["2-5"], [3]])
@pytest.mark.parametrize(("kind", "by_batch"), [("composer", None), ("torch", True), ("torch", None)])
@pytest.mark.parametrize("stock", [False, True])
def test_schedulers_follow_skipped_steps(kind, by_batch, skipped, stock):
    def rates(skip_steps):
        model, seen = classifier(), {}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        note = Hook(
            batch_start=lambda state: seen.update({int(state.timestamp.batch): optimizer.param_groups[0]["lr"]})
        )
        trainer_for(
            model,
            **({"trainer": composer.Trainer} if stock else {}),
            optimizers=optimizer,
            schedulers=scheduler if kind == "torch" else composer.optim.LinearScheduler(),
            step_schedulers_every_batch=by_batch,
            train_dataloader=to_dataspec(Loader(spec_of(Images(48)), 12, skip_steps=skip_steps)),
            callbacks=[SpecCallback(), note],
            max_duration="9ba",
        ).fit()
        return seen

    found, expected = rates(skipped), rates([])
    assert len(found) < len(expected)
    # Before its first step, Composer's own Trainer has not shown that it steps torch's schedulers by the batch.
    is_unknown = stock and by_batch and 0 in skipped
    assert (found == {step: expected[step] for step in found}) != bool(is_unknown)


@pytest.mark.parametrize(("world", "interval"), [(1, 1), (1, 2), (2, 3)])
@pytest.mark.slow_except("1-2")
def test_a_resume_with_sam_is_exact(tmp_path, world, interval):
    def run(**options):
        model = classifier()
        schedule = {"optimizers": torch.optim.AdamW(model.parameters()), "schedulers": composer.optim.LinearScheduler()}
        return train(model, algorithms=[SAM(interval=interval)], **schedule, **options)

    def main():
        expected = run(save_folder=str(tmp_path), save_interval="1ba")
        return [largest_difference(expected, run(load_path=f"{tmp_path}/ep0-ba{at}-rank0.pt")) for at in (1, 2, 3)]

    assert on_ranks(world, main)[0] == [0, 0, 0]


@pytest.mark.parametrize("event", ["after_forward", "eval_start", "eval_after_forward"])
@pytest.mark.parametrize("interval", ["3ba", "1ep"])
@pytest.mark.slow
def test_sigterm_before_or_in_an_evaluation_saves_without_finishing_it(tmp_path, event, interval):
    step = {"3ba": 3, "1ep": 4}[interval]
    options = {"save_folder": str(tmp_path), "save_interval": "100ba", "autoresume": True, "eval_interval": interval}
    options |= {"eval_dataloader": spec_of(Images(600)), "algorithms": [EMA(half_life="2ba")]}

    def terminate():
        if dist.get_global_rank() == 1:
            signal.raise_signal(signal.SIGTERM)

    def interrupted():
        scored = []
        hooks = [once_at(event, step - (event == "after_forward"), terminate), Hook(eval_batch_start=scored.append)]
        with pytest.raises(SystemExit) as stop:
            train(callbacks=hooks, **options)
        return stop.value.code, len(scored)

    assert on_ranks(2, interrupted) == [(143, int(event != "after_forward"))] * 2
    assert len(list(tmp_path.glob(f"*-ba{step}-*"))) == 1
    options["eval_subset_num_batches"] = 1
    unbroken = {**options, "save_folder": str(tmp_path / "unbroken")}
    assert largest_difference(on_ranks(2, train, **unbroken)[0], on_ranks(2, train, **options)[0]) == 0


def test_a_sigterm_after_the_last_step_is_not_swallowed(tmp_path):
    def main():
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
        train(
            save_folder=str(tmp_path), callbacks=[once_at("epoch_end", 8, lambda: signal.raise_signal(signal.SIGTERM))]
        )
        return heard

    assert on_ranks(1, main) == [[True]]


def refusals(folder):
    """What each of another job's two ranks is told."""

    def main():
        try:
            train(save_folder=str(folder), save_overwrite=True, max_duration="1ba")
        except DataError as error:
            return str(error)

    return on_ranks(2, main)


def test_a_second_job_is_refused_only_while_the_first_trains(tmp_path):
    def back_up_and_start_another():
        shutil.copy(tmp_path / ".lock", tmp_path / "backup")
        told.extend(refusals(tmp_path))

    told, hook = [], once_at("batch_end", 1, back_up_and_start_another)
    options = {"save_folder": str(tmp_path), "callbacks": [hook], **SIZES}
    first = trainer_for(classifier(), train_dataloader=spec_of(Images(48)), **options)
    first.fit()
    assert len(told) == 2
    assert all(f"{tmp_path} is in use by another job (process {os.getpid()} on " in message for message in told)
    assert refusals(tmp_path) == [None, None]


def test_a_dead_jobs_lock_never_blocks_even_while_its_child_lives(tmp_path):
    def die():
        if not (child := os.fork()):
            time.sleep(60)
            os._exit(0)
        (tmp_path / "child").write_text(str(child))
        os.kill(os.getpid(), signal.SIGKILL)

    job = multiprocessing.get_context("fork").Process(
        target=lambda: train(save_folder=str(tmp_path / "run"), callbacks=[once_at("batch_end", 1, die)])
    )
    job.start()
    os.waitpid(job.pid, 0)
    try:
        assert (tmp_path / "run/.lock").exists()
        assert refusals(tmp_path / "run") == [None, None]
    finally:
        os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)


@pytest.mark.parametrize("name", ["{batch}.pt", "{batch}.tar.gz"])
def test_a_full_disk_is_named_on_every_rank_and_leaves_the_last_checkpoint(tmp_path, name):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))

    def main():
        options = {"save_folder": str(tmp_path), "save_filename": name, "save_interval": "1ba"}
        with pytest.raises(OSError, match=f"Cannot write {tmp_path}/{name.format(batch=2)}: File too large") as caught:
            train(callbacks=[once_at("batch_end", 2, fill)], **options)
        return caught.value.errno

    assert on_ranks(2, main)[0] == errno.EFBIG
    assert sorted(os.listdir(tmp_path)) == [name.format(batch=1), "journal", "latest-rank0.pt"]


def test_a_step_takes_no_more_collectives_than_stock_composers(tmp_path):
    def collectives(**options):
        group, counts = torch.distributed.distributed_c10d._get_default_group, []
        note = Hook(batch_start=lambda state: counts.append(group()._get_sequence_number_for_group()))
        options = {"save_folder": str(tmp_path / str(len(options))), "callbacks": [note], **options}
        trainer_for(classifier(), max_duration="4ba", device_train_microbatch_size=2, **options).fit()
        return counts[3] - counts[2]

    def main():
        rows = Images(48)
        ours = collectives(train_dataloader=spec_of(rows), global_train_batch_size=12, max_bad_rows=1)
        loader = torch.utils.data.DataLoader(rows, 6, sampler=dist.get_sampler(rows))
        return ours, collectives(trainer=composer.Trainer, train_dataloader=loader)

    ours, stock = on_ranks(2, main)[0]
    assert 0 < ours <= stock
