"""Lets a library's straight-line code pause in the middle, so that one thread can interleave many calls of it."""

from typing import Any

import torch
from greenlet import getcurrent, greenlet


class Pausable(greenlet):
    """A function with a stack of its own. It never runs beside other code, so nothing needs a lock."""

    def advance(self, *values: Any) -> Any:
        """Runs the function to its next `pause` and returns that value, or its result once it is `dead`."""
        with torch.no_grad():  # The mode belongs to the thread, so it must be the same at every resumption.
            try:
                return self.switch(*values)
            except BaseException as error:
                if type(error).__name__ != "PanicException":
                    raise
                # A panic of Rust's tokenizers is no Exception, and would end the runner.
                raise RuntimeError(f"the tokenizer panicked: {error}") from error

    @classmethod
    def is_running(cls) -> bool:
        """Says whether the calling code runs inside an instance of this class."""
        return isinstance(getcurrent(), cls)


def pause(value: Any) -> Any:
    """Hands the value to the caller of `advance`, and returns what the next `advance` is given."""
    # No variable may hold the greenlet, or dropping a request would not free it.
    return getcurrent().parent.switch(value)  # type: ignore[union-attr]
