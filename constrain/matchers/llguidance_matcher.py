"""The matcher that delegates mask computation to llguidance."""

import functools
import re
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Self

import llguidance
import llguidance.numpy
import numpy as np

from constrain.compiler.grammar import charsets
from constrain.compiler.grammar.analysis.earley import EarleyRecognizer
from constrain.compiler.grammar.grammar import Grammar
from constrain.compiler.grammar.lark_serializer import is_overapproximated, to_lark
from constrain.errors import GenerationFailed, InvalidConstraint, UntokenizableConstraint
from constrain.matchers.base import CompletionFailure, Matcher
from constrain.matchers.completion.suffixes import ParserPosition, probe_completion_suffix
from constrain.matchers.vocabulary import (
    TokenBitmask,
    TokenMask,
    Vocabulary,
    get_byte_vocabulary,
    set_token_bit,
)
from constrain.utils.fork_safety import ForkSafeLock

_MAX_LEXER_STEPS = 20_000_000
# These limits are far above llguidance's defaults, which suit a server that prefers rejecting a
# grammar to a long compilation.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=100_000,
    initial_lexer_fuel=_MAX_LEXER_STEPS,
    step_lexer_fuel=20_000_000,
    step_max_items=20_000_000,
    max_grammar_size=5_000_000,
    verbose_errors=False,
)
_MAX_DEFAULT_STACK_DEPTH = 100
_RECURSION_LEVELS_PER_MB = 256
_stack_size_lock = ForkSafeLock()


class _LLTokenizerAdapter(SimpleNamespace):
    """The callable tokenizer object that `llguidance.TokenizerWrapper` expects."""

    def __call__(self, data: bytes) -> list[int]:
        tokenize_bytes: Callable[[bytes], tuple[int, ...] | None] = self.tokenize_bytes
        return list(tokenize_bytes(data) or ())


def _get_ll_tokenizer(vocabulary: Vocabulary) -> llguidance.LLTokenizer:
    """Return the llguidance tokenizer for `vocabulary`, cached on the vocabulary."""

    def build_tokenizer() -> llguidance.LLTokenizer:
        special_tokens = vocabulary.special_tokens
        tokens = [
            b"\xff" + piece if token in special_tokens else piece
            for token, piece in enumerate(vocabulary.pieces)
        ]
        # The garbage collector cannot see references that llguidance holds, so a strong reference
        # to the vocabulary would create an uncollectable cycle.
        weak_tokenize = weakref.WeakMethod(vocabulary.spell)
        adapter = _LLTokenizerAdapter(
            tokens=tokens,
            eos_token_id=vocabulary.end_tokens[0],
            bos_token_id=None,
            tokenize_bytes=lambda data: (method := weak_tokenize()) and method(data),
        )
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(adapter))

    tokenizer: llguidance.LLTokenizer = vocabulary.derived.get_or_create("engine", build_tokenizer)
    return tokenizer


def _get_alphabet(vocabulary: Vocabulary) -> charsets.CharSet | None:
    """Return the characters that `vocabulary` can tokenize, or None if it covers normal text."""

    def build_alphabet() -> charsets.CharSet | None:
        common_bytes = (*b"\n\t", *range(0x20, 0x7F), *range(0x80, 0xC0))
        if all(bytes([byte]) in vocabulary.token_of for byte in common_bytes):
            return None
        texts = (piece.decode(errors="ignore") for piece in vocabulary.token_of)
        return charsets.from_characters(
            text for text in texts if len(text) == 1 and text.encode() in vocabulary.token_of
        )

    alphabet: charsets.CharSet | None = vocabulary.derived.get_or_create("alphabet", build_alphabet)
    return alphabet


def validate_tokenizable(vocabulary: Vocabulary, text: str) -> None:
    """Raise `UntokenizableConstraint` if `vocabulary` cannot tokenize `text`."""
    if vocabulary.spell_greedily(text.encode(errors="ignore")) is None:
        missing_chars = (
            char for char in text if vocabulary.spell_greedily(char.encode(errors="ignore")) is None
        )
        missing_description = " ".join(map(repr, list(dict.fromkeys(missing_chars))[:8]))
        raise UntokenizableConstraint(
            f"the model's vocabulary cannot tokenize the characters {missing_description}, which "
            "the constraint requires; use another model or remove them from the constraint"
        )


