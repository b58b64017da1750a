"""Write the reference pages from the parsers and the docstrings. Run `python -m reference` here.

It lays out the text itself, since argparse's own depends on the terminal and on Python's version.
"""

import argparse
import importlib
import inspect
import json
import re
import textwrap
from pathlib import Path

import msgspec

import dare_domainbed
from dare_domainbed.cli.main import COMMANDS
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.sweep.spec_file import SpecFile

DOCS = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- tests/reference.py writes this page. Edit the code, and run that script. -->"
# Some docstrings give a type after a parameter's colon, and others go straight to its meaning.
TYPE = re.compile(r"\{|(str|path|int|bool|dict|class|model|optional|torch|DataFrame)\b")
# Only the built-in heads set these fields.
PRIVATE_PARAMETERS = {"Layer": ("config", "state", "feature_map")}
# The page that explains each command.
EXPLAINED_IN = {
    "demo": "diagnosis.md",
    "fit": "predict.md#fit",
    "predict": "predict.md#predict",
    "launch": "sweeps.md",
    "status": "watching.md",
    "cancel": "sweeps.md",
    "fit-heads": "sources.md",
    "export": "predict.md#export",
    "collect": "leaderboard.md",
    "runs": "evidence.md#the-table-of-runs",
    "archive": "evidence.md#an-archive-for-reviewers",
    "diagnose": "diagnosis.md",
    "doctor": "data.md#the-doctor",
}
COMMANDS_INTRODUCTION = """\
Run each of these as `dare-domainbed COMMAND`. `--help` prints the same flags. A mistake in the
input ends a command with status 2. Each but `demo` is also [a Python function](functions.md)."""
FUNCTIONS_INTRODUCTION = """\
These are all the public names of `dare_domainbed`. `help()` gives the same text, with examples.
[Using it in Python](python.md) has what they share, and the estimators' methods."""
SPEC_INTRODUCTION = """\
A spec is the TOML file that [`launch`](sweeps.md) runs. Paths may use `~` and `$NAME`, and a
relative path starts at the spec's own folder. Keys stand above all tables, such as `[hparams]`.

```toml
datasets = ["PACS"]
data_dir = "~/data"
algorithms = ["ERM", "CORAL", "DARE"]
output_dir = "runs/pacs"

[slurm]
gres = "gpu:1"
time = "03:00:00"
```"""
SLURM_INTRODUCTION = """\
The table `[slurm]` takes sbatch's options, such as `partition`, `account`, `gres`, `time`, `mem`
and `cpus_per_task`, and passes them on as written. The value `true` makes a flag with no value. It
also has these keys, and [Slurm](slurm.md) says what the launcher does with a task."""


def parser_of(command):
    parser = argparse.ArgumentParser(prog=command, add_help=False, allow_abbrev=False)
    importlib.import_module(f"dare_domainbed.cli.{command.replace('-', '_')}").add_flags(parser)
    return parser


def function_name(command):
    return {"collect": "leaderboard", "fit-heads": "fit_heads"}.get(command, command)


def sentence(text):
    return text[0].upper() + text[1:] + ("" if text.endswith("?") else ".")


def usage(action):
    words = list(action.option_strings)
    if action.nargs != 0:
        words.append(action.metavar or "NAME")
    if action.nargs == "+":
        words.append("...")
    return " ".join(words)


def flag_row(action, parser):
    parts = [action.help] if action.help else []
    if action.choices:
        parts.append("choices: " + ", ".join(f"`{choice}`" for choice in action.choices))
    if action.required:
        parts.append("required")
    for group in parser._mutually_exclusive_groups:
        if action in group._group_actions:
            others = [other for other in group._group_actions if other is not action]
            names = " or ".join(f"`{other.option_strings[0]}`" for other in others)
            parts.append(f"required, or else {names}" if group.required else f"not with {names}")
    return f"| `{usage(action)}` | {'; '.join(parts)} |"


def flag_table(title, actions, parser):
    rows = [flag_row(action, parser) for action in actions]
    return "\n".join([f"| {title} | meaning |", "| --- | --- |", *rows])


