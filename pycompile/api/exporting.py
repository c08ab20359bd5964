"""`export`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

from pycompile.options import parse_options
from pycompile.runtime.collector import collector_paused


def export(
    model: Callable[..., object],
    args: Sequence[object],
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, object] | None = None,
    dynamic: bool | None = None,
    targets: Iterable[str] | None = None,
) -> None:
    """Writes `model(*args, **kwargs)`, without gradients, to a folder that C or `load_exported` can run.

    Args:
        args: a tuple. Its tensors and those of `kwargs` are the inputs, and all else is a constant.
        dynamic: True lets every size change that can. Otherwise only those that `mark_dynamic` has marked may.
        targets: some of "avx2", "avx512" and "aarch64". By default, all those of this machine's architecture.
    """
    from pycompile.exporting.examples import Example
    from pycompile.exporting.folder import write_folder
    from pycompile.exporting.targets import find_targets

    if not callable(model):
        raise TypeError(f"export takes a function, a method or a module, not {model!r}")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, such as (x,), not a {type(args).__name__}")
    if not isinstance(kwargs, (Mapping, type(None))):
        raise TypeError(f"kwargs must be a dict, not a {type(kwargs).__name__}")
    options = parse_options(None, dynamic, True, None, {})
    with torch.inference_mode(False), torch.no_grad(), collector_paused():
        write_folder(Example(model, args, kwargs or {}), options.dynamic, find_targets(targets), Path(path).absolute())
