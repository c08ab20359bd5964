"""The C++ target: kernels at the host's vector width, and templates for products."""

from __future__ import annotations

from pycompile.inductor.cpp.rules import RULES
from pycompile.inductor.cpp.schedule import SCHEDULE
from pycompile.inductor.cpp.templates.choices import prefers_channels_last
from pycompile.inductor.target import Target

CPP = Target(RULES, SCHEDULE, prefers_channels_last, accumulates=lambda dtype: True)
