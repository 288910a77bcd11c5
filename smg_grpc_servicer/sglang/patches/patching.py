"""Changes SGLang's attributes, and fails where a plain assignment would do nothing."""

import functools
from collections.abc import Callable
from typing import Any

from smg_grpc_servicer.errors import FatalError
from smg_grpc_servicer.sglang.versions import unsupported


def require(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise FatalError(unsupported(error)) from None


def replace(owner: Any, name: str, value: object) -> None:
    require(owner, name)
    setattr(owner, name, value)


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Decorates a function that is called in the attribute's place, with the original first."""
    original = require(owner, name)

    def install(wrapper: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, patched)

    return install
