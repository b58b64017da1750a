"""A document as LaTeX: whole, or as bare tabulars for a paper. Names stay text."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby

from dare_domainbed.notices import one_line
from dare_domainbed.report.render.document import Document, Table, marked


def _name(letter: str) -> str:
    return unicodedata.name(letter).split()[-1].lower()


_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # LaTeX's default encoding lacks these, and a bare tabular cannot choose another for its paper.
    '"': r"{\fontencoding{T1}\selectfont\textquotedbl}",
    **{letter: rf"{{\fontencoding{{T1}}\selectfont {letter}}}" for letter in "«»ÐðÞþĄąĘę"},
    "±": r"$\pm$",
    **{letter: f"$\\{_name(letter)}$" for letter in "αβγδεζηθικμνξπρστυφχψω"},
    **{letter: f"$\\{_name(letter).title()}$" for letter in "ΓΔΘΞΠΣΦΨΩ"},
    **{"λ": r"$\lambda$", "Λ": r"$\Lambda$", "∞": r"$\infty$", "≤": r"$\leq$", "≥": r"$\geq$"},
}
_PAST_LATIN_1 = "ĂăĆćČčĎďĚěĞğŁłŃńŇňŐőŒœŘřŚśŞşŠšŤťŮůŰűŹźŻżŽž\u2013—\u2018\u2019“”†‡•…←↑→↓"


def _latex(text: str) -> str:
    def spelled(character: str) -> str:
        if ord(character) < 0x100 or character in _LATEX or character in _PAST_LATIN_1:
            return _LATEX.get(character, character)
        return f"{{[}}U+{ord(character):04X}{{]}}"  # pdfLaTeX stops at letters outside its fonts.

    escaped = "".join(map(spelled, unicodedata.normalize("NFC", one_line(text))))
    return re.sub("-(?=-)", "-{}", escaped)


def _tabular(table: Table, booktabs: bool) -> list[str]:
    top, middle, bottom = (
        (r"\toprule", r"\midrule", r"\bottomrule") if booktabs else [r"\hline"] * 3
    )
    lines = [rf"\begin{{tabular}}{{l{'c' * (len(table.headers) - 1)}}}", top]
    if any(table.column_groups):
        spans = ((len(list(run)), _latex(title)) for title, run in groupby(table.column_groups))
        lines.append(
            " & ".join(rf"\multicolumn{{{n}}}{{c}}{{{title}}}" for n, title in spans) + r" \\"
        )
    lines.append(" & ".join(map(_latex, table.headers)) + r" \\")
    for index, row in enumerate(table.rows):
        lines += [middle] if index in (0, *table.breaks) else []
        if heading := table.headings.get(index):
            lines.append(rf"\multicolumn{{{len(row)}}}{{l}}{{\emph{{{_latex(heading)}}}}} \\")
        lines.append(" & ".join(marked(row, _latex, r"\textbf{%s}")) + r" \\")
    return [*lines, bottom, r"\end{tabular}"]


def as_tabular(document: Document) -> str:
    tables = [table for table in document.tables if not table.listing]
    return "\n".join(
        f"% {_latex(table.title)}\n" * (len(tables) > 1)
        + "".join(f"{line}\n" for line in _tabular(table, document.booktabs))
        for table in tables
    )


def _latex_table(table: Table) -> list[str]:
    if table.listing:
        items = (zip(table.headers, row, strict=True) for row in table.rows)
        entries = ["; ".join(_latex(f"{name}: {cell}") for name, cell in item) for item in items]
        return [rf"{{\footnotesize\raggedright {entry}\par\smallskip}}" for entry in entries]
    return [
        r"\begin{center}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        "\n".join(_tabular(table, booktabs=True)) + "}",
        r"\end{center}",
    ]


def as_latex(document: Document) -> str:
    lines = [r"\documentclass{article}", r"\usepackage[T1]{fontenc}"]
    lines += [r"\usepackage{booktabs}", r"\usepackage{graphicx}", r"\begin{document}"]

    def small(notes: Sequence[str]) -> list[str]:
        return [rf"{{\footnotesize\raggedright\noindent {_latex(note)}\par}}" for note in notes]

    for table in document.tables:
        lines += ["", rf"\subsection*{{{_latex(table.title)}}}", *_latex_table(table)]
        lines += small(table.notes)
    lines += ["", *small([f"Warning: {warning}" for warning in document.warnings])]
    return "\n".join([*lines, r"\end{document}", ""])
