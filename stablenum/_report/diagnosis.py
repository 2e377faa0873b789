"""What went wrong and what to do about it, as data."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Cause(enum.StrEnum):
    """The kind of a fault. Reports store these values, so they never change."""

    BAD_INPUT = "bad input"
    CONSTANT = "constant"
    EMPTY = "nothing to reduce"
    MATRIX = "matrix"
    INDEX = "index out of range"
    OPAQUE = "opaque"
    OVERFLOW = "overflow"
    UNDERFLOW = "underflow"
    SINGULAR_VALUE = "singular value"
    SINGULAR_DERIVATIVE = "singular derivative"
    OUTSIDE_DOMAIN = "outside the domain"
    INFINITE_OPERAND = "infinite operand"
    CANCELLATION = "cancellation"
    SMALL_TERM = "small term lost"
    LARGE_ARGUMENT = "large argument"
    DEFAULT_PRODUCT = "default product"
    FLIPPED_CHOICE = "flipped choice"
    ROUNDING = "rounding"
    UNKNOWN = "unknown"


class Action(enum.StrEnum):
    """What a fix asks the user to do. Reports store these values too."""

    SAFE_FUNCTION = "use a safe function"
    STABILIZE = "stabilize"
    REWRITE = "rewrite the line"
    WIDEN = "use a wider dtype"
    LOOK_ELSEWHERE = "look elsewhere"  # No edit of this line is right.
    CHANGE_TRAINING = "change the training"
    CHANGE_OPTIONS = "change the options"


class Fix(NamedTuple):
    """One piece of advice, in whole sentences."""

    action: Action
    text: str


def in_words(fixes: Iterable[Fix]) -> str:
    return " ".join(fix.text for fix in fixes)


class Diagnosis(NamedTuple):
    kind: Cause
    words: str
    fixes: tuple[Fix, ...]
    details: Mapping[str, str] = {}
