"""Redistribution of probability from masked tokens to equivalent allowed tokens.

A masked token often differs from an allowed one only in formatting: the model prefers `"}}` plus a
newline where the grammar allows `"}`. Masking alone would leave the string open, and the model
would append spurious text to it. The token's probability therefore moves to the equivalent allowed
token. Probability with no equivalent counts as overruled.
"""

from typing import NamedTuple

import numpy as np

from constrain.matchers.base import Matcher, iterate_top_tokens
from constrain.matchers.vocabulary import LogitsArray
from constrain.utils.json_lexer import has_unterminated_string

_MIN_REDISTRIBUTED_PROBABILITY = 0.01
"""Masked tokens below this probability are not redistributed, except for the top one."""
_JSON_FORMATTING_BYTES = b" \t\r\n,]}`"
_NON_STRING_START_BYTES = [bytes([start]) for start in b"[{ntf-0123456789"]
"""The possible first bytes of a JSON value that is not a string."""
_TEXT_FORMATTING_BYTES = b" \t\r\n.,;:!?)}\"'`*"


class RedistributionResult(NamedTuple):
    retained_probability: float
    """The total probability of the allowed tokens and of masked tokens equivalent to them."""
    is_list_resized: bool
    """True if the top masked token would extend a list that must end, or end one that must not."""
    top_token_probability: float
    allowed_probability: float
    """The total probability of the allowed tokens before redistribution."""


class _TokenSubstitution(NamedTuple):
    substitute_token: int | None = None
    """The allowed token that receives the masked token's probability."""
    is_equivalent: bool = True
    is_list_resized: bool = False


_NO_EQUIVALENT = _TokenSubstitution(is_equivalent=False)


