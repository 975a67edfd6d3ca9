"""The ways in which the host is changed: wrapping or setting functions, and adding fields to models."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pydantic import BaseModel


def wrap(owner: type | ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` with `wrapper`, which gets the original as its first argument."""
    found = inspect.getattr_static(owner, name)
    binding = type(found) if isinstance(found, staticmethod | classmethod) else None
    original = found.__func__ if binding else found

    def call(*arguments: object, **keywords: object) -> object:
        return wrapper(original, *arguments, **keywords)

    async def call_async(*arguments: object, **keywords: object) -> object:
        return await wrapper(original, *arguments, **keywords)

    wrapped = functools.wraps(original)(call_async if inspect.iscoroutinefunction(wrapper) else call)
    setattr(owner, name, binding(wrapped) if binding else wrapped)


def assign(owner: type | ModuleType, **attributes: object) -> None:
    """Add attributes to `owner`, or replace them."""
    for name, value in attributes.items():
        setattr(owner, name, value)


def add_fields(model: type[BaseModel], extension: type[BaseModel]) -> None:
    """Give `model` the fields and model validators of `extension`. It must then be rebuilt.

    A subclass would not do: the host's config never builds it, and its queue codec drops the fields.
    """
    model.__pydantic_fields__.update(extension.__pydantic_fields__)
    model.__pydantic_decorators__.model_validators.update(extension.__pydantic_decorators__.model_validators)


def rebuild(*models: type[BaseModel]) -> None:
    """Rebuild `models`, which must be given from leaf to root."""
    for model in models:
        model.model_rebuild(force=True)
