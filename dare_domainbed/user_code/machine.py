"""Which of the user's constants are computed from the machine, or from where a file lies.

Such a value differs between nodes and folders, so a digest takes its expression in its place. That
is safe only if the expression shows all that goes into the value. One that also reads a file does
not, and so counts by its value. Where this module cannot tell, the value counts too: a digest that
differs costs a new run, but one that misses an edit gives a wrong result.
"""

import ast
import copy
import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from dare_domainbed.user_code import syntax
from dare_domainbed.user_code.modules import files_behind, package_of
from dare_domainbed.user_code.scopes import UNKNOWN, Scope, Scopes, Variable

# The functions and attributes, by their full names, that tell of the machine or of the process.
_OF_THE_MACHINE = re.compile(
    r"torch\.(cuda|mps|xpu|accelerator|backends|distributed|version|__version__)\b"
    r"|torch\.get_(num_threads|num_interop_threads|default_device)"
    r"|(os|multiprocessing|torch\.multiprocessing|joblib)\.(process_)?cpu_count"
    r"|os\.(sched_getaffinity|sysconf|getcwd|getpid|getuid|getlogin|uname|name)\b"
    r"|os\.path\.(expanduser|abspath|realpath|exists|isdir)|pathlib\.Path\.(home|cwd)"
    r"|(platform|psutil|socket|getpass|tempfile|resource|pynvml|GPUtil|uuid|time)\."
    r"|sys\.(platform|executable|prefix|version)|shutil\.(which|disk_usage)"
    r"|datetime\.(datetime|date)\.(now|today)|importlib\.util\.find_spec"
)
_PATH_METHODS = {"expanduser", "resolve", "absolute", "exists", "is_dir"}
# The environment variables that a system or a scheduler sets. Any other is a setting of the user's.
_SYSTEM_VARIABLE = re.compile(
    r"(SLURM|PBS|LSB|CUDA|NVIDIA|NCCL|ROCR|OMP|MKL|OPENBLAS|XDG|CONDA)_\w+"
    r"|HOME|HOST|HOSTNAME|USER|LOGNAME|PWD|PATH|PYTHONPATH|TMP|TEMP|TMPDIR|SCRATCH"
    r"|RANK|LOCAL_RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT|TORCH_HOME|HF_HOME"
)
_READS_OUTSIDE = re.compile(
    r"(^|_)(open|input|eval|exec|listdir|scandir|iterdir|walk|r?glob|fromfile|genfromtxt|memmap)$"
    r"|(^|_)(read|load|parse)(?!y)|^from_(file|pretrained)$|^(import_module|stat|getsize)$"
)
# Apart from the functions above, these packages compute their results from their arguments.
_PLAIN_PACKAGES = {
    *("builtins", "os", "posixpath", "genericpath", "pathlib", "sys", "math", "functools"),
    *("operator", "itertools", "collections", "dataclasses", "types", "argparse", "logging"),
    *("warnings", "copy", "re", "torch", "numpy", "sklearn", "dare_domainbed"),
}
_CONSTRUCTORS = ("__init__", "__post_init__")
_CLASSES_KEPT = 1024


@dataclass
class Dependence:
    """What goes into some code's result, apart from its text and the variables that it reads."""

    machine: bool = False
    """Whether the machine does, or the place of a file."""
    hidden: bool = False
    """Whether something does that a digest cannot follow, such as the content of a file."""
    settings: set[str] = field(default_factory=set)
    """The user's own environment variables that do."""

    @property
    def count_by_expression(self) -> bool:
        return self.machine and not self.hidden

    def add(self, other: "Dependence") -> None:
        self.machine |= other.machine
        self.hidden |= other.hidden
        self.settings |= other.settings


@dataclass(frozen=True)
class MachineEntry:
    """An expression that is given a key, as in `f(key=...)`, `{"key": ...}` or `x.key = ...`."""

    key: Any
    expression: ast.expr
    scope: Scope


def _full_name(scope: Scope, node: ast.AST) -> str:
    """Give a library's dotted name as it is without aliases, such as `os.cpu_count`."""
    dotted = syntax.dotted_name(node)
    if not dotted:
        return ""
    variable = scope.find(dotted[0])
    if variable is None:
        return ".".join(("builtins", *dotted))
    for statement in syntax.walk_scope(variable.statements):
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            continue
        for alias in statement.names:
            if dotted[0] not in syntax.bound_names([alias]):
                continue
            if isinstance(statement, ast.ImportFrom):
                return ".".join((statement.module or "", alias.name, *dotted[1:]))
            return ".".join((alias.name if alias.asname else dotted[0], *dotted[1:]))
    if inspect.ismodule(variable.value):
        return ".".join((variable.value.__name__, *dotted[1:]))
    return ""


def is_imported_from_the_machine(variable: Variable) -> bool:
    """Say whether a variable is such as `from sys import platform` gives."""
    return bool(_OF_THE_MACHINE.match(_full_name(variable.scope, ast.Name(variable.name))))


