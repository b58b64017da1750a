"""A document as text, Markdown, LaTeX, CSV, JSON or HTML. Names stay text in each."""

import base64
import csv
import html
import io
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from tabulate import tabulate

from dare_domainbed.notices import one_line
from dare_domainbed.report.render import svg
from dare_domainbed.report.render.document import ChartSection, Document, ReportTable, marked
from dare_domainbed.report.render.latex import as_latex, as_tabular
from dare_domainbed.report.render.plot import figure_bytes

JSON_FORMAT = 1
Escape = Callable[[str], str]

# Every column that a CSV report can have, in its order. The leading ones are always there.
_LEADERBOARD_HEADER = (
    "selection,dataset,algorithm,test_env,mean,stderr,n_trials,n_draws,note"
    "(,difference,difference_low,difference_high,p_value,n_pairs)?(,selected)?(,metric,select_by)?"
    "(,backbone)?(,full_name)?(,row_group,column_group)?(,n_test_rows)?"
)
_DIAGNOSIS_HEADER = "dataset,test_env,arm,mean,stderr,n_trials,measure"
_START_OF_JSON = (
    r'\{\n "format": \d+,\n "rows": \[\n  \{\n   '
    r'("selection": .*\n   "dataset": .*\n   "algorithm"'
    r'|"dataset": .*\n   "test_env": .*\n   "arm")'
)


def is_data_report(start: str) -> bool:
    """Say whether a file that starts with this text is a report of ours in CSV or JSON."""
    pattern = f"{_LEADERBOARD_HEADER}\n|{_DIAGNOSIS_HEADER}\n|{_START_OF_JSON}"
    return re.match(pattern, start) is not None


def _grid(table: ReportTable, escape: Escape, best: str, style: str) -> str:
    """Align a table in one of tabulate's styles. Each group of rows gets a line before it."""
    rows = []
    for index, row in enumerate(table.rows):
        if index in table.breaks or index in table.headings:
            blanks = [""] * (len(table.headers) - 1)
            rows.append([escape(table.headings.get(index, "")), *blanks])
        rows.append(marked(row, escape, best))
    headers = [escape(header) for header in table.flat_headers()]
    return tabulate(rows, headers, style, disable_numparse=True)


def _plain(text: str) -> str:
    return one_line(text).replace("±", "+/-")


def as_text(document: Document) -> str:
    """Give the tables in plain text, each with its notes."""
    blocks = []
    for table in document.tables:
        lines = [_plain(table.title), _grid(table, _plain, "%s *", "simple")]
        if table.marks_a_best():
            lines.append("* best in its column")
        lines += map(_plain, table.notes)
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks) + "\n"


def _markdown(text: str) -> str:
    """Escape text for Markdown. An underscore inside a word starts no emphasis, so it stays."""
    return re.sub(r"([\\`*|<>\[\]&~$#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", one_line(text))


def as_markdown(document: Document) -> str:
    """Give the tables in GitHub's Markdown, and then the warnings."""
    blocks = []
    for table in document.tables:
        blocks.append(f"### {_markdown(table.title)}")
        blocks.append(_grid(table, _markdown, "**%s**", "github"))
        blocks += map(_markdown, table.notes)
    for warning in document.warnings:
        blocks.append(f"Warning: {_markdown(warning)}")
    return "\n\n".join(blocks) + "\n"


def _is_formula(text: str) -> bool:
    """Say whether a spreadsheet would run this cell. A name such as +90% cannot be a formula."""
    if re.fullmatch(r"[+-][\d.]+%?", text):
        return False
    return re.match(r"\s*[=+\-@]|[\t\r]", text) is not None


def _csv_field(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, sort_keys=True)
    if isinstance(value, str) and _is_formula(value):
        return f"'{value}"
    return value


def csv_line(fields: Iterable[Any]) -> str:
    """Give one line of CSV, in which text stays text when a spreadsheet opens it."""
    line = io.StringIO()
    # A writer quotes only the characters of its own line ending, so give it both.
    csv.writer(line, lineterminator="\r\n").writerow(map(_csv_field, fields))
    return line.getvalue().removesuffix("\r\n") + "\n"


def as_csv(document: Document) -> str:
    """Give a header, and a line for each cell."""
    lines = [csv_line(document.rows[0].keys())]
    for row in document.rows:
        lines.append(csv_line(row.values()))
    return "".join(lines)


def as_json(document: Document) -> str:
    """Give the rows of the CSV format, with the notes and the warnings."""
    content = {
        "format": JSON_FORMAT,
        "rows": document.rows,
        **document.extras,
        "notes": {table.title: table.notes for table in document.tables if table.notes},
        "warnings": document.warnings,
    }
    # Users' hparams may hold NaN or Infinity, which strict JSON spells only as text.
    strict = json.loads(json.dumps(content), parse_constant=str)
    return json.dumps(strict, indent=1) + "\n"