class CompiledGrammar:
    """A vocabulary-independent grammar. A `str` is Lark source that only llguidance parses."""

    def __init__(self, grammar: Grammar | str) -> None:
        self._lark_source = grammar if isinstance(grammar, str) else to_lark(grammar)
        self._recognizer = None if isinstance(grammar, str) else EarleyRecognizer(grammar)
        self.is_overapproximated = not isinstance(grammar, str) and is_overapproximated(grammar)

    def create_matcher(self, vocabulary: Vocabulary) -> LLGuidanceMatcher:
        """Return a matcher in the initial state. Compilation is cached per vocabulary."""
        ll_matcher, recognizer = vocabulary.compiled.get_or_create(
            self._lark_source, lambda: self._compile_for_vocabulary(vocabulary)
        )
        return LLGuidanceMatcher(vocabulary, ll_matcher.copy(), recognizer, self)

    def _compile_for_vocabulary(
        self, vocabulary: Vocabulary
    ) -> tuple[_MatcherPrototype, EarleyRecognizer | None]:
        """Compile the grammar, restricted to the characters that `vocabulary` can tokenize."""
        lark_source = self._lark_source
        recognizer = self._recognizer
        if recognizer is not None:
            required_text = recognizer.grammar.shortest_match or ""
            if (alphabet := _get_alphabet(vocabulary)) is not None:
                restricted_grammar = recognizer.grammar.restrict_alphabet(alphabet)
                if restricted_grammar.shortest_match is not None:
                    lark_source = to_lark(restricted_grammar)
                    recognizer = EarleyRecognizer(restricted_grammar)
                    required_text = ""
            validate_tokenizable(vocabulary, required_text[:2000])
        ll_matcher = _compile_ll_matcher(_get_ll_tokenizer(vocabulary), lark_source)
        if ll_matcher.is_error():
            raise _create_compile_error(ll_matcher.get_error(), include_location=recognizer is None)
        if recognizer is None and vocabulary is not get_byte_vocabulary():
            forced_bytes = self.create_matcher(get_byte_vocabulary()).compute_forced_bytes()
            validate_tokenizable(vocabulary, forced_bytes.decode(errors="ignore"))
        return _MatcherPrototype(ll_matcher), recognizer


