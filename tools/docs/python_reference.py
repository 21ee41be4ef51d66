"""A Griffe extension that keeps the Python reference to what users can call."""

from typing import Any

import griffe


class HideInternalConstructors(griffe.Extension):
    """Only the library makes an object whose constructor takes a part of the extension module."""

    def on_class_members(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        constructor = cls.members.get("__init__")
        if isinstance(constructor, griffe.Function) and any(
            "_native." in str(each.annotation) for each in constructor.parameters
        ):
            cls.del_member("__init__")
