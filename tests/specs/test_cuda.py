"""The CUDA path. These skip without a GPU."""

import pytest
import torch
from support import global_batches, largest_difference, spec_of
from training import Hook, Images, classifier, train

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
    [{"precision": "amp_bf16"}, {"precision": "amp_fp16"}, {"precision": "fp32", "parallelism_config": {"fsdp": {}}}],
)
def test_resume_is_bit_identical(tmp_path, options):
    options = {"device": "gpu", "data": spec_of(Images(48)), **options}
    expected = train(save_folder=str(tmp_path), save_interval="3ba", **options)
    assert largest_difference(expected, train(load_path=str(tmp_path / "ep0-ba3-rank0.pt"), **options)) == 0


@pytest.mark.parametrize("precision", ["fp32", "amp_bf16", "amp_fp16"])
def test_bit_exact_repeats_itself_and_trains_as_a_plain_run_does(precision):
    def weights(bit_exact):
        return train(classifier(norm=True), device="gpu", precision=precision, bit_exact=bit_exact)

    exact = weights(True)
    assert largest_difference(exact, weights(True)) == 0
    assert largest_difference(exact, weights(False)) < (1e-4 if precision == "fp32" else 0.05)
