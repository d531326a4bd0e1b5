"""Check that two ranks update the weights as one process does on the full batch, then run the commands in `sys.argv`.

test_hardware.py runs this script under torchrun. The arguments of each command are separated by `|`.
"""

import copy
import sys

import torch
from test_methods import build_method_and_learner, generate_batch
from torch import nn

from hearabouts.cli import main
from hearabouts.training import distributed
from hearabouts.training.batches import Batch
from hearabouts.training.distributed.sync_batch_norm import synchronize_batch_norm

torch.manual_seed(0)
full_batches = [generate_batch(is_target=False), generate_batch(is_target=True)]
single_process_runs = {
    name: build_method_and_learner(name, "optimiser=sgd", "learning_rate=0.1") for name in ("dann", "mcd")
}
for method, learner in single_process_runs.values():
    for _ in range(3):
        method.update(full_batches, learner)

# The offset gives the two shards different statistics.
feature_maps = torch.randn(8, 2, 5, 5) + torch.arange(8)[:, None, None, None] % 2
batch_norm_network = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(27, 4))
batch_norm_network.extend([nn.BatchNorm1d(4, affine=False), nn.Linear(4, 4), nn.BatchNorm1d(4)])
nn.init.uniform_(batch_norm_network[1].weight, 0.5, 2)


def compute_gradients_and_buffers(network, inputs, use_bfloat16):
    with torch.autocast("cpu", enabled=use_bfloat16):
        network(inputs).float().exp().mean().backward()
    return {name: weight.grad for name, weight in network.named_parameters()} | dict(network.named_buffers())


with distributed.init_process_group():
    assert distributed.get_world_size() == 2
    shards = [
        Batch(*(tensor[distributed.get_rank() :: 2] for tensor in vars(batch).values())) for batch in full_batches
    ]
    for name, (_, expected_learner) in single_process_runs.items():
        method, learner = build_method_and_learner(name, "optimiser=sgd", "learning_rate=0.1")
        for _ in range(3):
            method.update(shards, learner)
        torch.testing.assert_close(
            learner.modules.state_dict(), expected_learner.modules.state_dict(), atol=1e-5, rtol=1e-4
        )
    for use_bfloat16, tolerance in ((False, 1e-4), (True, 0.1)):
        expected = compute_gradients_and_buffers(copy.deepcopy(batch_norm_network), feature_maps, use_bfloat16)
        with synchronize_batch_norm(synchronized_network := copy.deepcopy(batch_norm_network)):
            actual = compute_gradients_and_buffers(
                synchronized_network, feature_maps[distributed.get_rank() :: 2], use_bfloat16
            )
        rank_means = {name: distributed.all_gather_rows(value.float()[None]).mean(0) for name, value in actual.items()}
        torch.testing.assert_close(rank_means, expected, atol=tolerance / 5, rtol=tolerance, check_dtype=False)
    sys.exit(max(main(command.split("|")) for command in sys.argv[1:]))
