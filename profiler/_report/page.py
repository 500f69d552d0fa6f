"""The report: one file that needs no network. Python makes its tables, `static/` its charts."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from .._sizes import format_size, format_time
from . import text
from .analysis import Analysis
from .format import ROLES
from .page_data import pack
from .plans import ChangedProgram, LineChange, changed_programs, plan_of
from .refusal import last_refusal
from .steps import Steps, find_growth, find_steps
from .summary import malformed
from .tables import Group, by_line, by_role, by_scope, bytes_with_a_line

_MOST_GROWING = 12


def render(title: str, analysis: Analysis | None, summary: Mapping[str, Any]) -> str:
    left_out = malformed(summary)
    summary = {name: value for name, value in summary.items() if name not in left_out}
    steps = find_steps(analysis) if analysis else None
    sections = _sections(analysis, steps) if analysis else _sections_of_summary(summary)
    refusal = sections.get("refusal")
    series = {
        "roles": ROLES,
        "losses": summary.get("losses"),
        "liveBytes": None if analysis else summary.get("live_bytes"),
        "budget": summary.get("budget_bytes"),
        "growth": [growth.levels for growth in sections.get("growth", [])],
    }
    return _template().render(
        title=title,
        run=summary,
        left_out=left_out,
        data=pack(analysis, steps, [refusal.tag] if refusal else [], series),
        **sections,
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "static"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": format_size, "signed": text.signed_size, "time": format_time}
    environment.filters["thousands"] = "{:,}".format
    environment.filters["line"] = lambda stack, analysis: analysis.line(stack)
    environment.globals |= {"asset": _asset, "roles": ROLES}
    return environment.get_template("report.html.jinja")


def _asset(name: str) -> Markup:
    return Markup(files(__package__).joinpath("static", name).read_text("utf-8"))


def _sections_of_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The template's variables for a run that has only a summary."""
    lines = [Group(row["line"], row["bytes"], []) for row in summary.get("peak_lines") or ()]
    changed, changes = [], []
    for row in summary.get("changed_programs") or ():
        changed.append(ChangedProgram._make(row[name] for name in ChangedProgram._fields))
    for row in summary.get("plan_lines") or ():
        before = Group(row["line"], row["jit_bytes"], [])
        changes.append(LineChange(before, before._replace(size=row["bytes"]), []))
    return {"peak_lines": lines, "changed": changed, "line_changes": changes}


def _sections(analysis: Analysis, steps: Steps | None) -> dict[str, Any]:
    peak, refusal = analysis.peak, last_refusal(analysis)
    holdings = peak.holdings if peak else []
    return {
        "analysis": analysis,
        "by_line": lambda holdings: by_line(analysis, holdings),
        "peak": peak,
        "peak_site": peak and peak.site and peak.site.stack and text.site_text(analysis, peak.site),
        "peak_scopes": by_scope(holdings),
        "peak_roles": by_role(holdings),
        "with_a_line": bytes_with_a_line(holdings),
        "idle_bytes": sum(held.size for held in holdings if held.is_idle),
        "ending": text.ending_text(analysis),
        "gaps": text.gaps_text(analysis),
        "outside": text.outside_text(analysis).splitlines(),
        "refusal": refusal,
        "refusal_heading": refusal and text.refusal_heading(analysis, refusal),
        "shortage": refusal and text.shortage_text(refusal),
        "steps": steps,
        "growth": find_growth(analysis, steps)[:_MOST_GROWING],
        "changed": changed_programs(analysis),
        "plan": plan_of(analysis, steps),
    }
