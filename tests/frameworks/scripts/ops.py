"""Holds PyTorch's ops and their gradients, with the batch split over the devices, to the CPU's."""

import copy

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
from torch import nn
from torch.nn import functional

CASES = {
    "batch norm": nn.BatchNorm2d(4),
    "group norm": nn.GroupNorm(2, 4),
    "layer norm": nn.LayerNorm(8),
    "transposed convolution": nn.ConvTranspose2d(4, 2, 3, 2),
    "pools": nn.Sequential(nn.AvgPool2d(3, 1, 1), nn.AdaptiveMaxPool2d(2)),
    "nearest": lambda x: functional.interpolate(x, (11, 5)),
    "bilinear": lambda x: functional.interpolate(x, (13, 5), mode="bilinear"),
    "corners": lambda x: functional.interpolate(x, (9, 15), mode="bilinear", align_corners=True),
    "attention": lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
    "index": lambda x: x[:, torch.tensor([3, 0, 3]).to(x.device)],
    "top k": lambda x: x.topk(3)[0].cumsum(-1),
    "activations": lambda x: functional.gelu(x) + functional.silu(x) + x.logsumexp(1, True),
}


def with_gradient(function, x):
    function = copy.deepcopy(function).to(x.device) if isinstance(function, nn.Module) else function
    result = function(x.requires_grad_())
    result.backward(torch.arange(result.numel()).cos().reshape(result.shape).to(x.device))
    torch_xla.sync()
    return result.detach().cpu(), x.grad.cpu()


torch_xla.runtime.use_spmd()
mesh = xs.get_1d_mesh("data")
torch.manual_seed(0)
images = torch.randn(4, 4, 8, 8)
for name, function in CASES.items():
    xs.mark_sharding(split := images.to("xla"), mesh, ("data", None, None, None))
    tolerance = 0.02 if name in ("attention", "transposed convolution") else 1e-4  # The MXU's bf16.
    actual, expected = with_gradient(function, split), with_gradient(function, images.clone())
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, msg=name)

first, second = (torch.randperm(16, device="xla").tolist() for _ in range(2))
assert sorted(first) == sorted(second) == list(range(16))
assert first != second
kept = functional.dropout(torch.ones(4096, device="xla"), 0.25).count_nonzero().item()
assert 0.7 < kept / 4096 < 0.8
print("all alike")
