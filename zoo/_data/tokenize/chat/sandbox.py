"""Chat templates come with checkpoints, so they run where they can reach nothing but the chat."""

import datetime
import json
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from layers._core import TEMPLATE_STEPS, setting
from zoo._data.read import limits

_TODAY = datetime.datetime(2024, 7, 26)  # with the real date, a run's tokens would change overnight


class Template:
    """The language is that of transformers. A `generation` block is put between `_opens` and `_closes`."""

    def __init__(self, source: str) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        sandbox.filters |= {"tojson": _to_json, "counted": _counted}
        sandbox.globals |= {"raise_exception": _raise, "strftime_now": lambda layout: _TODAY.strftime(layout)}
        sandbox.globals |= {
            "namespace": _namespace,
            "dict": lambda *args, **kwargs: dict(*args, **kwargs),
        }  # no classes
        tree = sandbox.parse(source)
        _check_names(target.attr for target in tree.find_all(nodes.NSRef))
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
        self.names = {node.name for node in tree.find_all(nodes.Name)}
        # Its strings, attributes and literal text, which tell what it knows of: roles, fields and tags.
        self.words = {node.attr for node in tree.find_all(nodes.Getattr)}
        self.words |= {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
        self.words |= {node.data for node in tree.find_all(nodes.TemplateData)}
        tree.set_environment(sandbox)
        self._template = sandbox.from_string(tree)

    def render(self, variables: dict[str, Any]) -> str:
        with setting(TEMPLATE_STEPS, [1_000_000 + 4 * len(variables["messages"]) ** 2]):
            parts, size = [], 0
            for part in self._template.generate(variables):
                parts.append(part)
                if (size := size + len(part)) > limits.ANSWERED:
                    raise ValueError(f"the chat is over the limit of {limits.ANSWERED:,} characters")
            return "".join(parts)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reaches for {type(obj).__name__}.{attribute}")  # jinja2 would print nothing instead

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        _step()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        def size(value: Any) -> int:
            return len(value) if hasattr(value, "__len__") else abs(value)

        if (operator == "**" and size(right) > 64) or size(left) * size(right) > 1 << 26:
            raise SecurityError(f"its {operator} makes too large a value")
        return super().call_binop(context, operator, left, right)


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        opens, closes = (nodes.Output([nodes.Name(name, "load")]) for name in ("_opens", "_closes"))
        return nodes.Scope([opens, *body, closes]).set_lineno(line)


def _step() -> None:
    left = TEMPLATE_STEPS.get()
    left[0] -= 1
    if left[0] < 0:
        raise SecurityError("it takes too many steps")


@jinja2.pass_context  # so that it is not run while the template is compiled
def _counted(_: Any, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step()
        yield item


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """jinja2's own escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    values = dict(*args, **kwargs)
    _check_names(values)
    return Namespace(values)


def _check_names(names: Iterable[Any]) -> None:
    """Python would take such an attribute of a namespace for one of its own hooks."""
    for name in names:
        if str(name).startswith("_"):
            raise SecurityError(f"it sets the attribute {name}")


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
