"""The compiled library."""

from typing import TYPE_CHECKING

from . import loader, recipe, values

_directory = loader.find_or_build()

if TYPE_CHECKING:
    from . import _C as binding
else:
    binding = loader.load_binding(_directory)
binding.set_value_converter(values.to_element)


def library_path() -> str:
    """The shared library that a C++ program loads to run a saved model. It needs no Python."""
    return str(_directory / recipe.CORE_LIBRARY)
