"""Loops of other libraries: as they are, under `roll`, and rewritten by hand as a `scan`."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from torch_tensorarray import roll, scan


class Ways(NamedTuple):
    """Each takes what `inputs` gives for a number of steps, and returns one tensor."""

    inputs: Callable[[int], tuple[Any, ...]]
    plain: Callable[..., Tensor]
    rolled: Callable[..., Tensor]
    by_hand: Callable[..., Tensor]
    parameters: list[Tensor]


def _random(*shape: int) -> Tensor:
    return (0.5 * torch.randn(shape)).requires_grad_()


def _rolled_twin(module: nn.Module) -> Any:
    """It shares the original's parameters."""
    return roll(copy.deepcopy(module, {id(p): p for p in module.parameters()}), strict=True)


def _tagged(steps: int) -> tuple[Tensor, Tensor, Tensor]:
    lengths = torch.tensor([steps, *torch.randint(steps // 2 + 1, steps + 1, (7,))])
    return (
        _random(steps, 8, 9),
        torch.randint(9, (steps, 8)),
        torch.arange(steps)[:, None] < lengths,
    )


def crf_likelihood() -> Ways:
    from torchcrf import CRF

    crf = CRF(9)

    def by_hand(emissions: Tensor, tags: Tensor, mask: Tensor) -> Tensor:
        batch = torch.arange(tags.shape[1])

        def add(score: Tensor, x: Any) -> Any:
            emission, before, tag, is_real = x
            return score + (crf.transitions[before, tag] + emission[batch, tag]) * is_real, None

        def normalize(score: Tensor, x: Any) -> Any:
            new = (score[:, :, None] + crf.transitions + x[0][:, None]).logsumexp(1)
            return torch.where(x[1][:, None], new, score), None

        first = crf.start_transitions + emissions[0]
        xs = emissions[1:], tags[:-1], tags[1:], mask[1:]
        score = scan(add, first[batch, tags[0]], xs, compile=True)[0]
        score = score + crf.end_transitions[tags[mask.sum(0) - 1, batch]]
        total = scan(normalize, first, (emissions[1:], mask[1:]), compile=True)[0]
        return (score - (total + crf.end_transitions).logsumexp(1)).sum()

    return Ways(_tagged, crf, _rolled_twin(crf), by_hand, list(crf.parameters()))


def crf_viterbi() -> Ways:
    from torchcrf import CRF

    crf = CRF(9)

    def decoding(model: Any) -> Callable[..., Tensor]:
        return lambda emissions, _, mask: torch.tensor(sum(model.decode(emissions, mask), []))

    def by_hand(emissions: Tensor, _: Tensor, mask: Tensor) -> Tensor:
        def forward(score: Tensor, x: Any) -> Any:
            new, best = (score[:, :, None] + crf.transitions + x[0][:, None]).max(1)
            return torch.where(x[1][:, None], new, score), best

        def back(tag: Tensor, x: Any) -> Any:
            return torch.where(x[1], x[0].gather(1, tag[:, None])[:, 0], tag), tag

        first = crf.start_transitions + emissions[0]
        score, history = scan(forward, first, (emissions[1:], mask[1:]), compile=True)
        last = (score + crf.end_transitions).argmax(1)
        tag, tags = scan(back, last, (history, mask[1:]), reverse=True, compile=True)
        paths = zip(torch.cat([tag[None], tags]).T.tolist(), mask.sum(0).tolist())
        return torch.tensor(sum((path[:length] for path, length in paths), []))

    return Ways(_tagged, decoding(crf), decoding(_rolled_twin(crf)), by_hand, [])


def liquid_network() -> Ways:
    from ncps.torch import LTC

    model = LTC(4, 8)
    twin = _rolled_twin(model)

    def by_hand(x: Tensor) -> Tensor:
        step = lambda h, row: model.rnn_cell(row, h)[::-1]
        return scan(step, torch.zeros(8, 8), x.transpose(0, 1), compile=True)[1].transpose(0, 1)

    parameters = [p for p in model.parameters() if p.requires_grad]
    inputs = lambda steps: (_random(8, steps, 4),)
    return Ways(inputs, lambda x: model(x)[0], lambda x: twin(x)[0], by_hand, parameters)


def _language_model(model: Any, module: Any, name: str, replacement: Any) -> Ways:
    twin = _rolled_twin(model)

    def calling(own: Any) -> Callable[..., Tensor]:
        return lambda x: own(inputs_embeds=x, use_cache=False).last_hidden_state.sin()

    def by_hand(x: Tensor) -> Tensor:
        with mock.patch.object(module, name, replacement):
            return calling(model)(x)

    parameters = [p for key, p in model.named_parameters() if "embeddings" not in key]
    return Ways(lambda n: (_random(2, n, 16),), calling(model), calling(twin), by_hand, parameters)


def mamba() -> Ways:
    from transformers import MambaConfig, MambaModel
    from transformers.models.mamba import modeling_mamba

    def selective_scan(u: Any, dt: Any, a: Any, b: Any, c: Any, **options: Any) -> Tensor:
        def step(state: Tensor, x: Any) -> Any:
            state = x[0] * state + x[1]
            return state, (state @ x[2][..., None])[..., 0]

        dt = nn.functional.softplus(dt + options["delta_bias"][:, None])[..., None]
        decays, inputs = torch.exp(a[:, None] * dt), dt * b.transpose(1, 2)[:, None] * u[..., None]
        xs = decays.movedim(2, 0), inputs.movedim(2, 0), c.movedim(2, 0)
        ys = scan(step, torch.zeros_like(xs[0][0]), xs, compile=True)[1].movedim(0, 2)
        return (ys + u * options["D"][:, None]) * nn.functional.silu(options["z"])

    config = MambaConfig(vocab_size=8, hidden_size=16, state_size=8, num_hidden_layers=2)
    return _language_model(
        MambaModel(config), modeling_mamba, "mamba_selective_scan", selective_scan
    )


def rwkv() -> Ways:
    from transformers import RwkvConfig, RwkvModel
    from transformers.models.rwkv import modeling_rwkv

    def attention(decay: Any, first: Any, keys: Any, values: Any, **_: Any) -> Any:
        def mixed(state: Any, shift: Any, key: Any, value: Any) -> Any:
            most = torch.maximum(state[2] + shift, key)
            old, new = torch.exp(state[2] + shift - most), torch.exp(key - most)
            return old * state[0] + new * value, old * state[1] + new, most

        def step(state: Any, x: Any) -> Any:
            numerator, denominator, _ = mixed(state, 0, x[0] + first, x[1])
            return mixed(state, decay, *x), numerator / denominator

        decay, zeros = -decay.exp(), torch.zeros_like(keys[:, 0])
        xs = keys.transpose(0, 1), values.transpose(0, 1)
        return scan(step, (zeros, zeros, zeros - 1e38), xs, compile=True)[1].transpose(0, 1), None

    model = RwkvModel(RwkvConfig(vocab_size=8, hidden_size=16, num_hidden_layers=2))
    for parameter in model.parameters():  # Its own start has zeros, through which nothing flows.
        nn.init.normal_(parameter, std=0.3)
    return _language_model(model, modeling_rwkv, "rwkv_linear_attention_cpu", attention)


def advantages() -> Ways:
    from torchrl.objectives.value.functional import generalized_advantage_estimate as estimate

    def inputs(steps: int) -> tuple[Any, ...]:
        return *(_random(16, steps, 1) for _ in range(3)), torch.rand(16, steps, 1) < 0.05

    def by_hand(value: Tensor, following: Tensor, reward: Tensor, done: Tensor) -> Tensor:
        def step(advantage: Tensor, x: Any) -> Any:
            advantage = x[0] + x[1] * advantage
            return advantage, advantage

        delta, discount = reward + 0.99 * ~done * following - value, 0.99 * 0.95 * ~done
        xs = delta.transpose(0, 1), discount.transpose(0, 1)
        ys = scan(step, torch.zeros(16, 1), xs, reverse=True, compile=True)[1]
        return ys.transpose(0, 1) + value

    def calling(own: Any) -> Callable[..., Tensor]:
        return lambda *tensors: own(0.99, 0.95, *tensors)[1]

    return Ways(inputs, calling(estimate), calling(roll(estimate, strict=True)), by_hand, [])


def recurrent_policy() -> Ways:
    from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy

    lstm, process = nn.LSTM(8, 16), RecurrentActorCriticPolicy._process_sequence
    first = torch.zeros(1, 4, 16), torch.zeros(1, 4, 16)

    def inputs(steps: int) -> tuple[Any, ...]:
        return _random(4 * steps, 8), (torch.arange(4 * steps) % 7 == 2).float()

    def by_hand(features: Tensor, starts: Tensor) -> Tensor:
        def step(state: Any, x: Any) -> Any:
            y, state = lstm(x[0][None], tuple((1 - x[1])[None, :, None] * part for part in state))
            return state, y[0]

        xs = features.view(4, -1, 8).transpose(0, 1), starts.view(4, -1).T
        return scan(step, first, xs, compile=True)[1].transpose(0, 1).flatten(0, 1)

    def calling(own: Any) -> Callable[..., Tensor]:
        return lambda features, starts: own(features, first, starts, lstm)[0]

    ways = calling(process), calling(roll(process, strict=True)), by_hand
    return Ways(inputs, *ways, list(lstm.parameters()))


def spiking_network() -> Ways:
    import snntorch

    first, second = (snntorch.Leaky(0.9, threshold=0.3, init_hidden=True) for _ in range(2))
    net = nn.Sequential(nn.Linear(8, 16), first, nn.Linear(16, 4), second)

    def plain(x: Tensor) -> Tensor:
        first.reset_mem(), second.reset_mem()
        spikes = []
        for step in range(x.size(0)):
            spikes.append(net(x[step]))
        return torch.stack(spikes)

    def fire(neuron: Any, voltage: Tensor, current: Tensor) -> Any:
        voltage = neuron.beta * voltage + current - neuron.mem_reset(voltage) * neuron.threshold
        return voltage, neuron.fire(voltage)

    def step(voltages: Any, x: Tensor) -> Any:
        hidden, spike = fire(first, voltages[0], net[0](x))
        last, spike = fire(second, voltages[1], net[2](spike))
        return (hidden, last), spike

    def by_hand(x: Tensor) -> Tensor:
        return scan(step, (torch.zeros(8, 16), torch.zeros(8, 4)), x, compile=True)[1]

    ways = plain, roll(plain, strict=True), by_hand
    return Ways(lambda steps: (_random(steps, 8, 8),), *ways, list(net.parameters()))


def runge_kutta() -> Ways:
    from torchdiffeq import odeint
    from torchdiffeq._impl.rk_common import rk4_alt_step_func
    from torchdiffeq._impl.solvers import FixedGridODESolver

    net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))
    integrate = roll(FixedGridODESolver.integrate, strict=True)

    def slope(t: Tensor, y: Tensor, **_: Any) -> Tensor:
        return net(y) - y

    def plain(y: Tensor, times: Tensor) -> Tensor:
        return odeint(slope, y, times, method="rk4")

    def rolled(y: Tensor, times: Tensor) -> Tensor:
        with mock.patch.object(FixedGridODESolver, "integrate", integrate):
            return plain(y, times)

    def step(y: Tensor, ends: Any) -> Any:
        y = y + rk4_alt_step_func(slope, ends[0], ends[1] - ends[0], ends[1], y)
        return y, y

    def by_hand(y: Tensor, times: Tensor) -> Tensor:
        return torch.cat([y[None], scan(step, y, (times[:-1], times[1:]), compile=True)[1]])

    inputs = lambda steps: (_random(8, 4), torch.linspace(0, 2, steps + 1))
    return Ways(inputs, plain, rolled, by_hand, list(net.parameters()))


LIBRARIES = {
    "pytorch-crf, likelihood": crf_likelihood,
    "pytorch-crf, Viterbi": crf_viterbi,
    "ncps, LTC": liquid_network,
    "transformers, Mamba": mamba,
    "transformers, RWKV": rwkv,
    "torchrl, advantages": advantages,
    "sb3-contrib, LSTM policy": recurrent_policy,
    "snntorch, Leaky": spiking_network,
    "torchdiffeq, RK4": runge_kutta,
}


def with_gradients(way: Callable[..., Tensor], inputs: Any, parameters: list[Tensor]) -> Any:
    result = way(*inputs)
    sources = [t for t in (*inputs, *parameters) if t.requires_grad]
    return (
        (result.detach(), *torch.autograd.grad(result.sum(), sources))
        if result.requires_grad
        else (result,)
    )
