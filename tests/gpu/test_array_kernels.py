"""The join and transfer kernels and their launchers, at the edges of their index arithmetic."""

import mmap
import warnings

import cuda_stand_in
import emulated_gpu
import pytest
import torch
from cuda_stand_in import setting, state
from modes import raises
from test_join import holding
from torch.testing import assert_close

from torch_tensorarray import TensorArray
from torch_tensorarray._native import binding

internal = torch.ops._tensorarray_internal
stand_in = pytest.mark.stand_in
on_a_gpu = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=stand_in), pytest.param("cuda", marks=pytest.mark.cuda)],
    indirect=True,
)

THREADS, TILE, MOST_BLOCKS = 256, 16384, 2**20
WRITE, READ = 0, 1
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.bool]
DTYPES += [torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64]


def launches_of(function):
    before = emulated_gpu.scheduler().launches_so_far()
    function()
    return emulated_gpu.scheduler().launches_so_far() - before


def any_bits(shape, dtype, device, skipped=0):
    """It starts `skipped` elements into its memory, and ends where that does."""
    count = (torch.Size(shape).numel() + skipped) * dtype.itemsize
    bits = torch.randint(2 if dtype is torch.bool else 256, (count,), dtype=torch.uint8)
    return bits.to(device).view(dtype)[skipped:].view(shape)


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


def around(*edges):
    return [edge + step for edge in edges for step in (-1, 0, 1)]


def untouched(count):
    """Bytes that take no memory until they are used."""
    return torch.frombuffer(mmap.mmap(-1, count, mmap.MAP_PRIVATE), dtype=torch.uint8)


@on_a_gpu
@pytest.mark.parametrize("skipped", [0, 1])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_aligned_or_not(device, dtype, skipped):
    x = any_bits((3, 5, 16), dtype, device, skipped)
    for dim in range(3):
        stacked = holding(x.unbind()).stack(dim)
        assert bits(stacked).equal(bits(x.movedim(0, dim)))
    order = torch.tensor([2, 0, 1], device=device)
    array = TensorArray(size=3, contiguous=True).scatter(order, x)
    assert bits(array.gather(order)).equal(bits(x))


@on_a_gpu
@pytest.mark.parametrize("word", [1, 16])
@pytest.mark.parametrize("words", [1, *around(THREADS, 4 * THREADS), TILE + 1])
def test_sizes_at_the_edges_of_a_block_and_a_tile(device, word, words):
    x = any_bits((2, words * word), torch.uint8, device, skipped=word)
    assert holding(x.unbind()).stack().equal(x)
    assert holding([x[0], x[1, word:], x[1]]).concat().equal(torch.cat([x[0], x[1, word:], x[1]]))
    spaced = x.view(2, words, word)
    assert holding(spaced.unbind()).stack(1).equal(spaced.transpose(0, 1))
    array = TensorArray(size=2, contiguous=True).write(1, x[0]).write(0, x[1])
    assert array.read(1).equal(x[0]) and array.read(0).equal(x[1])


@on_a_gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [1, *around(THREADS)])
def test_gradients_are_added_at_the_edges_of_a_block(device, dtype, columns):
    block, dense = (torch.randn(n, columns, 1).to(device, dtype) for n in (3, 1))
    trail = torch.randint(3, (1, columns), device=device)
    wanted = block.scatter(0, trail[..., None], block.gather(0, trail[..., None]) + dense)
    internal.add_gradient(block, trail, dense)
    assert block.equal(wanted)


@stand_in
def test_the_arrays_calls_reach_the_kernels():
    x = torch.randn(3, 4)
    array = TensorArray(size=3, contiguous=True).write(0, x[0])
    assert launches_of(lambda: array.write(1, x[1])) == 1
    assert launches_of(holding(x.unbind()).stack) == 1