def _environment_key(scope: Scope, node: ast.AST) -> ast.expr | None:
    """Give the key that a node looks up in the environment, if it does."""
    match node:
        case ast.Call(func=function, args=[key, *_]):
            if _full_name(scope, function) in ("os.getenv", "os.environ.get"):
                return key
        case ast.Subscript(value=table, slice=key) | ast.Compare(left=key, comparators=[table]):
            if _full_name(scope, table) == "os.environ":
                return key
    return None


def _keyed_parts(node: ast.AST) -> Iterator[tuple[Any, ast.expr]]:
    """Give the keys that a node sets, with their expressions, less those that `**` may replace."""
    match node:
        case ast.Call(keywords=keywords):
            for at, keyword in enumerate(keywords):
                if all(later.arg for later in keywords[at:]):
                    yield keyword.arg, keyword.value
        case ast.Dict(keys=keys, values=values):
            for at, key in enumerate(keys):
                if isinstance(key, ast.Constant) and None not in keys[at:]:
                    yield key.value, values[at]
        case ast.Assign(targets=[ast.Subscript(slice=ast.Constant(value=key))], value=value):
            yield key, value
        case ast.Assign(targets=[ast.Attribute(attr=key)], value=value):
            yield key, value
        case ast.ClassDef(body=body):
            for line in body:
                if isinstance(line, ast.AnnAssign) and line.value:
                    yield getattr(line.target, "id", None), line.value


def _walk(nodes: Sequence[ast.AST], skipped: Sequence[ast.AST] = ()) -> Iterator[ast.AST]:
    """Give these nodes and all inside them. A dotted name is one node."""
    for node in nodes:
        if node not in skipped:
            yield node
            if not syntax.dotted_name(node):
                yield from _walk(list(syntax.children(node)), skipped)


@lru_cache(_CLASSES_KEPT)
def _constructing_part(node: ast.ClassDef) -> ast.ClassDef:
    """Give a class less the methods that making an instance does not run."""
    methods = {line.name: line for line in node.body if isinstance(line, ast.FunctionDef)}
    reached = [name for name in _CONSTRUCTORS if name in methods]
    for name in reached:  # The list grows as it is read.
        for inner in ast.walk(methods[name]):
            attribute = getattr(inner, "attr", "")
            if attribute in methods and attribute not in reached:
                reached.append(attribute)
    unused = [method for name, method in methods.items() if name not in reached]
    part = copy.copy(node)
    part.body = [line for line in node.body if line not in unused]
    return part


