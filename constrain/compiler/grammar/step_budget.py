"""Limits the work of a compilation, because a short regex or grammar can take hours to compile.

The limit is in steps, not seconds, so that every machine accepts the same constraints.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from constrain.errors import InvalidConstraint
from constrain.utils.limits import COMPILE_STEPS_PER_CHARACTER, MAX_COMPILE_STEPS


class _StepBudgetExceeded(Exception):
    """The budget is exhausted. Not an `InvalidConstraint`, which some compiler passes suppress."""


@dataclass
class _StepBudget:
    max_steps: int
    consumed_steps: int = 0


_current_budget: ContextVar[_StepBudget | None] = ContextVar(
    "constrain_compile_steps", default=None
)


def consume_steps(step_count: int) -> None:
    """Charge `step_count` steps to the budget of the enclosing `limit_compile_steps`, if any."""
    budget = _current_budget.get()
    if budget is not None:
        budget.consumed_steps += step_count
        if budget.consumed_steps > budget.max_steps:
            raise _StepBudgetExceeded


def is_near_step_limit() -> bool:
    """Return True if optimizations should stop, to leave budget for the required passes."""
    budget = _current_budget.get()
    return budget is not None and budget.consumed_steps > 0.75 * budget.max_steps


@contextlib.contextmanager
def limit_compile_steps(constraint_kind: str, character_count: int) -> Iterator[None]:
    """Apply the step budget for a constraint whose source text has `character_count` characters.

    Raises:
        InvalidConstraint: The body of the `with` statement exceeds the budget.
    """
    max_steps = MAX_COMPILE_STEPS + COMPILE_STEPS_PER_CHARACTER * character_count
    token = _current_budget.set(_StepBudget(max_steps))
    try:
        yield
    except _StepBudgetExceeded:
        raise InvalidConstraint(
            f"the {constraint_kind} takes more than {max_steps:,} steps to compile; reduce the "
            "number of lookaheads or patterns on one string, or make the rules less ambiguous"
        ) from None
    finally:
        _current_budget.reset(token)