@stand_in
def test_offsets_beyond_32_bits():
    memory, width = untouched(2**32 + 2**21), 2**10
    block, far = memory.view(-1, width), [2**31 // width - 1, 2**31 // width, 2**32 // width + 1]
    cells = untouched(4 * len(block)).view(torch.int32)[:, None]
    x, lengths, index = (
        any_bits((3, width), torch.uint8, "cpu"),
        torch.zeros(1).long(),
        torch.tensor(far),
    )
    read = torch.empty_like(x)
    for dense, access in (x, WRITE), (read, READ):
        internal.transfer_cells(
            block, cells, lengths, index, None, dense, access, False, True, "", ""
        )
    assert block[far].equal(x) and read.equal(x) and lengths.item() == far[-1] + 1

    spread = memory.as_strided((3, width), (2**31 + width, 1), 1)
    spread.copy_(x)
    assert holding([spread, x]).stack().equal(torch.stack([x, x]))

    halves, dense = memory.view(torch.float16).view(-1, width), torch.randn(1, width).half()
    internal.add_gradient(halves, torch.tensor([[len(halves) - 1]]), dense)
    assert halves[-1:].equal(dense)


@stand_in
def test_more_words_than_32_bits_count_and_than_a_grid_has_threads():
    """Only some of the blocks run, since all would take minutes."""
    count, grid = 2**31 + THREADS + 1, MOST_BLOCKS * THREADS
    block, dense = untouched(count)[None], untouched(count)[None]
    turns = torch.arange(0, count, grid)
    places = torch.cat([turns, turns + THREADS - 1, turns[1:] - 1])  # The first and last block's.
    block[0, places] = 7
    with setting(sampling=MOST_BLOCKS):
        internal.take_gradient(block, torch.zeros(1, 1).long(), dense, False)
    assert places.max() > 2**31 and dense[0, places].eq(7).all()


@stand_in
def test_a_join_of_more_than_2_to_the_31_bytes():
    row = any_bits((TILE,), torch.uint8, "cpu")
    rows = 2**31 // TILE + 1
    with setting(sampling=rows):  # The first tile of each piece, and the last of all.
        stacked = holding([row.expand(rows, TILE)] * 2).stack()
    assert all(stacked[place].equal(row) for place in [(0, 0), (1, 0), (1, -1)])


@stand_in
@pytest.mark.slow
def test_a_join_of_more_tiles_than_a_grid_has_blocks():
    x = torch.tensor([[1], [2]], dtype=torch.uint8)
    array = TensorArray(size=2, clear_after_read=False).unstack(x)
    with setting(sampling=MOST_BLOCKS):
        gathered = array.gather([0] * (MOST_BLOCKS - 1) + [1, 1])
    assert gathered[[0, -2, -1], 0].tolist() == [1, 2, 2]


@stand_in
@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda ta, x: ta.write_rows([3, 0], x), "already written"),
        (lambda ta, x: ta.write_rows([3, 2], x), "already read"),
        (lambda ta, x: ta.write_rows([3, 4], x), "out of range"),
        (lambda ta, x: ta.write_rows([3, -1], x), "out of range"),
        (lambda ta, x: ta.write_rows(torch.tensor([3, 2**40]), x), "too large"),
        (lambda ta, x: ta.read_rows([0, 1]), "cleared"),
    ],
)
def test_a_bad_index_is_a_device_assertion(call, phrase):
    x = torch.ones(2)
    array = TensorArray(size=4, contiguous=True).write(0, x).write(1, x)
    array.read(1), array.read_rows([2, 2])
    with pytest.raises(RuntimeError, match=f"device-side assertion.*{phrase}"):
        call(array, x)


@stand_in
def test_a_capture_is_seen_on_the_tensors_gpu():
    x = torch.randn(3, 4)
    array = TensorArray(size=1, dynamic_size=True, contiguous=True).write(0, x[0])
    with setting(is_capturing=True):
        # By ATen, since a captured launch does not run.
        assert holding(x.unbind()).stack().equal(x)
        with raises("capture of a CUDA graph"):
            array.write(1, x[1])


@stand_in
@pytest.mark.parametrize("stream", [1, 2], ids=["its own stream", "another"])
def test_only_the_allocators_memory_is_recorded_and_silently(stream):
    own, foreign = torch.ones(4), untouched(16).view(torch.float32)
    array, before = TensorArray(size=2).write(0, own).write(1, foreign), state.recorded_tensors
    with setting(stream=stream), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert array.stack().sum() == 4
    assert state.recorded_tensors - before == (stream == 2)


@stand_in
def test_other_devices_have_no_stream_to_ask():
    array = TensorArray(size=1).write(0, torch.ones(2, device="meta"))
    with setting(is_capturing=True, stream=2):
        assert not binding.is_capturing(array.stack().device)


@pytest.fixture
def never_used():
    cuda_stand_in.process.forget_first_use()
    yield
    cuda_stand_in.process.forget_first_use()


@stand_in
def test_the_first_use_checks_the_kernels_once_and_unseen(never_used):
    stack, state_before = holding(torch.ones(2, 3).unbind()).stack, torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert launches_of(stack) > 1
    assert launches_of(stack) == 1 and torch.get_rng_state().equal(state_before)


@stand_in
@pytest.mark.parametrize("launch", [1, 2, 3, 4, 13], ids="join strided write read add".split())
def test_a_wrong_kernel_gives_one_warning_and_no_wrong_number(never_used, launch):
    x = torch.randn(5, 7)
    with setting(lost_launch=launch), pytest.warns(UserWarning, match="disagree with ATen") as seen:
        assert_close(holding(x.unbind()).stack(), x)
        assert launches_of(holding(x.unbind()).stack) == 0
        with raises("disagree with ATen on that GPU; use the default storage"):
            TensorArray(size=5, contiguous=True).unstack(x)
    assert len(seen) == 1


@stand_in
@pytest.mark.parametrize(
    ("obstacle", "phrase"),
    [({"has_code": False}, "TORCH_CUDA_ARCH_LIST"), ({"is_capturing": True}, "before the capture")],
)
def test_what_prevents_the_check_is_not_remembered(never_used, obstacle, phrase):
    x = torch.randn(5, 7)
    with setting(**obstacle):
        assert_close(holding(x.unbind()).stack(), x)
        with raises(phrase):
            TensorArray(size=5, contiguous=True).unstack(x)
    assert not cuda_stand_in.process.has_pending_error()
    assert_close(TensorArray(size=5, contiguous=True).unstack(x).stack(), x)
