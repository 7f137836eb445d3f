"""Recursion that is not bounded by Python's stack, for objects that nest thousands deep."""

from collections.abc import Generator
from typing import Any

from ckptd.formats import limits

Task = Generator["Task", Any, Any]


def run(task: Task) -> Any:
    """Run a generator in which `result = yield other(...)` stands for a recursive call."""
    stack, result = [task], None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as done:
            stack.pop()
            result = done.value
        limits.enforce("The depth of nesting", len(stack) // 4, limits.NESTING)
    return result
