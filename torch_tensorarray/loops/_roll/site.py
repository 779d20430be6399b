"""What the source says about one loop. Rewritten code holds it as a literal of plain tuples."""

from typing import NamedTuple


class Options(NamedTuple):
    strict: bool
    checkpoint: int


class ListUse(NamedTuple):
    """How a loop uses the lists in one variable, which only its own function can reach."""

    name: str
    growth: int  # 1 if it adds at the end, -1 at the front, or else 0.
    window: int  # How many of the newest elements it reads by a constant index.
    reads_any: bool
    reads_length: bool
    escapes: bool  # Whether elements may later be given to code that we cannot see.
    sees_edits: bool  # Whether the function edits one of the loop's tensors while the list lives.
    is_used_in_part: bool  # Whether later code may drop some elements.


class RowUse(NamedTuple):
    """`name[..., counter + offset]`, with the counter at that dimension."""

    name: str
    dim: int
    offset: int
    has_more: bool  # Whether the key is a tuple.


class Site(NamedTuple):
    key: str  # Unique among all loops.
    file: str
    line: int
    options: tuple[bool, int]
    obstacle: str | None  # Why it cannot roll, whatever its values are.
    exit: str | None  # The variable that says how it was left, if it can stop before its end.
    can_break: bool  # Whether it has a `break` or a `return`.
    reads_exit: bool  # Whether what follows the steps depends on that variable.
    writes_rows: bool  # Whether it is a `while` that assigns to a subscript.
    counter_only_indexes: bool  # Whether `rows` has each use of its counter.
    state: tuple[str, ...]  # The variables that it assigns, and that are read after that step.
    used: tuple[str, ...]  # All variables that it needs from outside.
    indexed: tuple[str, ...]  # The variables and attributes that it indexes with its counter.
    edited_later: tuple[str, ...]  # Those of its variables whose tensors later code may edit.
    fresh: tuple[str, ...]  # Those of `state` whose first tensor has no other name.
    lists: tuple[tuple[object, ...], ...]  # Each is a `ListUse`.
    rows: tuple[tuple[object, ...], ...]  # Each is a `RowUse`.
    # The tensors that it extends by `cat`, with the dimension and whether it also reads them.
    growing: tuple[tuple[str, int, bool], ...]


FINISHED = -1  # In the exit variable. It is 0 while the loop goes on, and above for each `break`.
