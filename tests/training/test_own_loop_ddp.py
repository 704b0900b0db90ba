"""`wta_loss` in a custom data-parallel loop, on two local processes."""

import copy
import datetime
import os
import sys

import pytest
import torch
from custom_policy import ACTIONS, CONDITIONS, wrap_policy
from helpers import randomize_weights, sample_normal
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import wtaflow

WORLD_SIZE = 2


class TrainingStep(nn.Module):
    """Computes the loss inside its forward pass, as a Lightning module does."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, rank):
        return compute_loss(self.model, rank)


def compute_loss(model, rank):
    generator = torch.Generator().manual_seed(rank)
    data = ACTIONS + sample_normal(*ACTIONS.shape, seed=rank)
    return wtaflow.wta_loss(model, data, CONDITIONS, candidates=2, precision="fp32", generator=generator)


def pop_gradients(model):
    gradients = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    model.zero_grad()
    return gradients


def check_rank(rank, directory):
    from accelerate import Accelerator

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(WORLD_SIZE), MASTER_ADDR="127.0.0.1"
    )
    store = distributed.FileStore(str(directory / "store"), WORLD_SIZE)
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=WORLD_SIZE, timeout=timeout)
    original = wrap_policy().eval()
    original.backbone.module.spare.requires_grad_(False)  # DDP requires a gradient for every other weight.
    randomize_weights(original.conditioner)
    local_gradients = []
    for each_rank in range(WORLD_SIZE):
        compute_loss(original, each_rank).backward()
        local_gradients.append(pop_gradients(original))
    expected = sum(local_gradients) / WORLD_SIZE

    accelerator = Accelerator(cpu=True)
    ddp = DistributedDataParallel(copy.deepcopy(original), find_unused_parameters=True)
    prepared = accelerator.prepare(copy.deepcopy(original))
    assert isinstance(prepared, DistributedDataParallel)
    for model in (ddp, ddp.module, prepared, accelerator.unwrap_model(prepared)):
        accelerator.backward(compute_loss(model, rank))
        torch.testing.assert_close(pop_gradients(model), expected)
    with ddp.no_sync():
        compute_loss(ddp.module, rank).backward()
    torch.testing.assert_close(pop_gradients(ddp), local_gradients[rank])
    if rank == 0:  # Validation on one rank must not wait for the other.
        with torch.no_grad():
            assert compute_loss(ddp.module, rank).isfinite()

    parent = DistributedDataParallel(TrainingStep(copy.deepcopy(original)))
    parent(rank).backward()
    torch.testing.assert_close(pop_gradients(parent), expected)
    with pytest.raises(wtaflow.WtaflowError, match="wraps a TrainingStep that contains the model"):
        compute_loss(parent.module.model, rank)
    part = DistributedDataParallel(original.backbone.module)
    with pytest.raises(wtaflow.WtaflowError, match=f"wraps only the model's {type(part.module).__name__}"):
        compute_loss(original, rank)
    distributed.barrier()
    distributed.destroy_process_group()


def test_gradients_are_averaged_over_ranks_with_ddp_and_accelerate(tmp_path):
    torch.multiprocessing.spawn(check_rank, args=(tmp_path,), nprocs=WORLD_SIZE)


def test_wta_loss_rejects_plain_module():
    with pytest.raises(wtaflow.WtaflowError, match="must be a FlowModel, not a Linear"):
        compute_loss(nn.Linear(2, 2), 0)
