from __future__ import annotations

from typing import Any

import torch

C: Any = torch._C

# Under any of these, torch calls mean something that a graph of ours would not do.
FOREIGN_MODES = (C._len_torch_dispatch_stack, C._len_torch_function_stack, C._are_functorch_transforms_active, C._is_tracing)


def is_foreign_mode_active() -> bool:
    return any(query() for query in FOREIGN_MODES)
