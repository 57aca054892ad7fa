"""JUnit XML: a suite for each file, and a case for each tensor or check."""

from collections.abc import Iterator
from xml.etree import ElementTree

from tensorcheck.core.report import Finding, Problem, Report
from tensorcheck.render.page import ViewOptions, inert

Case = tuple[str | None, str | None]  # A file and a tensor.


def _checked(report: Report) -> Iterator[Case]:
    body = report.body
    yield from ((file["path"], tensor["name"]) for file in body.get("files", ()) for tensor in file["tensors"])
    yield from ((tensor["file"], tensor["name"]) for tensor in body.get("tensors", ()))
    yield from ((checkpoint["path"], None) for checkpoint in body.get("checkpoints", ()))
    checks = body.get("checks", ())
    yield from ((None, f"{check['name']} ({check['dtype']})" if checks[1:] else check["name"]) for check in checks)


def render(report: Report, options: ViewOptions) -> str:
    # Keyed by name, since GitLab drops a second case of the same one.
    suites: dict[str | None, dict[str | None, list[Finding | Problem]]] = {}
    for file, tensor in _checked(report):
        suites.setdefault(file, {}).setdefault(tensor, [])
    items: list[Finding | Problem] = [*report.errors, *report.findings]
    for item in items:
        suites.setdefault(item.file, {}).setdefault(item.tensor, []).append(item)
    root = ElementTree.Element("testsuites", name=f"tensorcheck {report.command}")
    for file, cases in (suites or {None: {None: []}}).items():
        name = inert(file or f"tensorcheck {report.command}")
        suite = ElementTree.SubElement(root, "testsuite", name=name)
        for tensor, found in cases.items():
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=inert(tensor or "(as a whole)"))
            _describe(case, found)
    for element in (root, *root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(attribute, str(sum(1 for _ in element.iter(tag))))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "us-ascii", xml_declaration=True)).decode() + "\n"


def _describe(case: ElementTree.Element, found: list[Finding | Problem]) -> None:
    for tag, severity in (("error", None), ("failure", "error"), ("system-out", "warning")):
        if items := [item for item in found if getattr(item, "severity", None) == severity]:
            element = ElementTree.SubElement(case, tag)
            element.text = "\n".join(f"{severity or 'error'}: {inert(item.message)}" for item in items)
            if tag != "system-out":
                element.attrib.update(message=inert(items[0].message), type=getattr(items[0], "rule", "unreadable"))
