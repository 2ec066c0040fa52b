"""A public definition as a reference entry: its signature, its docstring and its arguments."""

import ast
import copy
import io
import re
import tokenize
from collections.abc import Iterator, Mapping
from typing import NamedTuple

Definition = ast.FunctionDef | ast.ClassDef


class Argument(NamedTuple):
    """An argument of a function, or a field of a class."""

    name: str
    annotation: str
    meaning: str  # The comment beside it
    default: str = ""


class Part(NamedTuple):
    """A function, a class, a method or a property."""

    signature: str
    doc: str
    arguments: list[Argument]


def comments(source: str) -> dict[int, str]:
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    found = {token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT}
    directive = re.compile(r"#\s*(noqa|type:)[^#]*")
    return {line: directive.sub("", text).strip("# ") for line, text in found.items()}


def written(annotation: ast.expr | None) -> str:
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        return annotation.value
    return ast.unparse(annotation) if annotation else ""


def decorators(node: Definition) -> set[str]:
    return {ast.unparse(each).rpartition(".")[2] for each in node.decorator_list}


def function_part(node: ast.FunctionDef, name: str, beside: dict[int, str]) -> Part:
    bare, arguments = copy.deepcopy(node.args), []
    for group in (bare.posonlyargs, bare.args):
        group[:] = [each for each in group if each.arg not in ("self", "cls")]
    positional = [*bare.posonlyargs, *bare.args]
    defaults = dict(zip(positional[::-1], bare.defaults[::-1], strict=False))
    defaults |= dict(zip(bare.kwonlyargs, bare.kw_defaults, strict=True))
    for each in filter(None, [*positional, bare.vararg, *bare.kwonlyargs, bare.kwarg]):
        stars = {bare.vararg: "*", bare.kwarg: "**"}.get(each, "")
        default = defaults.get(each)
        meaning = beside.get((default or each).end_lineno, "")
        shown = ast.unparse(default) if default else ""
        arguments.append(Argument(stars + each.arg, written(each.annotation), meaning, shown))
        each.annotation = None
    returns = "" if node.name in ("__init__", "__new__") else written(node.returns)
    returns = "" if returns in ("", "None") else f" → {returns}"
    called = "" if decorators(node) & {"property", "cached_property"} else f"({ast.unparse(bare)})"
    return Part(name + called + returns, ast.get_docstring(node) or "", arguments)


def class_parts(node: ast.ClassDef, beside: dict[int, str]) -> Iterator[Part]:
    methods = {
        each.name: each
        for each in node.body
        if isinstance(each, ast.FunctionDef) and not decorators(each) & {"overload", "setter"}
    }
    public = {
        name: each
        for name, each in methods.items()
        if (name[0] != "_" or name == "__call__") and ast.get_docstring(each)
    }
    factories = {name for name, each in public.items() if "classmethod" in decorators(each)}
    maker = None if factories else methods.get("__init__") or methods.get("__new__")
    head = function_part(maker, node.name, beside) if maker else Part("", "", [])
    fields = [
        Argument(each.target.id, written(each.annotation), beside.get(each.end_lineno, ""))
        for each in node.body
        if isinstance(each, ast.AnnAssign) and each.target.id[0] != "_" and not maker
    ]
    yield Part(head.signature, ast.get_docstring(node) or "", head.arguments + fields)
    for name, method in public.items():
        yield function_part(method, f"{node.name * (name in factories)}.{name}", beside)


def parts_by_name(source: str) -> dict[str, list[Part]]:
    """The parts of each public definition in a cell."""
    beside = comments(source)
    return {
        node.name: [*class_parts(node, beside)]
        if isinstance(node, ast.ClassDef)
        else [function_part(node, node.name, beside)]
        for node in ast.parse(source).body
        if isinstance(node, Definition) and node.name[0] != "_"
    }


def linked(code: str, links: Mapping[str, str]) -> str:
    """Code as Markdown text, in which each name that has an entry leads to it."""
    escaped = re.sub(r"([^\w\s]|_)", r"\\\1", code)
    return re.sub(r"\w+", lambda m: f"[{m[0]}]({links[m[0]]})" if m[0] in links else m[0], escaped)


def list_item(argument: Argument, links: Mapping[str, str]) -> str:
    declared = argument.annotation
    if argument.default:
        declared += f" = {argument.default}"
    return f"- `{argument.name}` [{linked(declared, links)}]{{.type}}<br>{argument.meaning}"


def entry(name: str, parts: list[Part], links: Mapping[str, str]) -> str:
    """Markdown in which everything wraps, so that a narrow screen cuts nothing off."""
    links = {other: link for other, link in links.items() if other != name}
    blocks = [f"### {name} {{.entry}}"]
    for signature, doc, arguments in parts:
        blocks += [f"::: signature\n{linked(signature, links)}\n:::"] if signature else []
        items = [list_item(each, links) for each in arguments]
        blocks += [doc, "::: arguments\n{}\n:::".format("\n".join(items))] if items else [doc]
    return "\n\n".join(blocks)
