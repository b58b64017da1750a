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
from dare_domainbed.report.render.document import Best, Document, Table, marked
from dare_domainbed.report.render.latex import as_latex, as_tabular
from dare_domainbed.report.render.plot import figure_bytes

JSON_FORMAT = 1
Escape = Callable[[str], str]


def _grid(table: Table, escape: Escape, best: str, style: str) -> str:
    rows = [marked(row, escape, best) for row in table.rows]
    for index in sorted({*table.breaks, *table.headings}, reverse=True):
        rows.insert(
            index, [escape(table.headings.get(index, "")), *[""] * (len(table.headers) - 1)]
        )
    return tabulate(rows, list(map(escape, table.flat_headers())), style, disable_numparse=True)


def _plain(text: str) -> str:
    return one_line(text).replace("±", "+/-")


def as_text(document: Document) -> str:
    blocks = []
    for table in document.tables:
        marked = any(isinstance(cell, Best) for row in table.rows for cell in row)
        notes = [*(["* best in its column"] if marked else []), *map(_plain, table.notes)]
        blocks.append(
            "\n".join([_plain(table.title), _grid(table, _plain, "%s *", "simple"), *notes])
        )
    return "\n\n".join(blocks) + "\n"


def _markdown(text: str) -> str:
    # An underscore inside a word starts no emphasis.
    return re.sub(r"([\\`*|<>\[\]&~$#]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", one_line(text))


def as_markdown(document: Document) -> str:
    blocks = []
    for table in document.tables:
        blocks += [f"### {_markdown(table.title)}", _grid(table, _markdown, "**%s**", "github")]
        blocks += map(_markdown, table.notes)
    blocks += [f"Warning: {_markdown(warning)}" for warning in document.warnings]
    return "\n\n".join(blocks) + "\n"


def _csv_field(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, sort_keys=True)
    # A spreadsheet would run these as formulas. A name such as +90% cannot be one.
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if is_formula and not re.fullmatch(r"[+-][\d.]+%?", value) else value


def csv_line(fields: Iterable[Any]) -> str:
    # A writer quotes only the characters of its own line ending, so give it both.
    csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(map(_csv_field, fields))
    return line.getvalue().removesuffix("\r\n") + "\n"


def as_csv(document: Document) -> str:
    return csv_line(document.rows[0]) + "".join(csv_line(row.values()) for row in document.rows)


def as_json(document: Document) -> str:
    notes = {table.title: table.notes for table in document.tables if table.notes}
    content = {"format": JSON_FORMAT, "rows": document.rows, **document.extras, "notes": notes}
    # Users' hparams may hold NaN or Infinity, which strict JSON spells only as text.
    strict = json.loads(json.dumps({**content, "warnings": document.warnings}), parse_constant=str)
    return json.dumps(strict, indent=1) + "\n"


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
"""


def _html(text: str) -> str:
    return html.escape(one_line(text))


def html_table(table: Table) -> str:
    attribute = ' class="listing"' if table.listing else ""
    headers = "".join(f"<th>{_html(header)}</th>" for header in table.flat_headers())
    parts = [
        f"<h2>{_html(table.title)}</h2><div><table{attribute}>",
        f"<thead><tr>{headers}</tr></thead><tbody>",
    ]
    for index, row in enumerate(table.rows):
        start = '<tr class="apart">' if index in table.breaks else "<tr>"
        if heading := table.headings.get(index):
            start += f'<td colspan="{len(row)}"><i>{_html(heading)}</i></td></tr><tr>'
        parts.append(
            start
            + "".join(f"<td>{cell}</td>" for cell in marked(row, _html, "<b>%s</b>"))
            + "</tr>"
        )
    return "\n".join(
        [*parts, "</tbody></table></div>", *(f"<p>{_html(note)}</p>" for note in table.notes)]
    )


def as_html(document: Document) -> str:
    parts = ['<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">']
    parts.append(f"<title>{_html(document.title)}</title><style>{_STYLE}</style></head><body>")
    parts.append(f"<h1>{_html(document.title)}</h1>")
    parts += [f'<p class="warning">{_html(warning)}</p>' for warning in document.warnings]
    parts += map(html_table, document.tables)
    if document.panels:
        image = base64.b64encode(figure_bytes(document.panels, "svg")).decode()
        parts.append(f'<img alt="The tables, plotted" src="data:image/svg+xml;base64,{image}">')
    for title, tables in document.details.items():
        parts += [
            f"<details><summary>{_html(title)}</summary>",
            *map(html_table, tables),
            "</details>",
        ]
    return "\n".join([*parts, "</body></html>", ""])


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
