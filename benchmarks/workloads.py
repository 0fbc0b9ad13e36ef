"""Each row of a table of measurements, as the JAX programs that were measured."""

import csv
import dataclasses
import itertools
import math
import re
from pathlib import Path

import gpus
import jax
import jax.numpy as jnp
import kernels
import numpy as np
from gpus import NotModelledError
from jax import lax
from jax.sharding import AbstractMesh, AxisType
from operations import OPERATIONS

from chip_worker.hardware import Slice, generations, parse_slice
from pod_controller.compiler.frontend import meshes
from pod_proto.compiler_pb2 import CompileRequest
from podsim import PodsimError
from podsim._jax import target
from podsim._plan import serving, training
from podsim._sdk import estimates
from podsim.models import Config, load_config

# The runs of MaxText, and the memory that they took, are for `maxtext.py`. So `energy.py` has one.
TABLES = [
    path
    for path in sorted((Path(__file__).parent / "reference").glob("*.csv"))
    if path.stem not in ("energy", "hbm", "maxtext")
]

DTYPES = {
    "": "bfloat16",
    "bf16": "bfloat16",
    "f16": "float16",
    "f32": "float32",
    "fp8": "float8_e4m3fn",
    "s8": "int8",
    "s32": "int32",
}


@dataclasses.dataclass
class Workload:
    """Its time is the sum of its programs' times, each with a weight, and the host's overhead."""

    slice: Slice
    programs: list[tuple[float, CompileRequest]]
    host_seconds: float = 0.0


def read_rows(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        rows = [
            {name.strip(): (text or "").strip() for name, text in row.items() if name}
            for row in csv.DictReader(file)
        ]
    return [row for row in rows if any(row.values())]


def measured(row):
    """In the row's own unit, or None."""
    text = row.get("time_us") or row.get("measured_us") or row.get("step_s")
    text = text or row.get("seconds") or row.get("step_seconds")
    return float(text) if text else None


def unit_of(row):
    """In seconds."""
    return 1 if any(column in row for column in ("gpu", "layers", "phase")) else 1e-6


def set_of(row):
    """The kind of a row, and the name of the measurements that it was published with."""
    if "gpu" in row and "op" in row:
        return "nccl", row["gpu"] + (" between nodes" if int(row.get("nodes") or 1) > 1 else "")
    if "gpu" in row:
        has_experts = int(row["ep"]) > 1
        return "gpu experts" if has_experts else "gpu dense", f"{row.get('set', '')} {row['gpu']}"
    if "kernel" in row:
        return "kernel", f"{row['kernel'].removeprefix('tokamax_')} {row['generation']}"
    if "phase" in row:
        return "serving", f"{row['model']} {row['phase']}"
    kinds = {"layers": "training", "group_size": "collective"}
    kinds |= {column: column for column in ("program", "operation")}
    kind = next((kind for column, kind in kinds.items() if column in row), "memory")
    return row.get("mode", kind), row.get("set") or row.get("program", "")


def workload(row):
    """Raises KeyError or ValueError for a row that describes no program known here."""
    if "gpu" in row and "op" in row:
        return gpu_collective(row)
    if "gpu" in row:
        slice_, request = gpus.training_step(row)
        return Workload(slice_, [(1, request)])
    if "kernel" in row:
        return kernel(row)
    if "program" in row:
        return PROGRAMS[row["program"]](row)
    if "operation" in row:
        return operation(row)
    if "layers" in row:
        return training_step(row)
    if "phase" in row:
        return serving_step(row)
    if "mode" in row:
        return matmul(row)
    return collective(row) if "group_size" in row else memory(row)


def training_step(row):
    columns = "layers d_model d_ff gated_mlp q_heads kv_heads head_dim vocab tied_embed"
    config = Config(*(int(row[name]) for name in columns.split()), one_hot=True)
    slice_ = parse_slice(f"{row['gen']}:{row['topology']}", int(row["slices"]))
    mesh = {name: int(size) for name, size in (each.split("=") for each in row["mesh"].split())}
    if "dcn_fsdp" in mesh:  # The leading axis spans whatever slices are left.
        mesh["fsdp"] = mesh.get("fsdp", 1) * mesh.pop("dcn_fsdp")
    options = {name: row[name].split() for name in ("save", "offload")} | {"remat": row["remat"]}
    if row.get("set") == "maxtext_2023":
        config = dataclasses.replace(config, parallel=True, shared_norm=True, head_norms=True)
        options |= {"vmem_mib": None, "attention": kernels.flash_of_2023}
    work = training.Training(config, int(row["global_batch"]), int(row["seq_len"]))
    return Workload(slice_, [(1, work.request(slice_, mesh, **options))])


def serving_step(row):
    """How full a cache was is not on record. It is half full on average, while it is filled."""
    try:
        config = load_config(row["model"])
    except PodsimError as error:
        raise NotModelledError("the model") from error
    if not row["length"]:
        raise NotModelledError("the prompt's length")
    slice_, length = parse_slice(row["slice"]), int(row["length"])
    mesh = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", row["sharding"])}
    weights, cache = (row[name].split()[0] for name in ("weight_dtype", "kv_dtype"))
    precision = "int8" if "int8 matmuls" in row.get("note", "") else "bf16"
    model = serving.Model(config, weights, cache, precision)
    length = -(-length // 2) if row["phase"] == "decode" else length
    mesh = mesh or serving.meshes_of(config, slice_)[0]
    return Workload(
        slice_, [(1, model.request(slice_, mesh, row["phase"], int(row["batch"]), length))]
    )


def dtype_of(row):
    return jnp.dtype(DTYPES.get(row["dtype"], row["dtype"]))


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def on_one_device(row, *programs):
    slice_ = parse_slice(f"{row['gen']}:{'x'.join('1' * generations()[row['gen']].dimensions)}")
    with target.lowering_for(slice_.chip):
        lowered = [(weight, estimates.lower(f, shapes)[0]) for weight, f, shapes in programs]
    return Workload(
        slice_, [(weight, estimates.request_for(x, slice_, [0])) for weight, x in lowered]
    )


def kernel(row):
    if row["kernel"] in kernels.SPARSE:
        raise NotModelledError("the mask")
    shapes, blocks = kernels.settings(row["shapes"]), kernels.settings(row["block_sizes"])
    function, arguments = kernels.KERNELS[row["kernel"]](shapes, blocks)
    flags = kernels.FLAGS.get((row["kernel"], row["generation"]))
    jitted = jax.jit(function, compiler_options=flags)
    work = on_one_device({"gen": row["generation"]}, (1, jitted, arguments))
    return dataclasses.replace(work, host_seconds=kernels.HOST_SECONDS[row["timing"]])


def matmul(row):
    (m, k, n), dtype = (int(row[side]) for side in "mkn"), dtype_of(row)
    result = jnp.int32 if jnp.issubdtype(dtype, jnp.integer) else dtype
    result = jnp.bfloat16 if dtype.itemsize == 1 and result != jnp.int32 else result

    def product(x, y):
        return lax.dot(x, y, preferred_element_type=result)

    def shapes(*leading):
        return [jax.ShapeDtypeStruct((*leading, *shape), dtype) for shape in ((m, k), (k, n))]

    def streamed(turns):
        return lambda *xs: lax.map(lambda pair: product(*pair), xs), shapes(turns)

    def warm(turns):
        def repeat(x, y):
            return lax.fori_loop(0, turns, lambda *_: product(x, y), jnp.zeros((m, n), result))

        return repeat, shapes()

    if row["mode"] == "cold":
        return on_one_device(row, (1, product, shapes()))
    # One more turn of a loop. Whole tiles of turns keep the stacked operands free of padding.
    loop = {"streamed": streamed, "warm": warm}[row["mode"]]
    return on_one_device(row, (1 / 8, *loop(16)), (-1 / 8, *loop(8)))


def rms_norm(x):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)).astype(x.dtype)