def _compile_ll_matcher(
    tokenizer: llguidance.LLTokenizer, lark_source: str
) -> llguidance.LLMatcher:
    """Compile `lark_source`, on a thread with a larger stack if the grammar may be deep.

    llguidance recurses through rule references, so a long chain can overflow the default stack.
    """
    build_matcher = functools.partial(
        llguidance.LLMatcher, tokenizer, lark_source, log_level=0, limits=_LIMITS
    )
    depth = lark_source.count("\n") + lark_source.count("(")
    if depth < _MAX_DEFAULT_STACK_DEPTH:
        return build_matcher()
    with ThreadPoolExecutor(1) as executor:
        with _stack_size_lock:
            previous_stack_size = threading.stack_size(
                (8 + depth // _RECURSION_LEVELS_PER_MB) << 20
            )
            try:
                future = executor.submit(build_matcher)
            finally:
                threading.stack_size(previous_stack_size)
        return future.result()


class _MatcherPrototype:
    """An initial `LLMatcher` that threads copy under a lock.

    llguidance raises if two threads access one matcher, even to copy it.
    """

    def __init__(self, ll_matcher: llguidance.LLMatcher) -> None:
        self._ll_matcher = ll_matcher
        self._lock = ForkSafeLock()

    def copy(self) -> llguidance.LLMatcher:
        with self._lock:
            return self._ll_matcher.deep_copy()


def _create_compile_error(message: str, include_location: bool) -> InvalidConstraint:
    """Convert the llguidance error `message` to an `InvalidConstraint`."""
    reason = message.strip().splitlines()[0][:300]
    if "fuel exhausted" in reason:
        return InvalidConstraint(
            f"the constraint takes llguidance more than {_MAX_LEXER_STEPS:,} steps to compile; "
            "the usual causes are many lookaheads or patterns on one text"
        )
    location_match = re.match(r"at (\d+)\((\d+)\): (.*)", reason)
    if location_match and include_location:
        return InvalidConstraint(
            location_match[3], line=int(location_match[1]), column=int(location_match[2])
        )
    return InvalidConstraint(
        "llguidance cannot compile the constraint: "
        f"{location_match[3] if location_match else reason}"
    )


class LLGuidanceMatcher(Matcher):
    """A matcher that uses llguidance for masks and an Earley recognizer for completion suffixes."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        ll_matcher: llguidance.LLMatcher,
        recognizer: EarleyRecognizer | None,
        compiled_grammar: CompiledGrammar,
    ) -> None:
        self.vocabulary = vocabulary
        self.ll_matcher = ll_matcher
        self._recognizer = recognizer
        self._compiled_grammar = compiled_grammar
        self.has_dead_ends = recognizer is None or compiled_grammar.is_overapproximated
        # The recognizer advances lazily, because an output without a token budget never requests a
        # completion suffix.
        self._pending_bytes = b""
        self._parser_position: ParserPosition | None = None
        self._byte_matcher: LLGuidanceMatcher | None = None
        # Both caches are valid until the next `accept_bytes` call.
        self._cached_bitmask: TokenBitmask | None = None
        self._forced_tokens: list[int] | None = None

    @property
    def is_overapproximated(self) -> bool:
        """True if llguidance accepts more than the grammar. Only `compute_position` is exact."""
        return self._compiled_grammar.is_overapproximated

    def _raise_on_error(self) -> None:
        # At a resource limit llguidance does not raise. It allows only the end token, as if the
        # output were complete.
        if self.ll_matcher.is_error():
            reason = self.ll_matcher.get_error().strip().splitlines()[0][:300]
            raise GenerationFailed(f"the grammar engine stopped: {reason}")

    def _tokenize_piece(self, piece: bytes) -> list[int] | None:
        token = self.vocabulary.token_of.get(piece)
        tokens = (token,) if token is not None else self.vocabulary.spell_greedily(piece)
        return None if tokens is None else list(tokens)

    def compute_token_masks(self) -> tuple[TokenMask, TokenMask | None]:
        mask = np.unpackbits(self.compute_bitmask(), count=len(self.vocabulary), bitorder="little")
        return mask.view(np.bool_), None

    def compute_bitmask(self) -> TokenBitmask:
        if self._cached_bitmask is None:
            self._cached_bitmask = np.frombuffer(self.ll_matcher.compute_bitmask(), np.uint8)
        self._raise_on_error()
        mask = self._cached_bitmask.copy()
        set_token_bit(mask, self.vocabulary.end_tokens[0], False)
        return mask

    @staticmethod
    def prefetch_bitmasks(
        matchers: list[LLGuidanceMatcher], executor: llguidance.LLExecutor
    ) -> None:
        """Compute and cache the next bitmask of all `matchers` in parallel, without the GIL."""
        bitmasks = llguidance.numpy.allocate_token_bitmask(
            len(matchers), len(matchers[0].vocabulary)
        )
        matcher_rows = [(matcher.ll_matcher, row) for row, matcher in enumerate(matchers)]
        llguidance.numpy.fill_next_token_bitmask_par(executor, matcher_rows, bitmasks)
        for matcher, bitmask in zip(matchers, bitmasks, strict=True):
            matcher.cache_bitmask(bitmask.view(np.uint8))

    def cache_bitmask(self, bitmask: TokenBitmask) -> None:
        self._cached_bitmask = bitmask

    def can_accept_bytes(self, piece: bytes) -> bool:
        if self._forced_tokens and self.vocabulary.token_of.get(piece) == self._forced_tokens[0]:
            return True
        tokens = self._tokenize_piece(piece)
        # llguidance treats 0xFF, which never occurs in UTF-8, as the start of a special token.
        if tokens is None or b"\xff" in piece or (tokens and self.ll_matcher.is_stopped()):
            return False
        return not tokens or self.ll_matcher.validate_tokens(tokens) == len(tokens)

    def accept_bytes(self, piece: bytes) -> None:
        if not piece:
            return
        tokens = self._tokenize_piece(piece) or []
        self.ll_matcher.consume_tokens(tokens)
        self._raise_on_error()
        self._pending_bytes += piece
        self._cached_bitmask = None
        forced_tokens = self._forced_tokens or []
        is_inside_forced_text = len(forced_tokens) > 1 and forced_tokens[:1] == tokens
        self._forced_tokens = forced_tokens[1:] if is_inside_forced_text else None

    def is_accepting(self) -> bool:
        return self.ll_matcher.is_accepting()

    def is_terminated(self) -> bool:
        return self.ll_matcher.is_stopped()

    def can_continue(self) -> bool:
        """Return True if llguidance allows at least one token and reports no error."""
        bitmask = self.ll_matcher.compute_bitmask()
        return any(bitmask) and not self.ll_matcher.is_error()

    def compute_forced_token(self) -> int | None:
        if self._forced_tokens is None:
            self._forced_tokens = self.ll_matcher.compute_ff_tokens()
        return self._forced_tokens[0] if self._forced_tokens else None

    def compute_forced_bytes(self) -> bytes:
        return self.ll_matcher.compute_ff_bytes()

    def fork(self) -> Self:
        clone: Self = super().fork()
        clone.ll_matcher = self.ll_matcher.deep_copy()
        return clone

    def compute_position(self, piece: bytes) -> ParserPosition | None:
        """Return the parser position after `piece`, or None if the grammar rejects `piece`."""
        assert self._recognizer is not None
        self._parser_position = (
            self._parser_position or ParserPosition(self._recognizer.get_initial_set(), b"")
        ).consume_bytes(self._pending_bytes)
        assert self._parser_position is not None, "llguidance accepted text outside the grammar"
        self._pending_bytes = b""
        return self._parser_position.consume_bytes(piece)

    def find_completion_suffix(
        self, piece: bytes, remaining_token_count: float, previous_suffix: bytes | None
    ) -> bytes | CompletionFailure:
        if self._recognizer is not None:
            parser_position = self.compute_position(piece)
            return (
                CompletionFailure.IMPOSSIBLE
                if parser_position is None
                else parser_position.find_completion_suffix()
            )
        if self._byte_matcher is None:
            self._byte_matcher = self._compiled_grammar.create_matcher(get_byte_vocabulary())
        if self._pending_bytes:
            # Fork before advancing, because forks of this matcher share the byte matcher.
            self._byte_matcher = self._byte_matcher.fork()
            self._byte_matcher.accept_bytes(self._pending_bytes)
            self._pending_bytes = b""
        return probe_completion_suffix(self._byte_matcher, piece, previous_suffix)
