"""All that needs a GPU. `make test-gpu` runs it with the torch that is installed, and with no network."""

import os
import subprocess
import sys
import time

import pytest
import torch
from composer.devices import DeviceGPU
from composer.models import ComposerClassifier
from relay import free_port
from shipped import MODELS, model_and_data
from support import global_batches, largest_difference, spec_of
from torch import nn
from training import Hook, Images, classifier, train, trainer_for

from loaderspec import Loader
from loaderspec.datasets import synthetic

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_prefetch_runs_on_a_side_stream_and_changes_no_value():
    streams = []
    spec = synthetic.spec(200, (4096,))
    on_device = spec._replace(prefetch_fn=lambda batch: streams.append(torch.cuda.current_stream()) or batch)
    assert global_batches(on_device, 16, device="cuda") == global_batches(spec, 16)
    assert torch.cuda.current_stream() not in streams
    assert Loader(spec, 16, pin_memory=True).peek()[0].is_pinned()


def test_without_a_prefetch_fn_only_microbatches_are_on_the_device():
    places = set()
    whole = Hook(
        after_dataloader=lambda state: places.add(("batch", state.batch[0].is_pinned())),
        before_forward=lambda state: places.add(("microbatch", state.batch[0].is_cuda)),
    )
    train(device="gpu", callbacks=[whole])
    assert places == {("batch", True), ("microbatch", True)}


@pytest.mark.parametrize(
    "options",
    [
        *({"precision": precision} for precision in (None, "fp32", "amp_bf16", "amp_fp16")),
        *({"parallelism_config": {"fsdp": {"state_dict_type": kind}}} for kind in ("full", "sharded")),
    ],
)
def test_resume_is_bit_identical(tmp_path, options):
    options = {"device": "gpu", "data": spec_of(Images(48)), **options}
    expected = train(save_folder=str(tmp_path), save_interval="3ba", **options)
    [checkpoint] = tmp_path.glob("ep0-ba3*")
    assert largest_difference(expected, train(load_path=str(checkpoint), **options)) == 0


@pytest.mark.parametrize("precision", ["fp32", "amp_bf16", "amp_fp16"])
def test_bit_exact_repeats_itself_and_trains_as_a_plain_run_does(precision):
    def weights(bit_exact):
        return train(classifier(norm=True), device="gpu", precision=precision, bit_exact=bit_exact)

    exact = weights(True)
    assert largest_difference(exact, weights(True)) == 0
    assert largest_difference(exact, weights(False)) < (1e-4 if precision == "fp32" else 0.05)


class Boxed:
    """A user's batch that moves itself."""

    def __init__(self, values):
        self.values = values

    def to(self, device, **options):
        return Boxed(self.values.to(device, **options))


@pytest.mark.parametrize("kind", ["plain", "expanded", "sparse", "boxed"])
@pytest.mark.parametrize("workers", [0, 2])
def test_no_batch_is_overwritten_while_a_busy_stream_has_yet_to_read_it(kind, workers):
    def collate(rows):
        expanded = torch.tensor(rows, dtype=torch.float32)[:, None].expand(-1, 1 << 16)
        whole = expanded.contiguous()
        return {"plain": whole, "expanded": expanded, "sparse": whole[:, :64].to_sparse(), "boxed": Boxed(whole)}[kind]

    spec, load, means = spec_of(list(range(400)), shuffle=False, collate_fn=collate), torch.eye(4096, device="cuda"), []
    for batch in Loader(spec, 4, device="cuda", num_workers=workers):
        # Queued and never waited for, so that the host runs far ahead of the device.
        load = load @ load
        means.append((batch.values if kind == "boxed" else batch.to_dense()).mean(1))
    assert torch.cat(means).round().tolist() == list(range(400))


def test_pinning_can_be_turned_off():
    pinned = set()
    train(
        device="gpu",
        pin_memory=False,
        callbacks=[Hook(after_dataloader=lambda state: pinned.add(state.batch[0].is_pinned()))],
    )
    assert pinned == {False}


def test_the_default_precision_is_bf16():
    precision = trainer_for(classifier(), device="gpu").state.precision.value
    assert precision == ("amp_bf16" if torch.cuda.get_device_capability()[0] >= 8 else "amp_fp16")


class Hungry(nn.Linear):
    """Needs a fifth of the device's memory for each row."""

    def forward(self, rows):
        torch.empty(len(rows) * torch.cuda.mem_get_info()[1] // 5, dtype=torch.uint8, device=rows.device)
        return super().forward(rows)


def test_auto_microbatching_meets_a_real_lack_of_memory_and_keeps_the_gradient():
    def weights(kind, **options):
        torch.manual_seed(0)
        return train(ComposerClassifier(kind(6, 3), 3), device="gpu", precision="fp32", **options)

    sizes = set()
    note = Hook(batch_end=lambda state: sizes.add(state.device_train_microbatch_size))
    found = weights(Hungry, device_train_microbatch_size="auto", callbacks=[note])
    torch.cuda.empty_cache()
    assert max(sizes) < 5
    assert largest_difference(found, weights(nn.Linear, device_train_microbatch_size=12)) < 1e-5


@pytest.mark.parametrize("name", MODELS)
def test_every_shipped_model_repeats_its_bits(name, tmp_path):
    def weights():
        options = {"global_train_batch_size": 4, "max_duration": "2ba", "lr": 1e-4}
        return train(*model_and_data(name, tmp_path), device="gpu", bit_exact=True, **options)

    assert largest_difference(weights(), weights()) == 0
    assert not torch.are_deterministic_algorithms_enabled()


def test_two_ranks_that_share_the_device_give_the_bits_of_one(tmp_path):
    def weights(world):
        shared = {"WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "NODE_RANK": 0, "MASTER_ADDR": "127.0.0.1"}
        shared |= {"MASTER_PORT": free_port(), "PYTHONPATH": os.pathsep.join(sys.path)}
        each = (
            {name: str(value) for name, value in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()}
            for rank in range(world)
        )
        ranks = [
            subprocess.Popen([sys.executable, __file__, tmp_path / "weights.pt"], env=os.environ | own) for own in each
        ]
        deadline = time.monotonic() + 120
        try:
            assert [rank.wait(deadline - time.monotonic()) for rank in ranks] == [0] * world
        finally:
            for rank in ranks:
                rank.kill()
        return torch.load(tmp_path / "weights.pt")

    assert largest_difference(weights(1), weights(2)) == 0


if __name__ == "__main__":
    # A rank of the test above. NCCL refuses two ranks on one device.
    torch.distributed.init_process_group("gloo")
    trained = train(classifier(norm=True), device=DeviceGPU(device_id=0), bit_exact=True)
    if torch.distributed.get_rank() == 0:
        torch.save(trained, sys.argv[1])