def command_section(command):
    parser = parser_of(command)
    positionals, options, *groups = parser._action_groups
    blocks = [
        f"## `{command}`",
        f"{sentence(COMMANDS[command])} See [its page]({EXPLAINED_IN[command]}).",
        flag_table("argument", positionals._group_actions + options._group_actions, parser),
    ]
    for group in groups:
        blocks.append(flag_table(group.title, group._group_actions, parser))
    return "\n\n".join(blocks)


def signature(name, public):
    """Give a call with its defaults, less the annotations, which each Python prints its own way."""
    parameters = []
    private = PRIVATE_PARAMETERS.get(name, ())
    for parameter in inspect.signature(public).parameters.values():
        if not parameter.name.startswith("_") and parameter.name not in private:
            parameters.append(parameter.replace(annotation=parameter.empty))
    call = f"{name}{inspect.Signature(parameters)}"
    return textwrap.fill(call, 100, subsequent_indent="    ", break_on_hyphens=False)


def sections(documented):
    """Give a docstring's summary, and the text of each of its sections by title."""
    summary, *rest = re.split(r"^(\w+)\n-+\n", inspect.getdoc(documented), flags=re.MULTILINE)
    return summary.strip(), dict(zip(rest[::2], rest[1::2], strict=True))


def entries(section):
    """Give each entry's names, the text after its colon, and its indented lines."""
    for entry in re.split(r"\n(?=\S)", section.strip()):
        first, *rest = [line.strip() for line in entry.splitlines()]
        names, _, text = first.partition(" : ")
        yield names, text, rest


def entry_list(section):
    items = []
    for names, text, rest in entries(section):
        has_a_type = bool(rest) and bool(TYPE.match(text))
        if has_a_type:
            text = f"({text})"
        quoted = ", ".join(f"`{name}`" for name in names.split(", "))
        description = " ".join([text, *rest]).strip()
        separator = " " if has_a_type else ": "
        items.append(f"- {quoted}{separator}{description}" if description else f"- {quoted}")
    return "\n".join(items)


def function_section(name):
    public = getattr(dare_domainbed, name)
    summary, titled = sections(public)
    blocks = [f"### `{name}`", f"```text\n{signature(name, public)}\n```", summary]
    for title, section in titled.items():
        if title != "Examples":
            blocks += [f"**{title}**", entry_list(section)]
    return "\n\n".join(blocks)


def key_table(section, defaults):
    """Give a row for each key, with its default as TOML writes it."""
    rows = ["| key | default | meaning |", "| --- | --- | --- |"]
    for key, text, rest in entries(section):
        default = defaults[key]
        name = f"[{key}]" if default == {} else key
        shown = "" if default in (None, [], {}) else f"`{json.dumps(default)}`"
        rows.append(f"| `{name}` | {shown} | {' '.join([text, *rest])} |")
    return "\n".join(rows)


def contents(names):
    return ", ".join(f"[`{name}`](#{name.lower()})" for name in names)


def commands_page():
    each = [command_section(command) for command in COMMANDS]
    return ["# Commands", NOTICE, COMMANDS_INTRODUCTION, contents(COMMANDS), *each]


def spec_page():
    blocks = ["# The spec", NOTICE, SPEC_INTRODUCTION]
    for keys in (SpecFile, SlurmOptions):
        for title, section in sections(keys)[1].items():
            blocks.append(f"## {title}")
            if keys is SlurmOptions:
                blocks.append(SLURM_INTRODUCTION)
            blocks.append(key_table(section, msgspec.structs.asdict(keys())))
    return blocks


def functions_page():
    commands = [function_name(command) for command in COMMANDS if command != "demo"]
    classes = [name for name in dare_domainbed.__all__ if name[0].isupper()]
    others = [name for name in dare_domainbed.__all__ if name not in commands + classes]
    blocks = ["# Python functions and classes", NOTICE, FUNCTIONS_INTRODUCTION]
    for title, names in [("The commands", commands), ("Others", others), ("Classes", classes)]:
        blocks += [f"## {title}", contents(names), *map(function_section, names)]
    return blocks


def pages():
    """Give the text of each page by its path."""
    return {
        DOCS / "commands.md": "\n\n".join(commands_page()) + "\n",
        DOCS / "spec.md": "\n\n".join(spec_page()) + "\n",
        DOCS / "functions.md": "\n\n".join(functions_page()) + "\n",
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
