"""Training across processes, and arrays that travel between them."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from test_saving import check_used_array, used_array
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.data import DataLoader

from torch_tensorarray import TensorArray, scan, while_loop

pytestmark = pytest.mark.slow


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.cell, self.head = kind, nn.Linear(4, 4), nn.Linear(4, 1)

    def step(self, carry, x):
        t, states = carry
        return (t + 1, states.write(t + 1, torch.tanh(x + self.cell(states[t])))), None

    def forward(self, x):
        states = TensorArray(size=len(x) + 1, contiguous=self.kind != "slots").write(0, x[0])
        init = torch.tensor(0), states
        if self.kind == "while_loop":
            while_loop(
                lambda c: c[0] < len(x), lambda c: self.step(c, x[c[0]])[0], init, compile=True
            )
        else:
            scan(self.step, init, x, compile=self.kind == "scan")
        return self.head(states.stack()).square().mean()


def compare_with_one_process(rank, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    for kind in ("slots", "block", "scan", "while_loop"):
        for wrap in (nn.parallel.DistributedDataParallel, lambda m: fully_shard(m, mesh=mesh)):
            single = Recurrent(kind)
            shared = wrap(copy.deepcopy(single))
            single.kind = "slots"
            for _ in range(2):
                x = torch.randn(5, 6, 4)
                single(x).backward()
                shared(x.chunk(2, 1)[rank]).backward()
            for got, wanted in zip(shared.parameters(), single.parameters(), strict=True):
                assert_close(getattr(got.grad, "full_tensor", got.grad.clone)(), wanted.grad)
    dist.destroy_process_group()


def test_ddp_and_fsdp_give_the_single_process_gradients(tmp_path):
    mp.spawn(compare_with_one_process, (tmp_path / "rendezvous",), nprocs=2)


def appended(arrays):
    return [TensorArray(dynamic_size=True).append(ta[1]) for ta in arrays]


def test_arrays_cross_a_process_pool():
    arrays = [used_array(contiguous) for contiguous in (False, True)]
    with mp.get_context("spawn").Pool(1) as pool:
        assert [ta.stack().tolist() for ta in pool.apply(appended, [arrays])] == [[[2, 3]]] * 2
    for ta in arrays:
        check_used_array(ta)


class Ranges(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, n):
        return TensorArray(size=2000, element_shape=[], contiguous=n % 2).unstack(
            torch.arange(n * 400)
        )


@pytest.mark.parametrize("batch_size", [None, 2])
def test_arrays_come_from_dataloader_workers(batch_size):
    loader = DataLoader(
        Ranges(), batch_size, num_workers=2, collate_fn=list if batch_size else None
    )
    arrays = [ta for batch in loader for ta in (batch if batch_size else [batch])]
    assert_close([ta[:] for ta in arrays], [torch.arange(n * 400) for n in range(6)])
