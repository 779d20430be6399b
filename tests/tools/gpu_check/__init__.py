"""`make gpu-check`: builds, tests and measures on one device in two timed runs, for one report.

It installs nothing and needs no network. Each part runs in processes of its own, so a crash, a hang
or a device assertion costs only the test or the benchmark in which it happens.
"""
