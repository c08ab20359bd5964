"""`python -m pycompile`."""

from __future__ import annotations

import argparse
import importlib
import sys

from pycompile.options import MODES, PRECISIONS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m pycompile")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="verify this installation, and say how to mend what fails")
    commands.add_parser("demo", help="compile a small transformer, and compare it with eager")
    bench = commands.add_parser("bench", help="measure what compiling gains on your own model")
    bench.add_argument("target", metavar="module:function", help="it returns a model, and a tuple or dict of inputs")
    bench.add_argument("--train", action="store_true", help="time the forward and the backward, not inference")
    bench.add_argument("--mode", choices=MODES, default="default")
    bench.add_argument("--quantize", choices=PRECISIONS, help="compile a quantized copy of the model")
    bench.add_argument(
        "--autocast", nargs="?", const="bfloat16", choices=["bfloat16", "float16"], help="by default to bfloat16"
    )
    bench.add_argument("--freezing", action="store_true", help="take the weights for constants")
    bench.add_argument("--dynamic", action="store_true", help="make sizes symbolic from the start")
    cache = commands.add_parser("cache", help="show or clear the cache of compiled code, or describe a bundle")
    cache.add_argument("action", nargs="?", default="show", help="`show`, `clear`, or the path of a bundle")
    cache.add_argument("--clear", action="store_true", help="the same as `clear`")
    arguments = vars(parser.parse_args())
    return importlib.import_module(f"pycompile.commands.{arguments.pop('command')}").run(**arguments)


if __name__ == "__main__":
    sys.exit(main())
