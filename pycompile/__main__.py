"""`python -m pycompile`."""

from __future__ import annotations

import argparse
import importlib
import sys

COMMANDS = {"demo": "compile a small transformer, and compare it with eager"}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m pycompile")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, description in COMMANDS.items():
        commands.add_parser(name, help=description)
    return importlib.import_module(f"pycompile.commands.{parser.parse_args().command}").run()


if __name__ == "__main__":
    sys.exit(main())
