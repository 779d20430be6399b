"""Each way to train a workload. A peer returns a function that gives the outputs and gradients.

It returns None where it does not apply. With `parents`, step t reads row b of the state that step
`parents[t, b] - 1` wrote, and 0 is the first state.
"""

import importlib.util
import os
import warnings
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from measure import HAS_TORCHSCRIPT, training
from torch import Tensor
from workloads import WORKLOADS, Workload

from torch_tensorarray import TensorArray, scan


class TorchMath:
    tanh, sigmoid, sin, atan, softplus, logsumexp = map(
        staticmethod,
        [torch.tanh, torch.sigmoid, torch.sin, torch.atan, F.softplus, torch.logsumexp],
    )

    @staticmethod
    def split(x, count):
        return x.chunk(count, 1)

    @staticmethod
    def layer_norm(x, gain, bias):
        return F.layer_norm(x, gain.shape, gain, bias)


def first_states(workload: Workload, x: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.new_zeros(x.shape[1:]) for _ in range(workload.states))


def eager_list(workload, x, parents, parameters):
    def forward(x, *parameters):
        states, outputs = first_states(workload, x), []
        for row in x.unbind():
            states = workload.step(TorchMath, states, row, *parameters)
            outputs.append(states[0])
        return torch.stack(outputs)

    def by_buffer(x, *parameters):  # A list cannot take an index per row.
        buffer, rows = (
            x.new_zeros(len(x) + 1, *x.shape[1:]),
            torch.arange(x.shape[1], device=x.device),
        )
        for t, row in enumerate(x.unbind()):
            (buffer[t + 1],) = workload.step(
                TorchMath, (buffer[parents[t], rows],), row, *parameters
            )
        return buffer[1:]

    return training(by_buffer if workload.reads_earlier_rows else forward, x, *parameters)


def rolled(workload, x, parents, parameters):
    def forward(x, *parameters):
        def step(states, row):
            states = workload.step(TorchMath, states, row, *parameters)
            return states, states[0]

        return scan(step, first_states(workload, x), x, compile=True)[1]

    def by_array(x, *parameters):
        def step(array, inputs):
            t, parent, row = inputs
            (h,) = workload.step(TorchMath, (array.read_rows(parent),), row, *parameters)
            return array.write(t, h), None

        array = TensorArray(
            x.dtype, len(x) + 1, element_shape=x.shape[1:], device=x.device, contiguous=True
        )
        slots = torch.arange(1, len(x) + 1, device=x.device)
        return scan(step, array, (slots, parents, x), compile=True)[0].stack()[1:]

    return training(by_array if workload.reads_earlier_rows else forward, x, *parameters)


def torchscript(workload, x, parents, parameters):
    if workload.reads_earlier_rows or not HAS_TORCHSCRIPT:
        return None

    def flat_step(states: list[Tensor], row: Tensor, parameters: list[Tensor]):
        return list(workload.step(TorchMath, states, row, *parameters))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        step = torch.jit.trace(
            flat_step,
            (list(first_states(workload, x)), x[0].detach(), list(parameters)),
            strict=False,
        )

    @torch.jit.script
    def loop(states: list[Tensor], x: Tensor, parameters: list[Tensor]):
        outputs = []
        for row in x.unbind():
            states = step(states, row, parameters)
            outputs.append(states[0])
        return torch.stack(outputs)

    return training(lambda x, *p: loop(list(first_states(workload, x)), x, list(p)), x, *parameters)


def torch_scan(workload, x, parents, parameters):
    if workload.reads_earlier_rows:  # A buffer in its carry takes quadratic memory.
        return None
    from torch._higher_order_ops.scan import scan as higher_order_scan

    def forward(x, *parameters):
        def step(states, row):
            states = workload.step(TorchMath, states, row * 1, *parameters)  # It refuses aliases.
            return tuple(state.clone() for state in states), states[0].clone()

        # Before torch 2.13, its gradients are right only if the first carry needs one.
        init = tuple(state + 0 * x[0] for state in first_states(workload, x))
        return higher_order_scan(step, init, x)[1]

    torch.compiler.reset()
    run = training(torch.compile(forward, fullgraph=True), x, *parameters)
    try:
        run()
    except torch._dynamo.exc.TorchDynamoException as error:  # It is a prototype.
        print("torch's scan does not compile this:", str(error).splitlines()[1])
        return None
    return run


