"""The public surface."""

from pycompile.api.bundling import load_cache, save_cache
from pycompile.api.compiling import compile, install, reset, stats
from pycompile.api.exporting import export
from pycompile.api.functions import set_stance
from pycompile.api.inspecting import explain, verify
from pycompile.api.markers import (
    allow_in_graph,
    assume_constant_result,
    disable,
    graph_break,
    is_compiling,
    mark_dynamic,
)
from pycompile.api.quantizing import quantize
from pycompile.driver.backends import aot_backend, list_backends, register_backend
