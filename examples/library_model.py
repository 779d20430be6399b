"""Speeds up a model from a library without touching that library: Hugging Face's RWKV on a CPU.

    pip install transformers
    python examples/library_model.py

The model is small and has random weights. Its loop is in a helper, two calls below a method.
"""

import argparse
import logging
import time

import torch
from transformers import RwkvConfig, RwkvForCausalLM

from torch_tensorarray import roll


def loss_and_gradient(model: RwkvForCausalLM, tokens: torch.Tensor) -> tuple[torch.Tensor, ...]:
    loss = model(tokens, labels=tokens, use_cache=False).loss
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


def timed(model: RwkvForCausalLM, tokens: torch.Tensor) -> float:
    start = time.perf_counter()
    loss_and_gradient(model, tokens)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1000)
    tokens = torch.randint(100, (2, max(parser.parse_args().tokens, 2)))
    model = RwkvForCausalLM(RwkvConfig(vocab_size=100, hidden_size=32, num_hidden_layers=2))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    wanted, plain = loss_and_gradient(model, tokens), timed(model, tokens)

    logging.basicConfig()
    logging.getLogger("torch_tensorarray").setLevel(logging.INFO)  # Says which loops have rolled.
    roll(model)
    first, rolled = timed(model, tokens), min(timed(model, tokens) for _ in range(3))
    torch.testing.assert_close(loss_and_gradient(model, tokens), wanted, rtol=1e-3, atol=1e-4)
    print(f"The same loss and gradients: plain {plain * 1e3:.0f} ms, rolled {rolled * 1e3:.0f} ms.")
    print(f"The first rolled call took {first:.1f} s.")


if __name__ == "__main__":
    main()
