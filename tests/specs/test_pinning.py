"""When, and on which thread, batches are pinned; and the side stream. CUDA is mocked, so these run anywhere."""

import threading
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from support import Counter, Noisy, global_batches, spec_of

from loaderspec import DataError, Loader
from loaderspec.datasets import stream, synthetic
from loaderspec.specs._runtime import Driver, cursor_of, device
from loaderspec.trainer._trainer import default_precision


@pytest.fixture
def pinning_threads(monkeypatch):
    threads = set()

    def pin_memory(tensor):
        threads.add(threading.current_thread())
        return tensor

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    return threads


@pytest.mark.parametrize(
    ("spec", "workers"),
    [(spec_of(Noisy(20)), 0), (spec_of(Noisy(20)), 1), (stream.spec(Counter(20)), 0), (synthetic.spec(20, 2), 0)],
)
def test_batches_are_pinned_off_the_training_thread(pinning_threads, spec, workers):
    expected = global_batches(spec, 4)
    assert not pinning_threads
    assert global_batches(spec, 4, pin_memory=True, num_workers=workers) == expected
    assert pinning_threads
    assert threading.current_thread() not in pinning_threads
    assert not any(thread.is_alive() for thread in pinning_threads)


def test_an_error_waits_for_the_pinned_batches_before_it(pinning_threads):
    batches = iter(Loader(spec_of(Noisy(20, broken=[9]), shuffle=False), 4, pin_memory=True))
    assert [next(batches)[0].tolist() for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(DataError, match="Row 9"):
        next(batches)


@pytest.mark.parametrize(("kind", "is_pinned"), [("cpu", False), ("cuda", True)])
def test_a_trainer_pins_only_for_a_gpu(pinning_threads, kind, is_pinned):
    with Loader(spec_of(Noisy(20)), 4) as loader:
        cursor_of(loader).driver = Driver(0, 1, torch.device(kind))
        loader.peek()
    assert bool(pinning_threads) == is_pinned


def test_all_passes_share_one_side_stream(pinning_threads, monkeypatch, request):
    request.addfinalizer(device._side_stream.cache_clear)
    for name in "Stream", "current_stream":
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(device, "to_device", lambda batch, _: batch)
    spec = spec_of(Noisy(8))
    assert global_batches(spec, 4, epochs=3, device="cuda:1") == global_batches(spec, 4, epochs=3)
    torch.cuda.Stream.assert_called_once_with(1)
    assert torch.cuda.current_stream().wait_event.call_count == 6


def test_pinning_can_be_turned_off_on_a_gpu(pinning_threads):
    with Loader(spec_of(Noisy(20)), 4, pin_memory=False) as loader:
        cursor_of(loader).driver = Driver(0, 1, torch.device("cuda"))
        loader.peek()
    assert not pinning_threads


def test_tensors_whose_cells_overlap_are_pinned(monkeypatch):
    def into_the_same_strides(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", into_the_same_strides)
    for tensor in torch.arange(3).expand(4, 3), torch.arange(6).unfold(0, 3, 1), torch.ones(2, 3).T:
        assert torch.equal(device.pin({"values": tensor})["values"], tensor)


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [(9, torch.float32, "amp_bf16"), (8, torch.float16, "amp_bf16"), (7, torch.float32, None), (7, torch.half, "fp32")],
)
def test_a_gpus_default_precision(monkeypatch, capability, dtype, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (capability, 0))
    model = torch.nn.Linear(1, 1, dtype=dtype)
    assert default_precision({"model": model}) == expected
    assert default_precision({"model": model, "device": "cpu"}) is None