class ProbabilityRedistributor:
    """The redistribution for one decoding step. It modifies `masked_logits` in place."""

    def __init__(
        self, matcher: Matcher, answer: bytes, masked_logits: LogitsArray, end_tokens: list[int]
    ) -> None:
        self._matcher = matcher
        self._vocabulary = matcher.vocabulary
        self._answer = answer
        self._masked_logits = masked_logits
        self._end_tokens = end_tokens

    def redistribute_probability(self, logits: LogitsArray, is_json: bool) -> RedistributionResult:
        """Add the probability of the top masked tokens to their substitutes.

        `logits` are the unmasked logits. `is_json` selects JSON or text equivalence rules.
        """
        probabilities = np.exp(logits - logits.max())
        probabilities /= probabilities.sum()
        is_allowed = self._masked_logits > -np.inf
        allowed_probability = float(probabilities @ is_allowed)
        retained_probability = allowed_probability
        is_list_resized = False
        for rank, token in enumerate(iterate_top_tokens(np.where(is_allowed, -np.inf, logits))):
            if rank and probabilities[token] < _MIN_REDISTRIBUTED_PROBABILITY:
                break
            substitution = self._find_substitution(token, is_json)
            if substitution.substitute_token is not None:
                self._masked_logits[substitution.substitute_token] = np.logaddexp(
                    self._masked_logits[substitution.substitute_token], logits[token]
                )
            if substitution.is_equivalent:
                retained_probability += float(probabilities[token])
            is_list_resized |= substitution.is_list_resized and not rank
        return RedistributionResult(
            min(retained_probability, 1.0),
            is_list_resized,
            float(probabilities.max()),
            allowed_probability,
        )

    def has_allowed_equivalent(self, token: int, is_json: bool) -> bool:
        """Return True if masked `token` differs from allowed text only in form, not in content."""
        return self._find_substitution(token, is_json).is_equivalent

    def _find_substitution(self, token: int, is_json: bool) -> _TokenSubstitution:
        piece = self._vocabulary.text_of(token)
        if not piece and token not in self._end_tokens:
            return _NO_EQUIVALENT
        if piece and self._matcher.can_accept_bytes(piece):
            # llguidance allows only one tokenization of forced text.
            return _TokenSubstitution()
        substitution = (
            self._find_json_substitution(piece) if is_json else self._find_text_substitution(piece)
        )
        return (
            self._find_case_substitution(piece) if substitution is _NO_EQUIVALENT else substitution
        )

    def _find_case_substitution(self, piece: bytes) -> _TokenSubstitution:
        """Find a substitute that differs from `piece` only in case, as "Porto" from "porto"."""
        word = piece.lstrip(b" ")
        space = piece.removesuffix(word)
        for variant in (word.lower(), word.capitalize(), word.upper()) if word.isalpha() else ():
            if variant != word and self._matcher.can_accept_bytes(space + variant):
                return _TokenSubstitution(
                    self._find_longest_prefix_token(space + variant, len(space + variant))
                )
        return _NO_EQUIVALENT

    def _find_text_substitution(self, piece: bytes) -> _TokenSubstitution:
        """Find a substitute for `piece` in non-JSON output.

        Punctuation or a newline after a complete answer is equivalent to ending the output.
        """
        content = piece.rstrip(_TEXT_FORMATTING_BYTES)
        if content:
            if self._can_end_after(content):
                return _TokenSubstitution(self._find_longest_prefix_token(piece, len(content)))
            is_next_word = piece.startswith(b" ") and self._matcher.is_terminated()
            return _TokenSubstitution() if is_next_word else _NO_EQUIVALENT
        if piece.isspace() and self._answer and not self._matcher.is_accepting():
            # A newline inside a statement is equivalent to the constraint's whitespace.
            substitute_token = self._find_top_allowed_token(
                np.flatnonzero(self._vocabulary.matching(rb"\s")).tolist()
            )
            return (
                _NO_EQUIVALENT if substitute_token is None else _TokenSubstitution(substitute_token)
            )
        if not self._answer or not self._matcher.is_accepting():
            # Whitespace before the answer has no content.
            return _TokenSubstitution() if piece.isspace() and not self._answer else _NO_EQUIVALENT
        is_possible_decimal_separator = self._answer[-1:].isdigit() and piece in (b".", b",")
        is_equivalent = self._matcher.is_terminated() or not is_possible_decimal_separator
        return _TokenSubstitution(self._find_top_allowed_token(self._end_tokens), is_equivalent)

    def _find_json_substitution(self, piece: bytes) -> _TokenSubstitution:
        """Find a substitute for `piece` in JSON output."""
        content = piece.rstrip(_JSON_FORMATTING_BYTES)
        formatting = piece[len(content) :]
        generated_text = (self._answer + content).rstrip()
        if content and not self._matcher.can_accept_bytes(content):
            respaced_token = self._find_respaced_token(piece)
            return (
                self._find_type_substitution(content)
                if respaced_token is None
                else _TokenSubstitution(respaced_token)
            )
        if has_unterminated_string(self._answer + content):
            return _NO_EQUIVALENT
        substitute_token = self._find_longest_prefix_token(piece, len(content)) if content else None
        if generated_text[-1:] in b"[{:,":
            # A value or key is expected. A newline is only formatting, but a closing bracket
            # changes the value.
            is_list_closed = generated_text[-1:] == b"[" and b"]" in formatting
            quote_token = self._find_opening_quote_token(content) if formatting.isspace() else None
            substitute_token = substitute_token if quote_token is None else quote_token
            return _TokenSubstitution(
                substitute_token, is_equivalent=not is_list_closed, is_list_resized=is_list_closed
            )

        allowed_delimiters = [
            candidate
            for candidate in (b",", b"]", b"}")
            if self._matcher.can_accept_bytes(content + candidate)
        ]
        if not allowed_delimiters:
            if not self._can_end_after(content):
                return _NO_EQUIVALENT
            return _TokenSubstitution(
                substitute_token if content else self._find_top_allowed_token(self._end_tokens)
            )
        # Pretty-printed JSON has a comma directly after the value and a closing bracket on a new
        # line.
        requested_delimiter = formatting.strip()[:1] or allowed_delimiters[-1]
        delimiter = (
            requested_delimiter
            if requested_delimiter in allowed_delimiters
            else allowed_delimiters[-1]
        )
        if not content:
            substitute_token = self._find_top_allowed_token(
                self._vocabulary.starting_with(delimiter)
            )
        is_list_resized = {requested_delimiter, delimiter} == {b",", b"]"}
        # No JSON style puts a single space after a value, so the preceding quote belonged to the
        # string's content.
        is_string_continued = piece == b" "
        return _TokenSubstitution(
            substitute_token,
            is_equivalent=not (is_list_resized or is_string_continued),
            is_list_resized=is_list_resized,
        )

    def _find_respaced_token(self, piece: bytes) -> int | None:
        """Return the token that opens the same key, string or container with allowed spacing."""
        opening = piece.lstrip()
        is_value_expected = self._answer.rstrip()[-1:] in b"[{:," and not has_unterminated_string(
            self._answer
        )
        if not is_value_expected or opening[:1] not in b'"[{':
            return None
        return self._find_first_allowed_token([opening, b" " + opening])

    def _find_opening_quote_token(self, content: bytes) -> int | None:
        """Return the token for `content` plus an opening quote, if only a string can follow.

        Models rarely see a quote tokenized apart from its bracket, and generate spurious text after
        one.
        """
        prefixes = (content, content + b" ")
        if any(
            self._matcher.can_accept_bytes(prefix + start)
            for prefix in prefixes
            for start in _NON_STRING_START_BYTES
        ):
            return None
        return self._find_first_allowed_token([prefix + b'"' for prefix in prefixes])

    def _find_first_allowed_token(self, pieces: list[bytes]) -> int | None:
        tokens = (self._vocabulary.token_of.get(piece) for piece in pieces)
        vocabulary_tokens = (token for token in tokens if token is not None)
        return next(
            (
                token
                for token in vocabulary_tokens
                if self._find_top_allowed_token([token]) is not None
            ),
            None,
        )

    def _find_type_substitution(self, content: bytes) -> _TokenSubstitution:
        """Find a substitute for `content` that differs only in whether the value is quoted."""
        if has_unterminated_string(self._answer) or self._answer.rstrip()[-1:] not in b"[:,":
            return _NO_EQUIVALENT
        if self._answer[-2:-1].isdigit() and content[:1].isdigit():
            # The preceding comma was a separator inside a number.
            return _NO_EQUIVALENT
        stripped_content = content.lstrip()
        if stripped_content == b'"':
            return _TokenSubstitution()
        if stripped_content[:1].isdigit():
            quote_tokens = np.flatnonzero(self._vocabulary.matching(rb' ?"\Z')).tolist()
            substitute_token = self._find_top_allowed_token(quote_tokens)
            return (
                _NO_EQUIVALENT if substitute_token is None else _TokenSubstitution(substitute_token)
            )
        return _NO_EQUIVALENT

    def _can_end_after(self, content: bytes) -> bool:
        if not self._matcher.can_accept_bytes(content):
            return False
        next_matcher = self._matcher.fork()
        next_matcher.accept_bytes(content)
        return next_matcher.is_accepting()

    def _find_longest_prefix_token(self, piece: bytes, content_size: int) -> int | None:
        """Return the allowed token that covers the longest prefix of `piece`, if any."""
        token_of = self._vocabulary.token_of
        prefix_tokens = [token_of.get(piece[:size]) for size in range(len(piece), 0, -1)]
        # The mask may allow the content only in a token that includes the forced text after it.
        extended_token = self._find_top_allowed_token(
            self._vocabulary.starting_with(piece[:content_size])
        )
        prefix_tokens.insert(len(piece) - content_size + 1, extended_token)
        tokens = (token for token in prefix_tokens if token is not None)
        return next(
            (token for token in tokens if self._find_top_allowed_token([token]) is not None), None
        )

    def _find_top_allowed_token(self, tokens: list[int]) -> int | None:
        """Return the allowed token in `tokens` with the highest logit, or None."""
        vocabulary_tokens = [token for token in tokens if token < len(self._masked_logits)]
        top_token = max(vocabulary_tokens, key=self._masked_logits.__getitem__, default=None)
        return (
            top_token
            if top_token is not None and self._masked_logits[top_token] > -np.inf
            else None
        )
