"""The public surface. What only some programs use is left out here, so that the others start sooner."""

from pycompile.api.compiling import compile, install, reset, stats
from pycompile.api.functions import set_stance
from pycompile.api.markers import (
    allow_in_graph,
    assume_constant_result,
    disable,
    graph_break,
    is_compiling,
    mark_dynamic,
)
from pycompile.driver.backends import aot_backend, list_backends, register_backend
