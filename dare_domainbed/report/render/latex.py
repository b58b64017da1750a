"""A document as LaTeX: whole, or as bare tabulars for a paper. Names stay text."""

import re
import unicodedata
from itertools import groupby

from dare_domainbed.notices import one_line
from dare_domainbed.report.render.document import Document, ReportTable, marked


def _greek_name(letter: str) -> str:
    """Give a Greek letter's name in lower case, such as alpha."""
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
    **{letter: f"$\\{_greek_name(letter)}$" for letter in "αβγδεζηθικμνξπρστυφχψω"},
    **{letter: f"$\\{_greek_name(letter).title()}$" for letter in "ΓΔΘΞΠΣΦΨΩ"},
    **{"λ": r"$\lambda$", "Λ": r"$\Lambda$", "∞": r"$\infty$", "≤": r"$\leq$", "≥": r"$\geq$"},
}
# Those that pdfLaTeX typesets with no further package.
_PAST_LATIN_1 = "ĂăĆćČčĎďĚěĞğŁłŃńŇňŐőŒœŘřŚśŞşŠšŤťŮůŰűŹźŻżŽž\u2013—\u2018\u2019“”†‡•…←↑→↓"


def _spelled(character: str) -> str:
    """Give the LaTeX that prints one character."""
    if character in _LATEX:
        return _LATEX[character]
    if ord(character) < 0x100 or character in _PAST_LATIN_1:
        return character
    return f"{{[}}U+{ord(character):04X}{{]}}"  # pdfLaTeX stops at letters outside its fonts.


def _latex(text: str) -> str:
    """Escape text, and keep its hyphens from joining into dashes."""
    escaped = "".join(map(_spelled, unicodedata.normalize("NFC", one_line(text))))
    return re.sub("-(?=-)", "-{}", escaped)


def _line(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _tabular(table: ReportTable, booktabs: bool) -> list[str]:
    """Give the lines of a `tabular` environment."""
    if booktabs:
        top, middle, bottom = r"\toprule", r"\midrule", r"\bottomrule"
    else:
        top = middle = bottom = r"\hline"
    alignment = "l" + "c" * (len(table.headers) - 1)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", top]
    if any(table.column_groups):
        titles = []
        for title, columns in groupby(table.column_groups):
            titles.append(rf"\multicolumn{{{len(list(columns))}}}{{c}}{{{_latex(title)}}}")
        lines.append(_line(titles))
    lines.append(_line([_latex(header) for header in table.headers]))
    for index, row in enumerate(table.rows):
        if index == 0 or index in table.breaks:
            lines.append(middle)
        if index in table.headings:
            heading = rf"\emph{{{_latex(table.headings[index])}}}"
            lines.append(_line([rf"\multicolumn{{{len(row)}}}{{l}}{{{heading}}}"]))
        lines.append(_line(marked(row, _latex, r"\textbf{%s}")))
    return [*lines, bottom, r"\end{tabular}"]


def as_tabular(document: Document) -> str:
    """Give each table of numbers as a bare `tabular`. If there are several, comments name them."""
    tables = [table for table in document.tables if not table.listing]
    blocks = []
    for table in tables:
        lines = _tabular(table, document.booktabs)
        if len(tables) > 1:
            lines.insert(0, f"% {_latex(table.title)}")
        blocks.append("\n".join(lines) + "\n")
    return "\n".join(blocks)


def _paragraphs(table: ReportTable) -> list[str]:
    """Give a paragraph for each row of a listing, whose text is too long for a `tabular`."""
    lines = []
    for row in table.rows:
        pairs = zip(table.headers, row, strict=True)
        text = "; ".join(_latex(f"{header}: {cell}") for header, cell in pairs)
        lines.append(rf"{{\footnotesize\raggedright {text}\par\smallskip}}")
    return lines


def _centred(table: ReportTable) -> list[str]:
    """Give a `tabular` that shrinks to the width of the page if it must."""
    return [
        r"\begin{center}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        "\n".join(_tabular(table, booktabs=True)) + "}",
        r"\end{center}",
    ]


def _small_print(text: str) -> str:
    return rf"{{\footnotesize\raggedright\noindent {_latex(text)}\par}}"


def as_latex(document: Document) -> str:
    """Give a whole document, with the notes and the warnings."""
    lines = [
        r"\documentclass{article}",
        r"\usepackage[T1]{fontenc}",
        r"\usepackage{booktabs}",
        r"\usepackage{graphicx}",
        r"\begin{document}",
    ]
    for table in document.tables:
        lines += ["", rf"\subsection*{{{_latex(table.title)}}}"]
        lines += _paragraphs(table) if table.listing else _centred(table)
        lines += map(_small_print, table.notes)
    lines.append("")
    for warning in document.warnings:
        lines.append(_small_print(f"Warning: {warning}"))
    lines.append(r"\end{document}")
    return "\n".join(lines) + "\n"
