"""What a function's source says: the names it uses, what it imports, and its possible paths."""

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

# Only their first argument starts a path.
_JOINERS = {"Path", "PurePath", "join"}
# Their text is a key, the end of a path, or a file that the trial makes for itself.
_NOT_READERS = {
    *("get", "getattr", "hasattr", "pop", "print", "setdefault"),
    *("glob", "joinpath", "rglob", "with_name"),
    *("save", "save_file", "savefig", "savetxt", "to_csv"),
}


@dataclass
class Source:
    names: list[str] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)


def read_source(function: FunctionType) -> Source | None:
    """None when there is none to read, as after `exec`. IPython keeps that of its cells."""
    if not (definitions := _definitions(function)):
        return None
    source = Source()
    for definition in definitions:
        body = [definition.body] if isinstance(definition, ast.Lambda) else definition.body
        nodes = [node for part in body for node in ast.walk(part)]
        passed_over = {part for node in nodes for part in _cannot_start_a_path(node)}
        for node in nodes:
            match node:
                case ast.Name(name, ast.Load()):
                    source.names.append(name)
                case ast.Import(aliases):
                    source.imports += [alias.name for alias in aliases]
                case ast.ImportFrom(str(module), level=0):
                    source.imports.append(module)
                case ast.Constant(str(text)) if node not in passed_over:
                    source.texts.append(text)
    return source


def _definitions(function: FunctionType) -> list[Definition]:
    """One, unless a line has several lambdas with the same arguments."""
    code = function.__code__
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    arguments = list(code.co_varnames[: code.co_argcount])
    return [
        node
        for node in _by_first_line(text).get(code.co_firstlineno, ())
        if getattr(node, "name", "<lambda>") == code.co_name
        and [each.arg for each in (*node.args.posonlyargs, *node.args.args)] == arguments
    ]


@functools.lru_cache(maxsize=32)
def _by_first_line(text: str) -> dict[int, list[Definition]]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it ran this text
            tree = ast.parse(text)
    except (SyntaxError, ValueError):  # the file has been edited since
        return {}
    found: dict[int, list[Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, Definition):
            first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _cannot_start_a_path(node: ast.AST) -> Iterator[ast.AST | None]:
    """As in `config["data"]`, `folder / "model.pt"` and `Path(folder, "model.pt")`."""
    match node:
        case ast.Expr(part) | ast.Subscript(slice=part) | ast.BinOp(right=part):
            yield part
        case ast.Dict(keys):
            yield from keys
        case ast.Compare():
            yield from ast.walk(node)
        case ast.JoinedStr(pieces):
            yield from pieces[1:]
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), arguments):
            if name in _NOT_READERS or (name == "open" and _opens_to_write(node)):
                yield from arguments
            elif name in _JOINERS:
                yield from arguments[1:]


def _opens_to_write(call: ast.Call) -> bool:
    modes = [*call.args[1:2], *(each.value for each in call.keywords if each.arg == "mode")]
    return any(isinstance(mode, ast.Constant) and str(mode.value)[:1] in "wax" for mode in modes)
