"""Wrapping the methods of one object for a while. Classes, and so other trainers, stay as they are."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of `owner.name(...)` become `wrapper(original, ...)`."""
    own = vars(owner).get(name)
    setattr(owner, name, partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def is_overridden(owner: Any, base: type, name: str) -> bool:
    """Return whether `owner`, or a subclass of `base` that it inherits from, replaces `base`'s method `name`."""
    method = getattr(owner, name, None)
    return getattr(method, "__func__", method) is not getattr(base, name, None)


def references_name(owner: Any, name: str) -> bool:
    """Return whether any method of `owner` uses the attribute `name`."""
    methods = (method for holder in type(owner).__mro__ for method in vars(holder).values())
    return any(name in _get_referenced_names(method) for method in methods if inspect.isfunction(method))


def calls(owner: Any, *path: str) -> bool:
    """Whether each method on the path calls the next. A hook is no use if an override or a new version bypasses it."""
    return all(map(partial(_reaches, owner), path, path[1:]))


def _reaches(owner: Any, caller: str, callee: str) -> bool:
    for holder in type(owner).__mro__:
        if caller in vars(holder):
            names = _get_referenced_names(vars(holder)[caller])
            if callee in names:
                return callable(getattr(owner, callee, None))
            if caller not in names:  # It does not hand over to its base class either.
                return False
    return False


def _get_referenced_names(method: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code.co_names if code else ()
