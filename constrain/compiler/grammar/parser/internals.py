"""Access to the private parser and compiler of `re`, which has no public parsing API."""

from re import _compiler, _parser  # type: ignore[attr-defined]

re_compiler = _compiler
re_parser = _parser
