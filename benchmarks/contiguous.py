"""What a contiguous array gains: prefix attention, per-row reads, and peak memory."""

import torch
from measure import check_agreement, median_seconds, peak_bytes, report, setup, training
from torch import Tensor

from torch_tensorarray import TensorArray


def attend(past: Tensor, h: Tensor) -> Tensor:
    """`past` is [time, batch, hidden]."""
    keys = past.transpose(0, 1)
    weights = (h.unsqueeze(1) @ keys.mT).softmax(2)
    return (weights @ keys).squeeze(1)


def attention_with_array(x: Tensor, w: Tensor) -> Tensor:
    first, *rest = x.unbind()
    h = first.tanh()
    states = TensorArray(size=len(x), contiguous=True).append(h)
    for row in rest:
        h = torch.tanh(row + attend(states[:], h) @ w)
        states.append(h)
    return states.stack()


def attention_with_list(x: Tensor, w: Tensor) -> Tensor:
    first, *rest = x.unbind()
    states = [first.tanh()]
    for row in rest:
        states.append(torch.tanh(row + attend(torch.stack(states), states[-1]) @ w))
    return torch.stack(states)


def tree_with_array(x: Tensor, w: Tensor, parents: Tensor) -> Tensor:
    rows = x.unbind()
    states = TensorArray(size=len(x), contiguous=True).write(0, rows[0])
    for t in range(1, len(x)):
        states.write(t, torch.tanh(rows[t] + states.read_rows(parents[t]) @ w))
    return states.stack()


def tree_with_buffer(x: Tensor, w: Tensor, parents: Tensor) -> Tensor:
    rows, batch = x.unbind(), torch.arange(x.size(1), device=x.device)
    buffer = torch.zeros_like(x)
    buffer[0] = rows[0]
    for t in range(1, len(x)):
        buffer[t] = torch.tanh(rows[t] + buffer[parents[t], batch] @ w)
    return buffer


def tree_with_list(x: Tensor, w: Tensor, parents: Tensor) -> Tensor:
    rows = x.unbind()
    states = [rows[0].unbind()]
    for t, wanted in enumerate(parents.tolist()[1:], 1):
        above = torch.stack([states[parent][b] for b, parent in enumerate(wanted)])
        states.append(torch.tanh(rows[t] + above @ w).unbind())
    return torch.stack([row for state in states for row in state]).view_as(x)


def saved_bytes(forward, *arguments: Tensor) -> int:
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(*arguments)
    return sum(storage.nbytes() for storage in storages.values())


def operands(steps: int, batch: int, device: torch.device) -> list[Tensor]:
    x, w = torch.randn(steps, batch, 64, device=device), torch.randn(64, 64, device=device) / 16
    return [x.requires_grad_(), w.requires_grad_()]


def timed(forms: dict, *arguments: Tensor) -> dict[str, float]:
    runs = {name: training(form, *arguments) for name, form in forms.items()}
    check_agreement(runs)
    times = median_seconds(runs, rounds=5, warmups=0)
    print(*(f"{name} {time * 1e3:.0f} ms " for name, time in times.items()))
    return times


def attention(device: torch.device) -> None:
    forms = {"list": attention_with_list, "TensorArray": attention_with_array}
    arguments = operands(400, 16, device)
    times = timed(forms, *arguments)
    saved = {name: saved_bytes(form, *arguments) for name, form in forms.items()}
    print(*(f"{name} saves {size / 2**20:.1f} MiB " for name, size in saved.items()))
    report("attention, less memory by", saved["list"] / saved["TensorArray"], at_least=25)
    report("attention, speed-up", times["list"] / times["TensorArray"], at_least=1.5)


def tree(device: torch.device) -> None:
    parents = (torch.rand(1000, 32) * torch.arange(1000)[:, None]).long().to(device)
    arguments = [*operands(1000, 32, device), parents]
    forms = {"buffer": tree_with_buffer, "list": tree_with_list, "TensorArray": tree_with_array}
    times = timed(forms, *arguments)
    wanted = 1 if device.type == "cuda" else 8
    report(
        "tree, speed-up over the buffer", times["buffer"] / times["TensorArray"], at_least=wanted
    )
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        training(tree_with_array, *arguments)()
        torch.cuda.set_sync_debug_mode("default")
        print("tree: no syncs")


@torch.no_grad()
def filling(device: torch.device) -> None:
    def fill(container):
        for t in range(1024):
            container.append(torch.full((2**18,), float(t), device=device))
        return container

    ours = peak_bytes(lambda: fill(TensorArray(size=1024, contiguous=True)).stack(), device)
    theirs = peak_bytes(lambda: torch.stack(fill([])), device)
    print(f"1 GiB: the list peaks at {theirs / 2**30:.2f} times the result")
    report("1 GiB, peak / result", ours / 2**30, at_most=1.05)


if __name__ == "__main__":
    chosen = setup(__doc__).device
    for benchmark in (attention, tree, filling):
        benchmark(chosen)
        print()
