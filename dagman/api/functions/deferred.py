"""What Python puts off until its first use: type aliases since 3.12, annotations since 3.14 and imports since 3.15.

Until then each is a stand-in that points into the script's process. A job cannot follow it, and a fingerprint would
not see what it leads to.
"""

import sys
import types
import typing
from collections.abc import Container
from contextlib import suppress
from typing import Any

#: Each is None in the versions of Python that lack it.
TYPE_ALIAS = getattr(typing, "TypeAliasType", None)
LAZY_IMPORT = getattr(types, "LazyImportType", None)
FORWARD_REFERENCE = typing.ForwardRef if sys.version_info >= (3, 14) else None
_lazy_modules: Container[str] = getattr(sys, "lazy_modules", ())


def value_of_alias(alias: Any) -> Any:
    """What `type Name = ...` stands for. `Any` if it cannot be evaluated."""
    try:
        return alias.__value__
    except Exception:
        return Any


def text_of_reference(reference: Any) -> str:
    """The reference itself holds all the globals of the module in which it was written."""
    from annotationlib import Format  # type: ignore[import-not-found,unused-ignore]

    return str(reference.evaluate(format=Format.STRING))


def deferred_annotations(owner: type | types.FunctionType) -> dict[str, Any]:
    """They come as texts if they cannot be evaluated, as when one names what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        try:
            return get_annotations(owner)
        except Exception:
            return get_annotations(owner, format=Format.STRING)
    return {}


def settle_annotations(owner: type | types.FunctionType) -> None:
    """Otherwise cloudpickle would drop those of a class, and fail at those that cannot be evaluated."""
    if annotations := deferred_annotations(owner):
        try:
            owner.__annotations__  # noqa: B018 (which keeps them)
        except Exception:
            owner.__annotations__ = annotations


def through_lazy_import(value: Any) -> Any:
    """What a lazy import stands for. Any other value comes back as it is, and so does an import that fails here."""
    if type(value) is LAZY_IMPORT:
        with suppress(Exception):  # a job's host may have what this one lacks
            return value.resolve()
    return value


def make_lazy_imports(namespace: dict[str, Any], chain: tuple[str, ...]) -> None:
    """Those that evaluating `a.b.c` would make. After `lazy import a.b`, the use of `a` alone does not import `b`."""
    if type(value := namespace.get(chain[0])) is LAZY_IMPORT:
        value = namespace[chain[0]] = through_lazy_import(value)
    for name in chain[1:]:
        if type(value) is not types.ModuleType:
            break
        if f"{value.__name__}.{name}" in _lazy_modules or type(vars(value).get(name)) is LAZY_IMPORT:
            with suppress(Exception):
                getattr(value, name)
        value = vars(value).get(name)