# The function, and how many operands it has.
MEMORY_OPS = {
    "add": (jnp.add, 2),
    "add_scalar": (lambda x: x + 1, 1),
    "copy": (jnp.copy, 1),
    "read": (jnp.max, 1),
    "rmsnorm": (rms_norm, 1),
    "softmax": (jax.nn.softmax, 1),
    "swiglu": (lambda gate, up: jax.nn.silu(gate) * up, 2),
}


def memory(row):
    (function, count), dtype = MEMORY_OPS[row["op"]], dtype_of(row)
    if row["shape"].replace("x", "").isdigit():
        shape = tuple(map(int, row["shape"].split("x")))
    else:  # Only a size is known.
        arrays = count + (row["op"] != "read")
        shape = (int(row["bytes_moved"]) // arrays // dtype.itemsize,)
    return on_one_device(row, (1, function, [jax.ShapeDtypeStruct(shape, dtype)] * count))


def operation(row):
    slice_ = parse_slice(f"{row['gen']}:{row['topology']}")
    shape, count = tuple(map(int, row["shape"].split("x"))), int(row.get("count") or 0)
    programs = OPERATIONS[row["operation"]](shape, dtype_of(row), count, slice_.devices)
    requests = []
    for weight, function, shapes in programs:
        module, mesh = estimates.lower(function, shapes)
        devices = meshes.place(mesh, slice_)
        requests.append((weight, estimates.request_for(module, slice_, devices)))
    return Workload(slice_, requests, 1e-6 * float(row.get("host_us") or 0))


def decode_layer(x, weights, keys, values):
    """One layer of Llama 3 8B, for one token of each sequence. The caller extends the cache."""
    qkv, out, gate_up, down = weights
    batch = len(x)
    q, k, v = jnp.split(rms_norm(x) @ qkv, [32 * 128, 40 * 128], axis=-1)
    q = q.reshape(batch, 8, 4, 128)
    scores = jnp.einsum("bkgd,btkd->bkgt", q, keys, preferred_element_type=jnp.float32)
    shares = jax.nn.softmax(scores / 128**0.5).astype(x.dtype)
    context = jnp.einsum("bkgt,btkd->bkgd", shares, values)
    x += context.reshape(batch, -1) @ out
    gate, up = jnp.split(rms_norm(x) @ gate_up, 2, axis=-1)
    return x + (jax.nn.silu(gate) * up) @ down, k, v


def decode_layer_cold(row):
    batch, length = int(row["batch"]), int(row["length"])
    weights = [bf16(4096, 48 * 128), bf16(4096, 4096), bf16(4096, 28672), bf16(14336, 4096)]
    cache = bf16(batch, length, 8, 128)
    shapes = [bf16(batch, 4096), weights, cache, cache]
    return on_one_device({"gen": "v5e"} | row, (1, decode_layer, shapes))


def causal_attention(q, k, v):
    _, length, _, size = q.shape
    scores = jnp.einsum("btnh,bsnh->bnts", q, k) / size**0.5
    scores = jnp.where(jnp.tri(length, dtype=bool), scores.astype(jnp.float32), -1e30)
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores).astype(v.dtype), v)


