"""Strict JSON, in ASCII."""

import json

from tensorcheck.core.report import Report
from tensorcheck.render.page import ViewOptions


def render(report: Report, options: ViewOptions) -> str:
    return json.dumps(report.to_dict(), allow_nan=False, check_circular=False) + "\n"
