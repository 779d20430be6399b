"""A file for each rule of the table, except `impl`, which is the runtime."""