def attention_forward(row):
    heads, size = map(int, row["size"].split("x"))
    shapes = [bf16(int(row["batch"]), int(row["length"]), heads, size)] * 3
    work = on_one_device({"gen": "v5p"} | row, (1, causal_attention, shapes))
    return dataclasses.replace(work, host_seconds=400e-6)  # These rows were timed by a host.


PROGRAMS = {"decode_layer_cold": decode_layer_cold, "attention_forward": attention_forward}


def shift(x):
    size = lax.axis_size("group")
    return lax.ppermute(x, "group", [(at, (at + 1) % size) for at in range(size)])


COLLECTIVES = {
    "all_gather": lambda x: lax.all_gather(x, "group", tiled=True),
    "all_reduce": lambda x: lax.psum(x, "group"),
    "all_to_all": lambda x: lax.all_to_all(x, "group", 0, 0, tiled=True),
    "collective_permute": shift,
    "ppermute": shift,
    "reduce_scatter": lambda x: lax.psum_scatter(x, "group", tiled=True),
}


def collective(row):
    size, groups, dtype = int(row["group_size"]), int(row["groups"]), dtype_of(row)
    name = f"{row['gen']}:{row['topology']}"
    crosses_slices = row["network"] == "dcn"
    slices = max(2, size * groups // parse_slice(name).devices) if crosses_slices else 1
    slice_ = parse_slice(name, slices)
    wraps = tuple(axis in row["wrap"].split() or row["wrap"] == "all" for axis in "xyz")
    slice_ = dataclasses.replace(slice_, wraparound=wraps[: len(slice_.topology)])
    devices = group_devices(slice_, size, crosses_slices)[: groups * size]
    elements = int(row["in_bytes_per_device"]) // dtype.itemsize
    return in_groups(row["op"], slice_, np.reshape(devices, (groups, size)), elements, dtype)


def gpu_collective(row):
    """Its `bytes` are of an all-gather's output, and of any other's input."""
    if row["op"] not in COLLECTIVES:
        raise NotModelledError("the collective")
    slice_ = gpus.cluster(row)
    piece = max(int(row["bytes"]) // 2 // slice_.devices, 1)
    elements = piece if row["op"] == "all_gather" else piece * slice_.devices
    return in_groups(row["op"], slice_, np.arange(slice_.devices)[None], elements, jnp.bfloat16)


def in_groups(op, slice_, devices, elements, dtype):
    """`devices` has a row for each group."""
    (groups, size), spec = devices.shape, jax.P(("others", "group"))
    mesh = AbstractMesh((groups, size), ("others", "group"), (AxisType.Auto,) * 2)
    x = jax.ShapeDtypeStruct(
        (groups * size * elements,), dtype, sharding=jax.NamedSharding(mesh, spec)
    )
    function = jax.shard_map(
        COLLECTIVES[op], mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    module, _ = estimates.lower(function, [x])
    return Workload(slice_, [(1, estimates.request_for(module, slice_, devices.ravel().tolist()))])


def group_devices(slice_, size, crosses_slices):
    """Devices in an order that puts each group on the fewest whole axes that will hold it."""
    grid = slice_.device_grid
    core, *torus, across = range(len(grid))
    choices = [axes for count in (1, 2, 3) for axes in itertools.combinations(torus, count)]
    choices = [(across,)] * crosses_slices + choices + [(core, *axes) for axes in choices]
    spanned = next((axes for axes in choices if math.prod(grid[a] for a in axes) == size), ())
    order = [axis for axis in reversed(range(len(grid))) if axis not in spanned] + list(spanned)
    return np.arange(slice_.devices).reshape(grid, order="F").transpose(order).ravel().tolist()
