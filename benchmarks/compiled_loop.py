"""An unrolled RNN under torch.compile, through TensorArrays and through a list."""

import argparse
import os
import tempfile

import torch
from against_list import operands, with_arrays, with_list
from measure import check_agreement, median_seconds, report, seconds, setup, training


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=64)
    args = setup(__doc__, parser)
    x, w = operands(args.steps, args.device)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        training(torch.compile(lambda x: x.cos()), x)()  # Starts the compiler.
        runs, compile_times = {}, {}
        for name, form in {"TensorArray": with_arrays, "list": with_list}.items():
            # Equal graphs must not share compiled code.
            with torch._inductor.utils.fresh_cache():
                runs[name] = training(torch.compile(form, fullgraph=True), x, w)
                compile_times[name] = seconds(runs[name])
        check_agreement(runs)
        times = median_seconds(runs, rounds=501)
    for name in runs:
        print(f"{name:12}{times[name] * 1e3:7.3f} ms, compiled in {compile_times[name]:.1f} s")
    report("time / list", times["TensorArray"] / times["list"], at_most=1.05)
    report("compile time / list", compile_times["TensorArray"] / compile_times["list"], at_most=1.5)


if __name__ == "__main__":
    main()
