"""Fine-tunes a language model from Hugging Face's `transformers` on every device of a TPU slice.

This is ordinary PyTorch/XLA. docs/frameworks.md says what to install.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
import transformers


def load(options):
    """The model, with dropout off, and a batch of Python's own manual for each step."""
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    shape = options.steps, options.batch, options.length
    count = torch.Size(shape).numel()
    tokens = tokenizer("".join(topics.values()), truncation=True, max_length=count)["input_ids"]
    return model, torch.tensor(tokens).reshape(shape)


def train(model, batches, options, update):
    """Yields each step's loss."""
    optimizer = torch.optim.SGD(model.parameters(), options.learning_rate)
    for tokens in batches:
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        update(optimizer)
        yield loss


def update_on_tpu(optimizer):
    """It averages the replicas' gradients, if there are replicas, and launches the whole step."""
    xm.optimizer_step(optimizer, barrier=True)


def move(model):
    """Moving a model to the device unties the weights that it shares."""
    model.to(torch_xla.device()).tie_weights()
    return model


def by_spmd(options):
    """One process drives every device, and XLA shares the work out."""
    xr.use_spmd()
    mesh = xs.get_1d_mesh("fsdp")
    model, batches = load(options)
    for weight in move(model).parameters():
        xs.mark_sharding(weight, mesh, (*[None] * (weight.ndim - 1), "fsdp"))
    batches = (xs.mark_sharding(x.to("xla"), mesh, ("fsdp", None)).global_tensor for x in batches)
    for step, loss in enumerate(train(model, batches, options, update_on_tpu), 1):
        print(f"step {step}: loss {loss.item():.4f}", flush=True)


def as_replica(rank, options):
    """Each device has a process, a copy of the model and a share of each batch."""
    model, batches = load(options)
    move(model)
    batches = (x.chunk(xr.world_size())[rank].to("xla") for x in batches)
    for step, loss in enumerate(train(model, batches, options, update_on_tpu), 1):
        mean = xm.all_reduce(xm.REDUCE_SUM, loss.detach(), scale=1 / xr.world_size()).item()
        xm.master_print(f"step {step}: loss {mean:.4f}", flush=True)


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--by", choices=["spmd", "launch"], default="spmd")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--batch", type=int, default=8, help="a multiple of the devices")
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--learning-rate", type=float, default=0.005)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options = parse()
    if options.by == "spmd":
        by_spmd(options)
    else:
        torch_xla.launch(as_replica, args=(options,))
