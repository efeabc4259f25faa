"""The Loader without Composer."""

import torch
from support import largest_difference, on_ranks, spec_of
from training import Images, classifier, weights_of

from loaderspec import Loader


def test_a_plain_ddp_loop_matches_one_process():
    def main():
        torch.distributed.init_process_group("gloo")
        module = classifier(dropout=0).module
        model, optimizer = torch.nn.parallel.DistributedDataParallel(module), torch.optim.SGD(module.parameters(), 0.1)
        loader = Loader(spec_of(Images(15)), 7, seed=1, filler=True)
        for x, y in loader.epochs(2):
            weight = loader.real_rows * loader.world_size / loader.global_rows
            (torch.nn.functional.cross_entropy(model(x), y) * weight).backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(module)

    assert largest_difference(on_ranks(1, main)[0], on_ranks(3, main)[1]) < 1e-5
