"""An ensemble in JAX, in each of the forms that can be the fastest.

All of them compile one `scan` over the steps, take gradients by `vmap`, shuffle, use every row, and
return the losses. The shuffled row numbers are made before the clock starts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from ensemble_tasks import BATCH, Task
from jax import lax
from torch import Tensor, nn
from torch.func import stack_module_state

# On a CPU, JAX runs small products on one core. With a device for each core it uses them all.
CORES = torch.get_num_threads()
jax.config.update("jax_num_cpu_devices", CORES)

Weights = dict[str, jax.Array]


@dataclass(frozen=True)
class Form:
    """The members are shared among `devices`, and each trains `block` of them at a time."""

    features_first: bool = True
    devices: int = 1
    block: int | None = None

    def __str__(self) -> str:
        layout = "[features, batch]" if self.features_first else "[batch, features]"
        return f"{layout}, {self.devices} device(s), blocks of {self.block or 'all'}"


def forms(members: int, device: torch.device) -> list[Form]:
    found = []
    for devices in sorted({1, CORES if device.type == "cpu" else 1}):
        found += [Form(True, devices), Form(False, devices)]
        each = -(-members // devices)
        found += [Form(True, devices, n) for n in (5, 25, 100) if n < each and not each % n]
    return found


class Layers:
    relu, sigmoid, tanh = map(staticmethod, (jax.nn.relu, jax.nn.sigmoid, jnp.tanh))

    def __init__(self, features_first: bool) -> None:
        self.axis = 0 if features_first else 1

    def _along(self, vector: jax.Array) -> jax.Array:
        return jnp.expand_dims(vector, 1 - self.axis)

    def linear(self, w: Weights, name: str, x: jax.Array) -> jax.Array:
        weight = w[f"{name}.weight"]
        return (x @ weight.T if self.axis else weight @ x) + self._along(w[f"{name}.bias"])

    def _norm(self, w: Weights, name: str, x: jax.Array, axis: int) -> jax.Array:
        centred = x - x.mean(axis, keepdims=True)
        normal = centred * lax.rsqrt((centred * centred).mean(axis, keepdims=True) + 1e-5)
        return normal * self._along(w[f"{name}.weight"]) + self._along(w[f"{name}.bias"])

    def layer_norm(self, w: Weights, name: str, x: jax.Array) -> jax.Array:
        return self._norm(w, name, x, self.axis)

    def batch_norm(self, w: Weights, name: str, x: jax.Array) -> jax.Array:
        return self._norm(w, name, x, 1 - self.axis)

    def embedding(self, w: Weights, name: str, codes: jax.Array) -> jax.Array:
        """As a product with one-hot columns, whose gradient needs no scatter."""
        table = w[f"{name}.weight"]
        one_hot = jax.nn.one_hot(codes.astype(jnp.int32), len(table), axis=self.axis)
        return one_hot @ table if self.axis else table.T @ one_hot

    def take(self, x: jax.Array, features: int | slice) -> jax.Array:
        return x[:, features] if self.axis else x[features]

    def cat(self, parts: list[jax.Array]) -> jax.Array:
        return jnp.concatenate(parts, self.axis)


def trainer(
    task: Task, members: list[nn.Module], x: Tensor, y: Tensor, form: Form, orders: np.ndarray
) -> Callable[[], Any]:
    """`orders` is [epochs, rows]. The result is compiled. It trains, and returns the weights."""
    devices = jax.devices("gpu" if x.is_cuda else "cpu")[: form.devices]
    layers, is_binary = Layers(form.features_first), y.is_floating_point()
    table = y if is_binary else nn.functional.one_hot(y).float()
    inputs, targets = (tensor.cpu().numpy() for tensor in (x, table))
    whole = len(x) // BATCH * BATCH

    def loss_of(w: Weights, x: jax.Array, y: jax.Array) -> jax.Array:
        z = task.forward(layers, w, x)
        if is_binary:
            return jnp.mean(jax.nn.softplus(z) - z * y)
        return -jnp.mean(jnp.sum(jax.nn.log_softmax(z, layers.axis) * y, layers.axis))

    def step(state: tuple, rows: jax.Array) -> tuple[tuple, jax.Array]:
        w, means, squares, count = state
        batch = [jnp.asarray(each)[rows] for each in (inputs, targets)]
        batch = [each.T for each in batch] if form.features_first else batch
        losses, g = jax.vmap(jax.value_and_grad(loss_of), (0, None, None))(w, *batch)
        if task.optimizer == "sgd":
            return ({k: w[k] - task.lr * g[k] for k in w}, means, squares, count), losses
        count += 1
        means = {k: 0.9 * means[k] + 0.1 * g[k] for k in w}
        squares = {k: 0.999 * squares[k] + 0.001 * g[k] * g[k] for k in w}
        root = jnp.sqrt(1 - 0.999**count)
        size = task.lr * root / (1 - 0.9**count)
        w = {k: w[k] - size * means[k] / (jnp.sqrt(squares[k]) + 1e-8 * root) for k in w}
        return (w, means, squares, count), losses

    def epoch(state: tuple, order: jax.Array) -> tuple[tuple, tuple]:
        state, losses = lax.scan(step, state, order[:whole].reshape(-1, BATCH))
        state, last = step(state, order[whole:])
        return state, (losses, last)

    def train(w: Weights, orders: jax.Array) -> tuple[Weights, Any]:
        zeros = {} if task.optimizer == "sgd" else jax.tree.map(jnp.zeros_like, w)
        body, each = (step, orders.reshape(-1, BATCH)) if whole == len(x) else (epoch, orders)
        state, losses = lax.scan(body, (w, zeros, zeros, 0.0), each)
        return state[0], losses

    def in_blocks(w: Weights, orders: jax.Array) -> tuple[Weights, Any]:
        return lax.map(lambda own: train(own, orders), w) if form.block else train(w, orders)

    padded = members + members[: -len(members) % form.devices]
    leading = [form.devices] * (form.devices > 1) + [-1] + [form.block] * bool(form.block)
    weights = {
        name: tensor.detach().cpu().numpy().reshape(*leading, *tensor.shape[1:])
        for name, tensor in stack_module_state(padded)[0].items()
    }
    if form.devices > 1:
        run = jax.pmap(in_blocks, in_axes=(0, None), devices=devices)
    else:
        run, (weights, orders) = jax.jit(in_blocks), jax.device_put((weights, orders), devices[0])
    run = run.lower(weights, orders).compile()
    return lambda: jax.block_until_ready(run(weights, orders))[0]
