"""The public surface."""

from pycompile.api.compiling import aot_backend, compile, reset, stats
from pycompile.api.functions import set_stance
from pycompile.api.markers import (
    allow_in_graph,
    assume_constant_result,
    disable,
    graph_break,
    is_compiling,
    mark_dynamic,
)
