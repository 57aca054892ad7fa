"""How an evaluated expression is shown."""

from tensorcheck.core.report import Report
from tensorcheck.render.page import Page, Span, ViewOptions, inert, line
from tensorcheck.render.views import tensors


def summary(report: Report) -> str:
    rules = [finding.rule for finding in report.findings if finding.severity == "error"]
    if rules:
        return {"assert": "a guard failed", "gradient": "NaN or Inf in the backward pass"}.get(rules[0], "NaN or Inf")
    written = "".join(f"; wrote {path}" for path in report.body.get("written", ()))
    return f"no op made a NaN or Inf{', forwards or backwards' * ('gradients' in report.body)}{written}"


def coverage(report: Report) -> Page:
    text = report.body["expression"]
    if not (span := report.body.get("span")):
        return [line(text, indent=2)]
    before, inside = text[: span[0]], text[span[0] : span[1]]
    return [
        line(before, Span(inside, "bold red"), text[span[1] :], indent=2, drawing=True),
        line(Span("^" * len(inert(inside)), "red"), indent=2 + len(inert(before)), drawing=True),
    ]


def details(report: Report, options: ViewOptions) -> Page:
    return [item for entry in report.body["printed"] + report.body["results"] for item in tensors.glimpse(entry)]
