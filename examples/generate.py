"""A GPT-2-shaped decoder that keeps its keys and values in TensorArrays.

    python examples/generate.py [--plain]
    python examples/generate.py --pretrained openai-community/gpt2 "The capital of France"

One step function trains and generates, in loops that are rolled or plain. By default it learns to
reverse numbers. With --pretrained, which needs transformers, it continues a text with the weights
of a GPT-2 from Hugging Face.
"""

import argparse
import random
import re
import string
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_tensorarray import TensorArray, scan, while_loop

ALPHABET = string.digits + "=."
MOST_DIGITS = 5
LONGEST = 2 * MOST_DIGITS + 2
GPT2_NAMES = {
    "wte": "tokens",
    "wpe": "positions",
    "h.": "blocks.",
    "ln_1": "attention_norm",
    "attn.c_attn": "attention_in",
    "attn.c_proj": "attention_out",
    "ln_2": "mlp_norm",
    "mlp.c_fc": "mlp_in",
    "mlp.c_proj": "mlp_out",
    "ln_f": "norm",
}


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention_in, self.attention_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp_in, self.mlp_out = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, keys: TensorArray, values: TensorArray) -> Tensor:
        """One position, of shape [batch, width]. It appends its key and value to the arrays."""
        projected = self.attention_in(self.attention_norm(x))
        query, key, value = projected.unflatten(1, (3, self.heads, -1)).unbind(1)
        keys.append(key)
        values.append(value)
        # The arrays hold no later position, so attention needs no causal mask.
        attended = F.scaled_dot_product_attention(
            query[:, :, None], keys[:].permute(1, 2, 0, 3), values[:].permute(1, 2, 0, 3)
        )
        x = x + self.attention_out(attended.flatten(1))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh"))


class Decoder(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=width**-0.5)

    def empty_caches(self, size: int) -> list:
        return [[TensorArray(size=size, contiguous=True) for _ in range(2)] for _ in self.blocks]

    def step(self, state: tuple, token: Tensor) -> tuple[tuple, Tensor]:
        t, caches = state
        x = self.tokens(token) + self.positions.weight[t]
        for block, (keys, values) in zip(self.blocks, caches):
            x = block(x, keys, values)
        return (t + 1, caches), F.linear(self.norm(x), self.tokens.weight)

    def forward(self, tokens: Tensor, rolled: bool) -> Tensor:
        """The logits of each next token, for tokens of shape [time, batch]."""
        return scan(self.step, (0, self.empty_caches(len(tokens))), tokens, compile=rolled)[1]

    @torch.no_grad()
    def generate(self, prompt: list[int], end: int, max_tokens: int, rolled: bool) -> list[int]:
        """The greedy tokens after the prompt, up to and including `end`."""

        def goes_on(carry: tuple) -> Tensor:
            (t, _), token, _ = carry
            return (token != end) | (t < given)

        def extend(carry: tuple) -> tuple:
            state, token, text = carry
            (t, caches), logits = self.step(state, token)
            text.append(logits.argmax(1), mask=t >= given)  # Until then, the prompt has the token.
            return (t, caches), text[t], text

        given, steps = len(prompt), len(prompt) + max_tokens - 1
        tokens = torch.tensor(prompt, device=self.tokens.weight.device)[:, None]
        text = TensorArray(dynamic_size=True).unstack(tokens)
        init = (0, self.empty_caches(steps)), tokens[0], text
        *_, text = while_loop(goes_on, extend, init, max_steps=steps, compile=rolled)
        return text.concat()[given:].tolist()


def from_gpt2(gpt2: nn.Module) -> Decoder:
    """A Decoder with the weights of transformers' GPT2LMHeadModel."""
    config, weights = gpt2.config, {}
    for name, weight in gpt2.transformer.named_parameters():
        is_linear = name.startswith("h.") and weight.dim() == 2  # GPT-2 stores those transposed.
        for theirs, ours in GPT2_NAMES.items():
            name = name.replace(theirs, ours)
        weights[name] = weight.t() if is_linear else weight
    model = Decoder(
        config.vocab_size, config.n_positions, config.n_embd, config.n_head, config.n_layer
    )
    model.load_state_dict(weights)
    return model


def continue_texts(name: str, prompts: list[str], max_tokens: int, rolled: bool, device: str):
    try:
        from transformers import AutoConfig, AutoTokenizer, GPT2LMHeadModel

        config = AutoConfig.from_pretrained(name)
        if config.model_type != "gpt2":
            sys.exit(f"{name} is a {config.model_type} model, not a GPT-2.")
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = from_gpt2(GPT2LMHeadModel.from_pretrained(name)).to(device)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"Cannot load {name}: {error}")
    for prompt in prompts:
        tokens = tokenizer.encode(prompt) or [config.bos_token_id]
        if len(tokens) + max_tokens > config.n_positions:
            sys.exit(f"The prompt and --max-tokens exceed {name}'s {config.n_positions} tokens.")
        following = model.generate(tokens, config.eos_token_id, max_tokens, rolled)
        print(prompt + tokenizer.decode(following, skip_special_tokens=True))


def encode(text: str) -> list[int]:
    return [ALPHABET.index(character) for character in text]


def random_reversal() -> str:
    number = "".join(random.choices(string.digits, k=random.randint(1, MOST_DIGITS)))
    return f"{number}={number[::-1]}".ljust(LONGEST, ".")


def reverse_numbers(numbers: list[str], steps: int, rolled: bool, device: str) -> None:
    equals, end = encode("=.")
    model = Decoder(len(ALPHABET), LONGEST, width=32, heads=4, layers=2).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(1, steps + 1):
        batch = torch.tensor([encode(random_reversal()) for _ in range(64)], device=device).t()
        is_answer = (batch[:-1] == equals).cumsum(0) > 0
        loss = F.cross_entropy(model(batch[:-1], rolled)[is_answer], batch[1:][is_answer])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step in (1, steps) or step % 50 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}", flush=True)
    for number in numbers:
        answer = model.generate(encode(f"{number}="), end, MOST_DIGITS + 1, rolled)
        print(f"{number}=" + "".join(ALPHABET[token] for token in answer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", help="numbers to reverse, or texts to continue")
    parser.add_argument("--plain", action="store_true", help="do not roll the loops")
    parser.add_argument("--steps", type=int, default=200, help="of training")
    parser.add_argument("--pretrained", metavar="NAME", help="a GPT-2's name or folder")
    parser.add_argument("--max-tokens", type=int, default=30, help="that --pretrained adds")
    args = parser.parse_args()
    if min(args.steps, args.max_tokens) < 1:
        parser.error("--steps and --max-tokens must be at least 1")
    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if args.pretrained:
        prompts = args.prompts or ["The capital of France"]
        continue_texts(args.pretrained, prompts, args.max_tokens, not args.plain, device)
    elif all(re.fullmatch(f"[0-9]{{1,{MOST_DIGITS}}}", prompt) for prompt in args.prompts):
        reverse_numbers(args.prompts or ["42", "867", "31415"], args.steps, not args.plain, device)
    else:
        parser.error(f"without --pretrained, a prompt is a number of up to {MOST_DIGITS} digits")


if __name__ == "__main__":
    main()
