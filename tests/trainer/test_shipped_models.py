"""What can be known on a CPU of how the shipped models run under a GPU's deterministic kernels."""

import re

import pytest
import torch
from shipped import MODELS, model_and_data
from support import ROOT
from torch.utils._python_dispatch import TorchDispatchMode
from training import train

from loaderspec.models.classifiers import mnist_classifier

# Those that `torch.use_deterministic_algorithms` lists as raising on CUDA.
RAISING = re.compile(
    r"(_adaptive_avg_pool[23]d|avg_pool3d|adaptive_max_pool2d|max_pool3d_with_indices|fractional_max_pool.d|"
    r"upsample_(linear1|bicubic2|trilinear3)d|reflection_pad.d|_ctc_loss|grid_sampler_.d)_backward|"
    r"max_unpool.d|nll_loss2d_forward|put_?|histc|median|scatter_reduce"
)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        is_a_sum_of_floats = name == "cumsum" and args[0].is_floating_point()
        has_weights = name == "bincount" and len(args) > 1 and args[1] is not None
        if RAISING.fullmatch(name) or is_a_sum_of_floats or has_weights:
            self.found.add(name)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow_except("resnet18", "hf_*", "tiny_*", "forecaster", "tabular_mlp")
def test_a_step_and_an_evaluation_use_no_kernel_that_a_gpu_would_refuse(name, tmp_path):
    model, data = model_and_data(name, tmp_path)
    options = {"global_train_batch_size": 4, "max_duration": "1ba", "eval_subset_num_batches": 1}
    with Watch() as watch:
        train(model, data, eval_dataloader={"train": data}, lr=1e-4, bit_exact=True, **options)
    assert not watch.found


def test_every_model_of_the_manual_is_among_them():
    table = (ROOT / "docs/yaml.md").read_text().partition("| Model | Options |")[2].partition("\n\n")[0]
    assert {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])} == set(MODELS)


@pytest.mark.parametrize("size", [(24, 24), (7, 10), (2, 3)])
def test_the_mnist_classifier_pools_as_torch_does(size):
    images, pool = torch.rand(2, 3, *size), mnist_classifier().module[5]
    assert torch.allclose(pool(images), torch.nn.AdaptiveAvgPool2d(4)(images), atol=1e-6)
