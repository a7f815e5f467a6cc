"""Jobs for workers that cannot import the user's code: it travels with them, and is never stored."""

import functools
import io
import sys
from pathlib import Path
from typing import Any

import cloudpickle
from pydantic import BaseModel

from workbench.errors import InputError
from workbench.user_code import user_modules


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # These two are common in tasks. A cached function would go by its name, and the other holds a lock.
        if isinstance(obj, functools._lru_cache_wrapper):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, functools.cached_property):
            return functools.cached_property, (obj.func,), {"attrname": obj.attrname}
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and issubclass(obj, BaseModel) and reduced is not NotImplemented:
            # Pydantic keeps every local of the function that defined a class, such as a cluster.
            attributes, _ = reduced[2]
            attributes["__pydantic_parent_namespace__"] = None
        return reduced


def _cached(function: Any, settings: dict[str, Any]) -> Any:
    return functools.lru_cache(**settings)(function)


def parcel(content: Any) -> bytes:
    """Bytes for `cloudpickle.loads`, with the code from loaded files, the script or beside them."""
    theirs = user_modules(Path.cwd(), Path(sys.path[0]).resolve())
    names = theirs.keys() - cloudpickle.list_registry_pickle_by_value()
    modules = [theirs[name] for name in names if theirs[name].__name__ == name]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(file := io.BytesIO()).dump(content)
    except Exception as error:
        raise InputError(
            f"the task cannot be sent to workers ({error}): make that object inside the method that uses it"
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()
