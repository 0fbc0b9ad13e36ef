"""Trains a CNN with batch norm on the CPU and on TPUs, and prints both lists of losses as JSON."""

import copy
import json
import sys

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import nn
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel


def model_and_batches():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(16, 16, 3, groups=16), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()),
        *(nn.LayerNorm(64), nn.Linear(64, 6)),
    )
    return model, [(torch.randn(32, 3, 8, 8), torch.randint(6, (32,)))] * 5


def train(model, batches, shares=1):
    """With `shares`, each part of a batch is normalised alone, as a replica's is."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9), []
    for images, labels in batches:
        optimizer.zero_grad()
        logits = torch.cat([model(part) for part in images.chunk(shares)])
        loss = nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        losses.append(loss.item())
    return losses


def on_one_device(model, batches):
    return train(model.to("xla"), MpDeviceLoader(batches, torch_xla.device()))


def by_spmd(model, batches):
    mesh = xs.Mesh(range(4), (2, 2), ("data", "model"))
    xs.mark_sharding(model.to("xla")[-1].weight, mesh, (None, "model"))
    rows = xs.ShardingSpec(mesh, ("data", None, None, None))
    return train(model, MpDeviceLoader(batches, torch_xla.device(), input_sharding=rows))


def by_fsdp(model, batches):
    """Four devices do not divide the last layer's six rows."""
    mesh = xs.get_1d_mesh("fsdp")
    rows = xs.ShardingSpec(mesh, ("fsdp", None, None, None))
    model = SpmdFullyShardedDataParallel(model, mesh=mesh)
    return train(model, MpDeviceLoader(batches, torch_xla.device(), input_sharding=rows))


def as_replica(rank):
    dist.init_process_group("xla", init_method="xla://")
    model, batches = model_and_batches()
    shares = [tuple(x.chunk(4)[rank].to("xla") for x in batch) for batch in batches]
    results = {"cpu": train(copy.deepcopy(model), batches, shares=4)}
    wrappers = {
        "ddp": lambda x: nn.parallel.DistributedDataParallel(x, gradient_as_bucket_view=True),
        "fsdp": XlaFullyShardedDataParallel,
    }
    for name, wrap in wrappers.items():
        losses = train(wrap(copy.deepcopy(model).to("xla")), shares)
        results[name] = xm.mesh_reduce(name, torch.tensor(losses), sum).div(4).tolist()
    xm.master_print(json.dumps(results))


def main(ways):
    if ways != [on_one_device]:
        xr.use_spmd()
    xr.global_runtime_device_count()  # torch needs its devices before the first backward pass.
    results = {way.__name__: way(*model_and_batches()) for way in ways}
    print(json.dumps(results | {"cpu": train(*model_and_batches())}))


if __name__ == "__main__":
    if sys.argv[1] == "launch":
        torch_xla.launch(as_replica)
    else:
        main([by_spmd, by_fsdp] if sys.argv[1] == "spmd" else [on_one_device])