_MOST_OPEN_GROUPS = 6  # Of charts, in one section.
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em;
  color: #1c1c1c; background: #fff }
h2 { font-size: 1.1em; margin-top: 2em }
div { overflow-x: auto }
table { border-collapse: collapse; border-block: 2px solid; font-variant-numeric: tabular-nums }
th, td { padding: .3em .7em; text-align: left; white-space: nowrap; vertical-align: top }
thead tr { border-bottom: 1px solid }
tr.apart { border-top: 1px dashed }
.listing td { white-space: normal; overflow-wrap: anywhere; font-size: .85em; min-width: 3em }
p { font-size: .9em; margin: .4em 0; overflow-wrap: anywhere }
.warning { background: #fff4d6; padding: .4em .8em }
img { max-width: 100%; margin-top: 2em }
h3 { font-size: 1em; margin: 1.2em 0 0; overflow-wrap: anywhere }
summary { cursor: pointer; margin: .4em 0 }
.legend { margin-top: 1em }
h3 + .legend { margin-top: 0 }
"""


def _html(text: str) -> str:
    return html.escape(one_line(text))


def _html_table(table: ReportTable) -> str:
    """Give a table under its title, with its notes."""
    attribute = ' class="listing"' if table.listing else ""
    headers = "".join(f"<th>{_html(header)}</th>" for header in table.flat_headers())
    lines = [
        f"<h2>{_html(table.title)}</h2><div><table{attribute}>",
        f"<thead><tr>{headers}</tr></thead><tbody>",
    ]
    for index, row in enumerate(table.rows):
        line = '<tr class="apart">' if index in table.breaks else "<tr>"
        if index in table.headings:
            line += f'<td colspan="{len(row)}"><i>{_html(table.headings[index])}</i></td></tr><tr>'
        for cell in marked(row, _html, "<b>%s</b>"):
            line += f"<td>{cell}</td>"
        lines.append(line + "</tr>")
    lines.append("</tbody></table></div>")
    for note in table.notes:
        lines.append(f"<p>{_html(note)}</p>")
    return "\n".join(lines)


def notebook_html(document: Document) -> str:
    """Give the tables alone, for a notebook to display."""
    tables = "\n".join(map(_html_table, document.tables))
    # These classes keep a notebook from typesetting what stands between dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{tables}</div>'


def _html_section(section: ChartSection) -> list[str]:
    """Give each dataset's charts. They are folded away unless the page stays short with them."""
    lines = []
    n_groups = sum(map(len, section.groups.values()))
    attribute = " open" if n_groups <= _MOST_OPEN_GROUPS else ""
    for dataset, groups in section.groups.items():
        if not groups:
            continue
        lines.append(f"<details{attribute}><summary>{_html(dataset)}</summary>")
        for group in groups:
            if group.title != dataset:
                lines.append(f"<h3>{_html(group.title)}</h3>")
            lines.append(svg.group_html(group))
        lines.append("</details>")
    if not lines:
        return []
    return [f"<h2>{_html(section.title)}</h2>", f"<p>{_html(section.note)}</p>", *lines]


def as_html(document: Document) -> str:
    """Give one page that needs no other file: warnings, tables, the plot and the evidence."""
    title = _html(document.title)
    lines = [
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
        f"<title>{title}</title><style>{_STYLE}{svg.STYLE}</style></head><body>",
        f"<h1>{title}</h1>",
    ]
    for warning in document.warnings:
        lines.append(f'<p class="warning">{_html(warning)}</p>')
    lines += map(_html_table, document.tables)
    if document.panels:
        image = base64.b64encode(figure_bytes(document.panels, "svg")).decode()
        lines.append(f'<img alt="The tables, plotted" src="data:image/svg+xml;base64,{image}">')
    for summary, tables in document.details.items():
        lines.append(f"<details><summary>{_html(summary)}</summary>")
        lines += map(_html_table, tables)
        lines.append("</details>")
    if document.evidence:
        for section in document.evidence.sections:
            lines += _html_section(section)
        lines.append(_html_table(document.evidence.cost))
        lines.append(f"<h2>Protocol</h2><p>{_html(document.evidence.protocol)}</p>")
    lines.append("</body></html>")
    return "\n".join(lines) + "\n"


FORMATS = {
    "text": as_text,
    "markdown": as_markdown,
    "latex": as_latex,
    "tabular": as_tabular,
    "csv": as_csv,
    "json": as_json,
    "html": as_html,
}
SUFFIXES = {".md": "markdown", ".tex": "latex", ".csv": "csv", ".json": "json", ".html": "html"}