class Analysis:
    """Finds the `Dependence` of the user's variables and expressions."""

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._of_variables: dict[Variable, Dependence] = {}
        self._entered: set[int] = set()  # The functions that are being read, which may recurse.

    def of_variable(self, variable: Variable) -> Dependence:
        """Give the inputs of the statements that set a variable."""
        if variable.name == "__file__":
            return Dependence(machine=True)
        if variable not in self._of_variables:
            self._of_variables[variable] = Dependence()  # Its own statements may read it.
            if self.is_computed(variable):
                self._of_variables[variable] = self.of_code(variable.scope, variable.statements)
        return self._of_variables[variable]

    def is_computed(self, variable: Variable) -> bool:
        """Say whether a variable is set by more than an import, a `def`, a `class` or a call."""
        if any(isinstance(node, ast.arguments) for node in variable.statements):
            return False
        for node in variable.statements:
            is_definition = isinstance(node, syntax.Definition) and node.name == variable.name
            if is_definition or isinstance(node, ast.Import | ast.ImportFrom):
                value = variable.value
                if inspect.ismodule(value) or callable(value):
                    return False
        return bool(variable.statements)

    def of_code(
        self, scope: Scope, nodes: Sequence[ast.AST], skipped: Sequence[ast.AST] = ()
    ) -> Dependence:
        """Give the inputs of some statements or expressions, less those of `skipped` parts."""
        inputs = Dependence()
        free_names = syntax.names_read(nodes)
        own_names = syntax.bound_names(nodes)
        # An import inside a function is not known to the scope around it.
        imports = [node for node in _walk(nodes) if isinstance(node, ast.Import | ast.ImportFrom)]
        with_imports = Scope(imports, {}, scope)
        for node in _walk(nodes, skipped):
            dotted = syntax.dotted_name(node)
            if dotted in free_names:
                inputs.add(self._of_name(scope, dotted, own_names))
            inputs.add(self._of_node(with_imports, node))
            if isinstance(node, ast.Call):
                inputs.add(self._of_call(with_imports, node, skipped))
        if files_behind(imports, scope.module.values.get("__package__")):
            inputs.hidden = True
        return inputs

    def _of_name(self, scope: Scope, dotted: tuple[str, ...], own_names: set[str]) -> Dependence:
        """Give what reading a variable brings in. Its hidden inputs show in its own value."""
        variable = self._scopes.resolve(scope, dotted)
        if variable is None:
            return Dependence()
        inputs = self.of_variable(variable)
        is_lost = variable.value is UNKNOWN and dotted[0] not in own_names
        return Dependence(inputs.machine, hidden=is_lost and not inputs.count_by_expression)

    def _of_node(self, scope: Scope, node: ast.AST) -> Dependence:
        """Give what a node takes from outside by itself."""
        key = _environment_key(scope, node)
        if key is not None:
            if not isinstance(key, ast.Constant) or not isinstance(key.value, str):
                return Dependence(hidden=True)
            if _SYSTEM_VARIABLE.fullmatch(key.value):
                return Dependence(machine=True)
            return Dependence(settings={key.value})
        if isinstance(node, ast.ExceptHandler) and node.type:  # A library may be absent.
            caught = syntax.names_read([node.type])
            return Dependence(machine=bool(caught & {("ImportError",), ("ModuleNotFoundError",)}))
        if isinstance(node, ast.FunctionDef) and syntax.declared_global(node):
            return Dependence(
                hidden=bool(syntax.bound_names([node.args]))
            )  # Any caller may set them.
        name = _full_name(scope, node)
        return Dependence(machine=bool(_OF_THE_MACHINE.match(name)), hidden=name == "sys.argv")

    def _of_call(self, scope: Scope, call: ast.Call, skipped: Sequence[ast.AST]) -> Dependence:
        """Give what a call takes from outside: through the user's code, or a library's."""
        name = _full_name(scope, call.func)
        inputs = Dependence()
        if _OF_THE_MACHINE.match(name):
            return inputs
        bodies = self._bodies_called(scope, call)
        for its_scope, body in bodies:
            if body is None:
                inputs.hidden = True
            elif id(body) not in self._entered:
                self._entered.add(id(body))
                inputs.add(self.of_code(its_scope, [body], skipped))
                self._entered.remove(id(body))
        if bodies:
            return inputs
        last_word = name.rpartition(".")[2] or getattr(call.func, "attr", "")
        library = package_of(name) or self._library_of_object_called(scope, call)
        is_unknown_library = bool(library) and library not in _PLAIN_PACKAGES
        reads = is_unknown_library or bool(_READS_OUTSIDE.search(last_word))
        return Dependence(machine=not name and last_word in _PATH_METHODS, hidden=reads)

    def _library_of_object_called(self, scope: Scope, call: ast.Call) -> str:
        """Give the package of the object whose method a call runs, if a variable holds it."""
        dotted = syntax.dotted_name(call.func)
        variable = self._scopes.resolve(scope, dotted) if dotted else None
        if variable is None or self._scopes.is_own_class(type(variable.value)):
            return ""
        return package_of(type(variable.value).__module__)

    def _bodies_called(self, scope: Scope, call: ast.Call) -> list[tuple[Scope, ast.AST | None]]:
        """Give the user's code that a call runs. None stands for code whose source is lost."""
        dotted = syntax.dotted_name(call.func)
        variable = self._scopes.resolve(scope, dotted) if dotted else None
        if variable is None:
            return []
        called = variable.value
        if dotted[-1] != variable.name and len(dotted) > 1:  # It is a method.
            called = inspect.getattr_static(called, dotted[-1], None)
        called = inspect.unwrap(called)
        if self._scopes.is_own_function(called):
            node, its_scope = self._scopes.of_function(called)
            return [(its_scope, node)]
        bodies: list[tuple[Scope, ast.AST | None]] = []
        for cls in filter(self._scopes.is_own_class, getattr(called, "__mro__", ())):
            nodes, class_scope = self._scopes.of_class(cls)
            if not nodes:
                bodies.append((class_scope, None))
            for class_node in nodes:
                bodies.append((class_scope.outer or class_scope, _constructing_part(class_node)))
        return bodies

    def machine_entries(self, scope: Scope, nodes: Sequence[ast.AST]) -> list[MachineEntry]:
        """Give all that some code sets under each key that counts by its expressions."""
        entries: list[MachineEntry] = []
        keys_by_value = set()
        places = [(scope, node) for node in nodes]
        seen = set(nodes)
        for its_scope, code in places:  # The list grows as it is read.
            if code in nodes and self.of_code(its_scope, [code]).hidden:
                entries.clear()  # What this statement reads may replace the entries before it.
            free_names = syntax.names_read([code])
            for node in _walk([code]):
                for key, expression in _keyed_parts(node):
                    entries.append(MachineEntry(key, expression, its_scope))
                    needs_a_local = not syntax.names_read([expression]) <= free_names
                    if needs_a_local or self.of_code(its_scope, [expression]).hidden:
                        keys_by_value.add(key)
                if not isinstance(node, ast.Call):
                    continue
                for inner_scope, body in self._bodies_called(its_scope, node):
                    if body and body not in seen:
                        seen.add(body)
                        places.append((inner_scope, body))
        keys = set()
        for entry in entries:
            if self.of_code(entry.scope, [entry.expression]).machine:
                keys.add(entry.key)
        return [entry for entry in entries if entry.key in keys - keys_by_value]
