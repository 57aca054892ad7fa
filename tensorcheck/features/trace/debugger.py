"""--pdb: opens the debugger in the user's code, where a NaN or Inf does harm."""

import pdb
import sys

from tensorcheck.features.trace.rules import origin_of_nonfinite
from tensorcheck.policy import Policy
from tensorcheck.tracing.events import Traced
from tensorcheck.tracing.sites import users_frame
from tensorcheck.tracing.tracer import Tracer


def enter(traced: Traced, tracer: Tracer) -> None:
    if (frame := users_frame()) is None:
        return
    for finding in origin_of_nonfinite(traced, Policy()):
        print(f"tensorcheck: {finding.file}:{finding.line}: {finding.message}", file=sys.stderr, flush=True)
    was_checking, tracer.is_checking = tracer.is_checking, False  # What the user tries out is no part of the program.
    try:
        debugger = pdb.Pdb(nosigint=True)
        debugger.reset()
        debugger.interaction(frame, None)
    finally:
        tracer.is_checking = was_checking
