"""The examples, cut short."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"
AUDIO_EFFECT = "audio_effect/train_and_ship.py"
pytestmark = pytest.mark.slow


def run_example(name, *arguments, launcher=(), succeeds=True):
    command = [sys.executable, *launcher, EXAMPLES / name, *map(str, arguments)]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}  # More would spin while other tests use the cores.
    run = subprocess.run(command, capture_output=True, text=True, timeout=600, env=env)
    assert (run.returncode == 0) == succeeds, run.stdout + run.stderr
    return run.stdout if succeeds else run.stderr


def assert_loss_falls(output):
    losses = [float(loss) for loss in re.findall(r"loss (\d\S*)", output)]
    assert losses[-1] < 0.8 * losses[0], output


def test_char_lstm_learns_a_users_text(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("naïve café " * 50, "utf-8-sig")
    output = run_example("char_lstm.py", text, "--steps", 60, "--hidden", 32)
    assert_loss_falls(output)
    assert "naïve café naïve" in output
    assert ("unscripted" in output) != hasattr(torch.jit, "script")


def test_char_lstm_names_a_wrong_encoding(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("café " * 50, "latin-1")
    assert "--encoding" in run_example("char_lstm.py", text, succeeds=False)


def test_one_line():
    plain, rolled, _ = run_example("one_line.py", "--batches", 25).splitlines()
    assert_loss_falls(rolled)
    losses = [[float(n) for n in re.findall(r"loss (\d\S*)", line)] for line in (plain, rolled)]
    assert losses[1] == pytest.approx(losses[0], abs=0.01)


@pytest.mark.rotated(6)
@pytest.mark.parametrize(("subtype", "channels"), [("PCM_16", 1), ("PCM_24", 2), ("FLOAT", 2)])
def test_audio_effect(subtype, channels, tmp_path):
    given, result = tmp_path / "tone é.wav", tmp_path / "driven.wav"
    tone = 0.5 * torch.arange(3001 * channels).mul(0.02).sin().view(channels, -1).T
    soundfile.write(given, tone.numpy(), 48_000, subtype)
    output = run_example(AUDIO_EFFECT, given, "--output", result, "--batches", 200)
    assert_loss_falls(output)
    assert float(re.search(r"PyTorch by (\S+)", output)[1]) < 1e-4
    driven, rate = soundfile.read(result, always_2d=True)
    assert rate == 48_000 and driven.shape == tone.shape
    assert (torch.tensor(driven) - 0.5 * torch.tanh(6 * tone)).abs().mean() < 0.1


@pytest.mark.rotated(4)
def test_audio_effect_names_a_file_that_it_cannot_use(tmp_path):
    (text := tmp_path / "text.wav").write_text("no sound")
    assert "cannot be read as a WAV file" in run_example(AUDIO_EFFECT, text, succeeds=False)
    assert "exists already" in run_example(AUDIO_EFFECT, "--output", text, succeeds=False)


def test_library_model():
    assert "The same loss and gradients" in run_example("library_model.py", "--tokens", 100)


def test_compiled_decoder():
    output = run_example("compiled_decoder.py", "--backend", "aot_eager")
    assert_loss_falls(output)
    assert "After 7: 8 9 0 1 2 3" in output


@pytest.mark.parametrize(("name", "steps"), [("self_attention.py", 100), ("tree_lstm.py", 25)])
def test_contiguous_examples(name, steps):
    assert_loss_falls(run_example(name, "--steps", steps))


@pytest.mark.parametrize("options", [[], ["--plain"]])
def test_translate(options):
    output = run_example("translate.py", "--steps", 150, *options)
    assert_loss_falls(output)
    assert int(re.search(r"(\d+) are right", output)[1]) > 0


def test_adaptive_ode():
    assert "Fitted damping 0.35;" in run_example("adaptive_ode.py")


def test_beam_search():
    output = run_example("beam_search.py", "th", "--steps", 100)
    assert_loss_falls(output)
    words = output.splitlines()[-1].split()[1:]
    assert words[0] == "the" and len(set(words)) == 5 and len({len(word) for word in words}) > 1


@pytest.mark.rotated(4)
def test_kalman():
    output = run_example("kalman.py", "--series", 30)
    rows = re.findall(r"mean (\S+), spread (\S+); expected (\S+)", output)
    means, spreads, errors = ([float(row[n]) for row in rows] for n in range(3))
    assert means == pytest.approx([0.9, 0.5, 0.7], abs=0.03)
    assert spreads == pytest.approx(errors, rel=0.4)


def test_generate_learns():
    output = run_example("generate.py", "7", "--steps", 60, "--plain")
    assert_loss_falls(output)
    assert "7=7." in output


@pytest.mark.parametrize("rolled", [False, True], ids=["plain", "rolled"])
def test_generate_gives_gpt2s_logits_gradients_and_tokens(rolled, monkeypatch):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_embd": 8, "n_head": 2, "n_layer": 1}
    config = transformers.GPT2Config(
        initializer_range=0.5, bos_token_id=0, eos_token_id=None, **sizes
    )
    gpt2 = transformers.GPT2LMHeadModel(config).eval()
    monkeypatch.syspath_prepend(EXAMPLES)
    model = importlib.import_module("generate").from_gpt2(gpt2)

    tokens = torch.randint(1, 50, (2, 5))
    logits, wanted = model(tokens.t(), rolled).transpose(0, 1), gpt2(tokens).logits
    (logits.square().mean() + wanted.square().mean()).backward()
    torch.testing.assert_close(logits, wanted, rtol=1e-4, atol=1e-4)
    gradients = model.positions.weight.grad, gpt2.transformer.wpe.weight.grad
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)

    greedy = gpt2.generate(tokens[:1], max_new_tokens=12, do_sample=False)[0, 5:].tolist()
    end = max(greedy[:-1], key=greedy.index)
    until_end = greedy[: greedy.index(end) + 1]
    assert len(until_end) > 3
    assert model.generate(tokens[0].tolist(), end, 12, rolled) == until_end


@pytest.mark.parametrize("name", ["build_and_run.py", "export_and_run.py"])
def test_a_cpp_program_gets_pythons_results(name, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    output = run_example(f"libtorch/{name}").partition("In C++:")[2]
    numbers = [float(n) for n in re.findall(r"(?:loss|gradient|states|norm) (\S+)", output)]
    assert len(numbers) == 4 and numbers[:2] == pytest.approx(numbers[2:], rel=1e-4)


def test_char_lstm_under_torchrun():
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    assert_loss_falls(run_example("char_lstm.py", "--steps", 30, "--hidden", 32, launcher=launcher))
