"""The errors that both forms of traced storage report, as in csrc/array/ledger.cpp."""

_REWRITE = "write to another slot, or pass overwrite=True to the default storage"

ALREADY_WRITTEN = f"was already written; {_REWRITE}"
ALREADY_READ = f"was already read; {_REWRITE}"
CLEARED = "was cleared by an earlier read; read it with ta[i], or pass clear_after_read=False"
NEVER_WRITTEN = (
    "was never written, and the element shape does not say which zeros to give; "
    "write it first, or pass a full element_shape"
)
EDITED = "was modified in place after it was written; write a clone"
NO_ELEMENTS = (
    "there are no elements, and the element shape is not fully defined; pass element_shape"
)
