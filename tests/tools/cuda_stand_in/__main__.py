import argparse
import sys

import cuda_stand_in

from . import build, lines
from .running import run_pytest


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m cuda_stand_in",
        description=cuda_stand_in.__doc__,
        epilog="All other arguments go to pytest.",
        allow_abbrev=False,
    )
    parser.add_argument("--sanitize", choices=build.SANITIZERS, default="address")
    parser.add_argument(
        "--every-line", action="store_true", help="fail if a line that only a GPU needs has not run"
    )
    args, for_pytest = parser.parse_known_args()
    if args.every_line and args.sanitize != "address":
        parser.error("only the build for the address sanitizer counts lines")

    sanitizer = build.SANITIZERS[args.sanitize]
    objects, preload = build.build(sanitizer)
    lines.forget(objects)
    status = run_pytest(sanitizer, preload, for_pytest).returncode
    return status or int(args.every_line and not lines.report(objects))


sys.exit(main())