def cudnn(workload, x, parents, parameters):
    if not x.is_cuda or workload not in (WORKLOADS["rnn"], WORKLOADS["lstm"]):
        return None
    h, identity = torch.zeros_like(x[:1]), torch.eye(x.shape[2], device=x.device)
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
    options = (1, 0.0, True, False, False)  # Layers, dropout, training, two-way, batch first.

    def rnn(x, w):
        return torch.rnn_tanh(x, h, [identity, w.t().contiguous()], False, *options)[0]

    def lstm(x, u, w, b):
        weights = [u.t().contiguous(), w.t().contiguous(), b, torch.zeros_like(b)]
        return torch.lstm(x, (h, h), weights, True, *options)[0]

    return training(rnn if workload is WORKLOADS["rnn"] else lstm, x, *parameters)


def _layer_norm(m, x, gain, bias):
    centered = x - m.mean(x, axis=-1, keepdims=True)
    return (
        centered / m.sqrt(m.mean(centered * centered, axis=-1, keepdims=True) + 1e-5) * gain + bias
    )


def jax_scan(workload, x, parents, parameters, unroll=1):
    if importlib.util.find_spec("jax") is None:
        return None
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_default_matmul_precision", "highest")  # As torch's default: no TF32.
    m = SimpleNamespace(
        tanh=jnp.tanh, sigmoid=jax.nn.sigmoid, sin=jnp.sin, atan=jnp.atan, softplus=jax.nn.softplus,
        logsumexp=jax.nn.logsumexp, split=lambda x, count: jnp.split(x, count, 1),
        layer_norm=lambda *arguments: _layer_norm(jnp, *arguments),
    )  # fmt: skip

    def loss(x, *parameters):
        def step(states, row):
            states = workload.step(m, states, row, *parameters)
            return states, states[0]

        def indexed_step(buffer, inputs):
            t, parent, row = inputs
            (h,) = workload.step(m, (buffer[parent, jnp.arange(len(row))],), row, *parameters)
            return buffer.at[t + 1].set(h), None

        if workload.reads_earlier_rows:
            buffer, inputs = (
                jnp.zeros((len(x) + 1, *x.shape[1:])),
                (jnp.arange(len(x)), jax_parents, x),
            )
            ys = jax.lax.scan(indexed_step, buffer, inputs, unroll=unroll)[0][1:]
        else:
            ys = jax.lax.scan(step, (jnp.zeros(x.shape[1:]),) * workload.states, x, unroll=unroll)[
                1
            ]
        return ys.sum(), ys

    target = jax.devices("gpu" if x.is_cuda else "cpu")[0]
    jax_parents, *inputs = (
        jax.device_put(t.numpy(force=True), target) for t in (parents, x, *parameters)
    )
    function = jax.jit(jax.grad(loss, range(len(inputs)), has_aux=True))

    def run():
        gradients, ys = jax.block_until_ready(function(*inputs))
        return ys, *gradients

    return run


def tensorflow(workload, x, parents, parameters):
    if importlib.util.find_spec("tensorflow") is None or workload.reads_earlier_rows:
        return None  # A tf.TensorArray takes no index per row.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(False)
    reductions = SimpleNamespace(mean=tf.reduce_mean, sqrt=tf.sqrt)
    m = SimpleNamespace(
        tanh=tf.tanh, sigmoid=tf.sigmoid, sin=tf.sin, atan=tf.atan, softplus=tf.nn.softplus,
        logsumexp=tf.reduce_logsumexp, split=lambda x, count: tf.split(x, count, 1),
        layer_norm=lambda *arguments: _layer_norm(reductions, *arguments),
    )  # fmt: skip

    @tf.function(autograph=False)
    def function(x, *parameters):
        with tf.GradientTape() as tape:
            tape.watch([x, *parameters])
            inputs = tf.TensorArray(x.dtype, x.shape[0]).unstack(x)

            def body(t, states, outputs):
                states = workload.step(m, states, inputs.read(t), *parameters)
                return t + 1, states, outputs.write(t, states[0])

            init = (
                0,
                (tf.zeros(x.shape[1:]),) * workload.states,
                tf.TensorArray(x.dtype, x.shape[0]),
            )
            ys = tf.while_loop(lambda t, *_: t < x.shape[0], body, init)[2].stack()
        return ys, *tape.gradient(ys, [x, *parameters])

    def run():
        with tf.device(place):
            results = function(*inputs)
        tf.test.experimental.sync_devices()
        return results

    place = "GPU" if x.is_cuda else "CPU"
    with tf.device(place):
        inputs = [tf.identity(t.numpy(force=True)) for t in (x, *parameters)]
    return run


PEERS = {
    "eager list": eager_list,
    "rolled": rolled,
    "JAX": jax_scan,
    "JAX unroll 8": lambda *arguments: jax_scan(*arguments, unroll=8),
    "TorchScript": torchscript,
    "torch scan": torch_scan,
    "TensorFlow": tensorflow,
    "cuDNN": cudnn,
}
OTHER_FRAMEWORKS = ("JAX", "JAX unroll 8", "TensorFlow")
