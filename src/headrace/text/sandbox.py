"""Jinja's sandbox, with limits on the work and the output of one rendering."""

import threading
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from headrace import limits


class _Steps(threading.local):
    taken = 0


class _BoundedTemplate(jinja2.Template):
    environment: "BoundedSandbox"

    def render(self, *args: Any, **kwargs: Any) -> str:
        self.environment.steps.taken = 0
        output = limits.Budget(limits.TEXT_CHARACTERS, "characters")
        pieces = []
        for piece in self.generate(*args, **kwargs):
            output.spend("the prompt", len(piece))
            pieces.append(piece)
        return "".join(pieces)


class BoundedSandbox(SandboxedEnvironment):
    """A step is one look-up of an attribute or an item, which any loop over messages needs."""

    template_class = _BoundedTemplate

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.steps = _Steps()

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._step()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._step()
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Long loops poll a namespace's flag. It holds only what the template put there."""
        if type(obj) is Namespace:
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def _step(self) -> None:
        self.steps.taken += 1
        if self.steps.taken > limits.TEMPLATE_STEPS:
            raise limits.LimitError("messages", limits.TEMPLATE_STEPS, "steps in the template")
