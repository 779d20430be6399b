"""Writes a frozen function as a C library."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..arguments import Arguments
from ..variants import Variant
from .interface import Interface
from .source import source_of
from .text import MARK

_CMAKE = """\
# {mark}
cmake_minimum_required(VERSION 3.16)
project(frozen_models LANGUAGES CXX)

option(FROZEN_NATIVE "Use every instruction of this machine, which others may lack" OFF)

foreach(model {names})
  add_library(${{model}} ${{model}}.cpp)
  target_include_directories(${{model}} PUBLIC ${{CMAKE_CURRENT_SOURCE_DIR}})
  target_compile_features(${{model}} PRIVATE cxx_std_17)
  target_compile_options(${{model}} PRIVATE -O2 -fno-fast-math -fno-math-errno -fno-exceptions
    -fno-rtti $<$<BOOL:${{FROZEN_NATIVE}}>:-march=native>)
  set_target_properties(${{model}} PROPERTIES POSITION_INDEPENDENT_CODE ON)
endforeach()
"""


_TARGETS_OF_CMAKE = "all clean edit_cache help install preinstall rebuild_cache".split()


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return MARK.encode() in file.readline()


def save(arguments: Arguments, variants: Sequence[Variant], folder: Path, name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name)):
        raise ValueError(
            "save: invalid argument: the name starts C functions, so it must be an ASCII letter "
            f"and then letters, digits or _, got {name!r}"
        )
    if name in _TARGETS_OF_CMAKE:
        raise ValueError(f"save: invalid argument: CMake keeps the name {name!r} for itself")
    interface = Interface(name, arguments, variants)
    others = {path.stem for path in folder.glob("*.cpp") if _is_ours(path)}
    files = {
        folder / f"{name}.h": interface.header(),
        folder / f"{name}.cpp": source_of(interface, variants),
        folder / "CMakeLists.txt": _CMAKE.format(
            mark=MARK, names=" ".join(sorted({*others, name}))
        ),
    }
    for path in files:
        if path.exists() and not _is_ours(path):
            raise FileExistsError(
                f"save: {path} was not written by save, and would be lost; use a folder of its own"
            )
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        path.write_text(text, encoding="ascii")
