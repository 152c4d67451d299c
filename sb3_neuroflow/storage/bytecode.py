"""Pickled code that another version of Python compiled. Running it as it is would crash the interpreter.

Simple functions from Python 3.11, on which format 1 was released, are turned back into source. That covers the usual
schedules and makers of an activation. A class is looked up in the running program.
"""

import ast
import inspect
import opcode
import pickle
from types import CodeType
from typing import Any, NamedTuple

from sb3_neuroflow.storage import names

# Python 3.11's operations, each with its name and the number of empty words that follow it.
_OPERATIONS_311 = {
    **dict.fromkeys((2, 9, 149, 151), ("nothing", 0)),
    **{166: ("nothing", 1), 171: ("call", 4), 172: ("keywords", 0), 83: ("return", 0)},
    **{100: ("constant", 0), 116: ("global", 5), 124: ("local", 0), 137: ("local", 0), 125: ("store", 0)},
    **{106: ("attribute", 4), 160: ("attribute", 10), 25: ("index", 4)},
    **{11: ("negate", 0), 122: ("binary", 1), 107: ("compare", 2)},
    **{110: ("jump", 0), 114: ("jump unless", 0), 115: ("jump if", 0)},
}
_SIGNS = {"binary": "+ & // << @ * % | ** >> - / ^".split() * 2, "compare": "< <= == != > >=".split()}  # noqa: SIM905
_NOT_SIMPLE = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class _Code(NamedTuple):
    """The arguments of ``CodeType``."""

    n_arguments: int
    n_positional_only: int
    n_keyword_only: int
    n_locals: int
    stack_size: int
    flags: int
    words: bytes  # each is an operation and its argument
    constants: tuple[Any, ...]
    names: tuple[str, ...]
    locals: tuple[str, ...]
    file: str
    name: str
    qualified_name: str
    first_line: int
    lines: bytes
    handlers: bytes
    captured: tuple[str, ...]
    cells: tuple[str, ...]

    def empty_words(self) -> dict[int, int]:
        """For the place of each operation, how many follow it. The numbers differ between versions of Python."""
        places = [i for i, operation in enumerate(self.words[::2]) if operation]
        return {i: after - i - 1 for i, after in zip(places, [*places[1:], len(self.words) // 2], strict=True)}


def _is_native(code: _Code) -> bool:
    expected = opcode._inline_cache_entries  # type: ignore[attr-defined]
    found = [(opcode.opname[code.words[2 * i]], empty) for i, empty in code.empty_words().items()]
    return "RESUME" in dict(found) and all(expected.get(name, 0) == empty for name, empty in found)


def _statements(code: _Code, place: int, stack: list[str]) -> list[str]:
    """The source of the code from this place on. The stack holds the source of each pending value."""
    lines, variables = [], code.locals + code.captured
    keywords: tuple[str, ...] = ()
    while True:
        (operation, empty), argument = _OPERATIONS_311[code.words[2 * place]], code.words[2 * place + 1]
        place += 1 + empty
        match operation:
            case "constant":
                stack.append(f"({ast.unparse(ast.Constant(code.constants[argument]))})")
            case "global" | "local":
                stack.append(code.names[argument // 2] if operation == "global" else variables[argument])
            case "store":
                lines.append(f"{variables[argument]} = {stack.pop()}")
                if stack:
                    raise LookupError("a pending value may read that variable")
            case "attribute":
                stack[-1] += f".{code.names[argument]}"
            case "index":
                stack[-2:] = [f"{stack[-2]}[{stack[-1]}]"]
            case "negate":
                stack[-1] = f"(-{stack[-1]})"
            case "binary" | "compare":
                stack[-2:] = [f"({stack[-2]} {_SIGNS[operation][argument]} {stack[-1]})"]
            case "keywords":
                keywords = code.constants[argument]
            case "call":
                function, *given = stack[-1 - argument :]
                labels = [""] * (argument - len(keywords)) + [f"{name}=" for name in keywords]
                arguments = ", ".join(label + value for label, value in zip(labels, given, strict=True))
                stack[-1 - argument :], keywords = [f"{function}({arguments})"], ()
            case "jump":
                place += argument
            case "jump if" | "jump unless":
                test = f"if {'not ' * (operation == 'jump unless')}{stack.pop()}:"
                lines += [test, *(f" {line}" for line in _statements(code, place + argument, stack.copy()))]
            case "return":
                return [*lines, f"return {stack.pop()}"]


def _source(code: _Code) -> tuple[str, list[str]]:
    """The parameters and the body. If the code is beyond us, calling it raises: its class may never need it."""
    try:
        is_311 = all(_OPERATIONS_311[code.words[2 * i]][1] == empty for i, empty in code.empty_words().items())
        if is_311 and not (code.flags & _NOT_SIMPLE or code.n_keyword_only or code.handlers):
            return ", ".join(code.locals[: code.n_arguments]), _statements(code, 0, [])
    except LookupError:
        pass
    message = (
        f"{code.qualified_name} was saved as code by another version of Python, and this one cannot run it. If it is "
        "part of a class, define that class in your script before loading. Otherwise give load() a replacement, as in "
        "custom_objects=dict(learning_rate=1e-3)."
    )
    return "*_arguments, **_keywords", [f"raise ValueError({message!r})"]


def _make_code(*fields: Any) -> CodeType:
    if _is_native(code := _Code(*fields)):
        return CodeType(*fields)
    (parameters, body), captured = _source(code), ", ".join(code.captured)
    # The last line is never reached. It gives the function all the captured variables that the pickle will fill in.
    lines = [f"def outer({captured}):", f" def inner({parameters}):", *(f"  {x}" for x in (*body, f"[{captured}]"))]
    made = compile("\n".join(lines), f"<{code.qualified_name}>", "exec")
    for _ in ("outer", "inner"):
        made = next(x for x in made.co_consts if isinstance(x, CodeType))
    return made


class Unpickler(pickle.Unpickler):
    """For trusted pickles. It stands in for three of the functions with which cloudpickle rebuilds code."""

    def find_class(self, module: str, name: str) -> Any:
        real = super().find_class(module, name)
        match name if module.startswith("cloudpickle") else None:
            case "_builtin_type":
                return lambda kind: _make_code if kind == "CodeType" else real(kind)
            case "_make_skeleton_class":
                return lambda *given: _defined(given[3].get("__module__"), given[1]) or real(*given)
            case "_class_setstate":
                return lambda kind, state: (
                    kind if _defined(kind.__module__, kind.__name__) is kind else real(kind, state)
                )
        return real


def _defined(module: str | None, name: str) -> type | None:
    """The running script's class of this name, if the saved one was a script's too."""
    found = names.look_up(module, name) if module == "__main__" else None
    return found if isinstance(found, type) else None
