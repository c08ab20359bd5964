import itertools

import pytest
from exports import NATIVE

import pycompile


@pytest.fixture
def export(tmp_path):
    """Exports into a new folder, by default for only one target that runs here, and gives the folder."""
    numbers = itertools.count()

    def run(model, *args, targets=(NATIVE,), **options):
        folder = tmp_path / f"model{next(numbers)}"
        pycompile.export(model, args, folder, targets=targets, **options)
        return folder

    return run
