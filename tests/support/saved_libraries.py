"""Builds what `frozen.save` wrote for some platform, and runs it there on given tensors."""

import ctypes
import shutil
import subprocess
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

STRICT = "-std=c++17 -O2 -fno-exceptions -fno-rtti -Wall -Wextra -Werror"
SANITIZED = "-O1 -march=native -fsanitize=address,undefined -fno-sanitize-recover=all"
_RUN_WASM = """
const { WASI } = require("wasi"), wasi = new WASI({ version: "preview1", returnOnExit: false });
WebAssembly.instantiate(require("fs").readFileSync(process.argv[1]), wasi.getImportObject())
  .then(({ instance }) => wasi.start(instance));
"""


class Platform(NamedTuple):
    compiler: str
    runner: tuple[str, ...] = ()
    vector_multiply: str = ""  # A pattern in the assembly of vectorised code.


PLATFORMS = {
    "sse2": Platform("g++", (), r"mulps"),
    "avx2": Platform("g++ -mavx2 -mfma", (), r"vfmadd\d+ps.*%ymm"),
    "native": Platform("g++ -march=native -O3"),
    "clang": Platform("clang++ -march=native"),
    "sanitized": Platform(f"g++ {SANITIZED}"),
    "arm": Platform("aarch64-linux-gnu-g++ -static", ("qemu-aarch64",), r"fmla\s+v\d+\.4s"),
    "wasm": Platform(
        "clang++ --target=wasm32-wasi -msimd128",
        ("node", "--no-warnings", "-e", _RUN_WASM),
        r"f32x4\.mul",
    ),
}

# It reads the sizes, each tensor's bytes and the inputs, and writes the code and the results. Each
# block of memory is as tight as it may be, for the sanitizer, and the workspace is dirty.
_MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"
struct Memory {{
  void* start;
  template <class T> operator T*() const {{ return static_cast<T*>(start); }}
}};
int main() {{
  int64_t n[{sizes} + {tensors}];
  const int64_t* bytes = n + {sizes};
  while (fread(n, sizeof n, 1, stdin)) {{
    Memory t[{tensors}];
    for (int k = 0; k < {tensors}; ++k) {{
      t[k].start = malloc(bytes[k]);
      if (k < {inputs} && bytes[k] && !fread(t[k].start, bytes[k], 1, stdin)) abort();
    }}
    const size_t size = model_workspace_size({size_arguments}) + 1;
    char* workspace = (char*)memset(malloc(size), 0xff, size);
    if (const int code = model_run({run_arguments})) return fputs(model_error(code), stderr), 1;
    for (int k = 0; k < {tensors}; ++k) {{
      if (k >= {inputs}) fwrite(t[k].start, bytes[k], 1, stdout);
      free(t[k].start);
    }}
    free(workspace);
  }}
}}
"""


def compile_for(platform, *arguments):
    compiler, *flags = PLATFORMS[platform].compiler.split()
    for tool in (compiler, *PLATFORMS[platform].runner[:1]):
        if shutil.which(tool) is None:
            pytest.skip(f"needs {tool}, which .ci/run installs")
    command = [compiler, *STRICT.split(), *flags, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0 and not run.stderr, run.stderr[:4000]
    return run.stdout


def _bytes_of(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def run_on(platform, folder, calls):
    """Each call is its sizes, its inputs, and tensors like its results. Returns their results."""
    calls = [[tree_leaves(part) for part in call] for call in calls]
    sizes, inputs, results = map(len, calls[0])
    numbers = [f"n[{k}]" for k in range(sizes)]
    arguments = ["workspace + 1", *numbers, *(f"t[{k}]" for k in range(inputs + results))]
    main = _MAIN.format(
        sizes=sizes,
        inputs=inputs,
        tensors=inputs + results,
        size_arguments=", ".join(numbers),
        run_arguments=", ".join(arguments),
    )
    (folder / "main.cc").write_text(main)
    compile_for(platform, folder / "main.cc", folder / "model.cpp", "-o", folder / "main")
    given = []
    for sizes, inputs, results in calls:
        given += [torch.tensor([*sizes, *(t.nbytes for t in (*inputs, *results))]), *inputs]
    (folder / "input").write_bytes(torch.cat(list(map(_bytes_of, given))).numpy().tobytes())
    with (folder / "input").open("rb") as source, (folder / "output").open("wb") as target:
        command = [*PLATFORMS[platform].runner, folder / "main"]
        run = subprocess.run(command, stdin=source, stdout=target, stderr=subprocess.PIPE)
    assert run.returncode == 0, run.stderr.decode()[:4000]
    with (folder / "output").open("rb") as output:

        def read(like):
            data = torch.tensor(list(output.read(like.nbytes)), dtype=torch.uint8)
            return data.view(like.dtype).view(like.shape)

        return [list(map(read, results)) for *_, results in calls]


class Library:
    """In this process, for calls that share memory or fail."""

    def __init__(self, frozen, folder):
        frozen.save(folder)
        self.path = folder / "model.so"
        compile_for("native", "-shared", "-fPIC", folder / "model.cpp", "-o", self.path)
        self.c = ctypes.CDLL(str(self.path))
        self.c.model_workspace_size.restype = ctypes.c_size_t
        self.c.model_error.restype = ctypes.c_char_p

    def workspace_size(self, *sizes):
        return self.c.model_workspace_size(*map(ctypes.c_int64, sizes))

    def run(self, sizes, *tensors):
        """Returns the error's text."""
        workspace = torch.empty(self.workspace_size(*sizes), dtype=torch.uint8)
        first, *rest = (ctypes.c_void_p(t.data_ptr()) for t in (workspace, *tensors))
        code = self.c.model_run(first, *map(ctypes.c_int64, sizes), *rest)
        return self.c.model_error(code).decode()
