"""The two ways in which the host is changed: wrapping functions, and adding fields to models."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` with `wrapper`, which gets the original as its first argument."""
    found = inspect.getattr_static(owner, name)
    binding = type(found) if isinstance(found, staticmethod | classmethod) else None
    original = found.__func__ if binding else found

    def call(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    async def call_async(*arguments: Any, **keywords: Any) -> Any:
        return await wrapper(original, *arguments, **keywords)

    wrapped = functools.wraps(original)(call_async if inspect.iscoroutinefunction(wrapper) else call)
    setattr(owner, name, binding(wrapped) if binding else wrapped)


def graft(model: type[BaseModel], extension: type[BaseModel]) -> None:
    """Give `model` the fields and model validators of `extension`. It must then be rebuilt.

    A subclass would not do: the host's config never builds it, and its queue codec drops the fields.
    """
    model.__pydantic_fields__.update(extension.__pydantic_fields__)
    model.__pydantic_decorators__.model_validators.update(extension.__pydantic_decorators__.model_validators)


def rebuild(*models: type[BaseModel]) -> None:
    """Rebuild `models`, which must be given from leaf to root."""
    for model in models:
        model.model_rebuild(force=True)
