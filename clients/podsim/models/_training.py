"""The reference transformer's training step, with clipping and AdamW, on a mesh."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from podsim._errors import PodsimError
from podsim.models import _attention, _layers, _setup, _weights
from podsim.models._config import Config, Kind, require_known, require_size
from podsim.models._matmuls import PRECISIONS
from podsim.models._setup import FOR_TRAINING, Mesh, Setup
from podsim.models._weights import Weights

NAMES = ("layer_input", "q", "k", "v", "context", "attn_out", "mlp_in", "mlp_out")

# What is kept besides each layer's input. The rest is computed again in the backward pass.
REMAT = {"full": (), "minimal": ("q", "k", "v", "attn_out", "mlp_in", "mlp_out")}

_MOST_MICRO_BATCHES = 1 << 16


def layout(config: Config) -> Weights:
    """A stage has each layer of its pattern, with its repeats stacked along a first dimension."""

    def stacked(kind: Kind, repeats: int) -> Any:
        return jax.tree.map(lambda x: x.stacked(repeats), _weights.layer(config, kind))

    stages = [
        [stacked(x, repeats) for x in pattern] for pattern, repeats in _weights.stages(config)
    ]
    return _weights.outside_layers(config) | {"stages": stages}


class Trainer:
    """`state = trainer.init(key)`, and then `state, metrics = trainer.step(state, tokens)`.

    Tokens are [batch, length + 1]. `train_step` is `step` before `jax.jit`.

    Args:
        mesh: The sizes of any of the axes `dcn_data`, `data`, `fsdp`, `expert`, `context` and
            `tensor`.
        remat: "full" keeps each layer's input, and "minimal" its matmuls' results too.
        save, offload: Further tensors to keep in HBM and on the host, of `layer_input`, `q`, `k`,
            `v`, `context`, `attn_out`, `mlp_in` and `mlp_out`.
        dtype: Of the computation. Weights and moments are f32.
        precision: With "fp8" or "int8", the layers' matmuls and their gradients are quantised.
        vmem_mib: What a kernel may take of VMEM. From 64, attention has larger blocks.
        attention: A causal kernel in place of splash. It gets one device's q, which is scaled, and
            its k and v, as [batch, head, position, width].
        micro_batches: Into how many a step cuts its batch. It adds up their gradients.
        abstract: Whether the mesh is without devices, for `podsim.estimate`.
    """

    __module__ = "podsim.models"

    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        *,
        remat: str = "full",
        save: Collection[str] = (),
        offload: Collection[str] = (),
        dtype: Any = jnp.bfloat16,
        precision: str = "bf16",
        vmem_mib: int | None = None,
        attention: Callable[[Array, Array, Array], Array] | None = None,
        learning_rate: float = 3e-4,
        micro_batches: int = 1,
        abstract: bool = False,
    ) -> None:
        require_size("The number of micro-batches", micro_batches, _MOST_MICRO_BATCHES)
        require_known("remat policy", [remat], REMAT)
        require_known("tensor to keep", [*save, *offload], NAMES)
        require_known("precision", [precision], PRECISIONS)
        devices = _setup.make_mesh(mesh, abstract=abstract)
        _setup.require_division(config, mesh, FOR_TRAINING)
        if attention and (
            config.window or config.sinks or config.attention_cap or mesh.get("context", 1) > 1
        ):
            raise PodsimError(
                "A kernel of your own is given no window, sinks, cap or context axis. Use a model "
                "and a mesh without them, or leave out `attention`."
            )
        self._setup = Setup(config, devices, FOR_TRAINING, dtype, precision, vmem_mib, attention)
        self._policy = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved={*REMAT[remat], *save}.difference(offload),
            names_which_can_be_offloaded=offload,
            offload_src="device",
            offload_dst="pinned_host",
        )
        self._micro_batches = micro_batches
        self._layout = layout(config)
        self._optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate))
        self._shardings = self._state_shardings()
        outputs = self._shardings, self._setup.sharding(())
        is_raised = vmem_mib and self._setup.is_on_tpu
        flags = {"xla_tpu_scoped_vmem_limit_kib": 1024 * (vmem_mib or 0)} if is_raised else None
        self.step = jax.jit(
            self.train_step, out_shardings=outputs, donate_argnums=0, compiler_options=flags
        )

    def init(self, key: Array) -> Any:
        def new_state(key: Array) -> Any:
            return self._state_of(_weights.draw(self._layout, key))

        return jax.jit(new_state, out_shardings=self._shardings)(key)

    def train_step(self, state: Any, tokens: Array) -> tuple[Any, dict[str, Array]]:
        self._setup.require_shape(len(tokens), tokens.shape[1] - 1)
        loss, gradients = self._gradients(state["weights"], self._setup.split(tokens, "batch"))
        updates, moments = self._optimizer.update(gradients, state["moments"], state["weights"])
        weights = optax.apply_updates(state["weights"], updates)
        return {"weights": weights, "moments": moments}, {"loss": loss}

    def shapes(self, batch: int, length: int) -> tuple[Any, jax.ShapeDtypeStruct]:
        """The arguments of `step`, with their shardings and without data."""
        self._setup.require_shape(batch, length)
        state = jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            self._state_shapes,
            self._shardings,
        )
        rows = self._setup.sharding((batch,), "batch")
        return state, jax.ShapeDtypeStruct((batch, length + 1), "i4", sharding=rows)

    def _gradients(self, weights: Weights, tokens: Array) -> Any:
        """After the loss."""
        count, of_batch = self._micro_batches, jax.value_and_grad(self._loss)
        if count == 1:
            return of_batch(weights, tokens)
        if len(tokens) % (parts := count * self._setup.parts("batch")):
            raise PodsimError(
                f"A batch of {len(tokens)} does not divide into {count} micro-batches on this "
                f"mesh. Use a multiple of {parts}."
            )

        def add(totals: Any, batch: Array) -> tuple[Any, None]:
            return jax.tree.map(lambda x, y: x + y / count, totals, of_batch(weights, batch)), None

        batches = tokens.reshape(-1, count, tokens.shape[1]).swapaxes(0, 1)
        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, weights)
        return lax.scan(add, zeros, self._setup.split(batches, None, "batch"))[0]

    def _loss(self, weights: Weights, tokens: Array) -> Array:
        """The mean cross-entropy of each next token."""
        setup, inputs, targets = self._setup, tokens[:, :-1], tokens[:, 1:]
        positions = jnp.arange(inputs.shape[1])
        if setup.parts("queries") > 1:
            positions = jnp.asarray(
                _attention.balanced_order(len(positions), setup.parts("queries"))
            )
            inputs, targets = (setup.split(x[:, positions], "batch") for x in (inputs, targets))

        def layer(x: Array, weights: Weights, kind: Kind) -> Array:
            apply = _layers.Layer(weights, kind, positions, setup)
            return apply(x, apply.attend)

        def period(pattern: list[Kind], x: Array, each: list[Weights]) -> tuple[Array, None]:
            for kind, weights in zip(pattern, each, strict=True):
                # Within one turn of a scan, XLA would keep what a later layer's gradient repeats.
                options = {"prevent_cse": len(pattern) > 1, "policy": self._policy}
                x = jax.checkpoint(functools.partial(layer, kind=kind), **options)(x, weights)
            return x, None

        x = _layers.embed(weights, inputs, positions, setup)
        for (pattern, _), stage in zip(
            _weights.stages(setup.config), weights["stages"], strict=True
        ):
            x, _ = lax.scan(functools.partial(period, pattern), x, stage)
        likelihoods = jax.nn.log_softmax(_layers.logits(weights, x, setup).astype(jnp.float32))
        return -(jax.nn.one_hot(targets, likelihoods.shape[-1]) * likelihoods).sum(-1).mean()

    def _state_of(self, weights: Weights) -> Any:
        return {"weights": weights, "moments": self._optimizer.init(weights)}

    @functools.cached_property
    def _state_shapes(self) -> Any:
        weights = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, "f4"), self._layout)
        return jax.eval_shape(self._state_of, weights)

    def _state_shardings(self) -> Any:
        weights = jax.tree.map(lambda x: self._setup.sharding(x.shape, *x.names), self._layout)
        moments = optax.tree_map_params(
            self._optimizer,
            lambda _, sharding: sharding,
            self._state_shapes["moments"],
            weights,
            transform_non_params=lambda _: self._setup.sharding(()),
        )
        return {"weights": weights, "moments": moments}
