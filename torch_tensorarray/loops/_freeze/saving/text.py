"""Puts the user's names and numbers into C, where they must not become code."""

import re
from collections.abc import Container

MARK = "Written by torch_tensorarray.freeze, which will overwrite any changes."

# The keywords of C and C++, and the macros and types in lower case that a user is likely to have.
_RESERVED = """
    alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char16_t
    char32_t char8_t class co_await co_return co_yield compl complex concept const const_cast
    consteval constexpr constinit continue decltype default delete do double dynamic_cast else enum
    errno explicit export extern false float for friend goto i386 if imaginary inline int linux long
    mutable namespace new noexcept noreturn not not_eq nullptr operator or or_eq private protected
    public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast stderr stdin stdout struct switch template this thread_local throw
    true try typedef typeid typename typeof typeof_unqual union unix unsigned using virtual void
    volatile while xor xor_eq
    """.split()
_ESCAPES = [
    chr(byte) if re.fullmatch(r"[\w .,:;'()\[\]<>=+-]", chr(byte), re.ASCII) else f"\\{byte:03o}"
    for byte in range(256)
]


def escaped(text: str | bytes) -> str:
    """For a string literal or a comment."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    return "".join(map(_ESCAPES.__getitem__, data))


def identifier(name: str, taken: Container[str]) -> str:
    """As near to the name as is safe."""
    word = "_".join(re.findall("[a-z0-9]+", name.lower()))
    if not word[:1].isalpha():
        word = f"in{word}"
    while word in taken or word in _RESERVED or re.fullmatch(r"(u?int\d+|size)_t", word):
        word += "2" if word.endswith("_") else "_"
    return word
