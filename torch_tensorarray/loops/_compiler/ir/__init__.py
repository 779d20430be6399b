"""The compiler's intermediate representation: instructions on strided views of typed buffers."""
