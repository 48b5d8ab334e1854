"""Meeting a budget: sensitivities and costs, the search space, and the strategy that goes through it."""

from halka.search.fallback import hold_floor
from halka.search.float_layers import keep_up_with_float
from halka.search.module_problem import draw_for
from halka.search.run import out_of_time, search

__all__ = ["draw_for", "hold_floor", "keep_up_with_float", "out_of_time", "search"]
