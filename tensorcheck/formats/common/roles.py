"""What a tensor is for, as far as its name says. Formats that know more say so themselves."""

import math
import re

from tensorcheck.core.boxes import Shape
from tensorcheck.core.tensor import Role

_TELLING_WORD = re.compile(r"opt|exp_avg|momentum|square_avg|step|epoch|iter|num_batches|rng|random")
_OPTIMIZER = re.compile(
    r"(^|[./])(optimi[sz]ers?(_\w+)?|\w+_optimizer|opt_state|optim(_state\w*)?)[./]"
    r"|[./](exp_avg(_sq)?|max_exp_avg_sq|momentum_buffer|square_avg)$"
)
_COUNTER = re.compile(r"(^|[./])((global_)?step|epoch|iter(ations?)?|num_batches_tracked)(:0)?$")
_RANDOM_STATE = re.compile(r"(^|[./_])(rng|random)_states?($|[./])")


def role_of(name: str, shape: Shape) -> Role:
    if not _TELLING_WORD.search(name):  # Most names end here, which matters when there are 100,000.
        return "data"
    if (_COUNTER.search(name) and math.prod(shape) == 1) or _RANDOM_STATE.search(name):
        return "counter"
    if _OPTIMIZER.search(name):
        return "optimizer" if shape else "counter"
    return "data"
