"""Runs the requests of answer resolution in a generation task's own sequence and slot."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from constrain.chat.prompts import create_turn_editor
from constrain.chat.turns import DEFAULT_TURN_MARKERS
from constrain.constraints.reply import ReplySpec
from constrain.constraints.text import UNCONSTRAINED
from constrain.decoding.cursor import ReplyCursor
from constrain.decoding.protocols import Host
from constrain.faithfulness.first_attempt import FirstAttempt
from constrain.faithfulness.resolution import (
    Resolution,
    ResolutionRequest,
    ResolutionResponse,
    ResolutionStep,
    resolve_answer,
)
from constrain.faithfulness.token_probability import get_local_token_probability
from constrain.matchers.segments.formats import ReplyFormat
from constrain.matchers.vocabulary import LogitsArray
from constrain.results import FinishReason

_UNCONSTRAINED = ReplySpec.from_constraint(UNCONSTRAINED, ReplyFormat())
_MAX_REEVALUATED_TOKENS = 256
"""A direct answer that recomputes more prompt tokens than this costs more than it saves."""


class Resolver(NamedTuple):
    """The inputs that a generation task needs to start answer resolution."""

    host: Host
    output: ReplyCursor
    first_attempt: FirstAttempt
    can_edit_prompt: bool
    """False if the prompt's tokens cannot be evaluated again."""
    encode_original_prompt: Callable[[], list[int]] | None
    """Returns the prompt without its description of the constraint, if it has one."""

    def start_resolution(
        self, sequence: list[int], tokens: list[int], can_rewind: bool
    ) -> LocalResolution:
        return LocalResolution(self, sequence, tokens, can_rewind)


class LocalResolution:
    """One run of answer resolution. The task decodes `cursor` after `context` until `result` is
    set.

    Args:
        resolver: The inputs. Its `output` cursor must be at the start of the answer.
        sequence: The prompt and the output's tokens, up to the start of the answer.
        answer_tokens: The tokens with which the model has started its answer.
        can_rewind: False if an edit makes the session evaluate the entire prompt again.
    """

    def __init__(
        self, resolver: Resolver, sequence: list[int], answer_tokens: list[int], can_rewind: bool
    ) -> None:
        self._output_cursor = output = resolver.output
        self._editor = editor = create_turn_editor(resolver.host, output.prompt)
        self._vocabulary = output.vocabulary
        self._context_size = resolver.host.context_size
        self._sequence = sequence
        is_edit_cheap = can_rewind or len(sequence) <= _MAX_REEVALUATED_TOKENS
        self._can_edit_prompt = resolver.can_edit_prompt and is_edit_cheap
        self._can_prepend = can_rewind and all(token >= 0 for token in sequence)
        self._content_end = editor.find_content_end(output.prompt)
        self._free_context = list(sequence)
        self._free_tokens = list(answer_tokens)
        self.token_count = len(answer_tokens)
        """The number of tokens that the model has generated for all requests."""
        attempt = resolver.first_attempt
        has_template = editor.markers != DEFAULT_TURN_MARKERS
        self._can_start_turn = has_template and self._content_end is None and not output.tokens
        if attempt.is_chat and self._can_start_turn:
            # Without its chat template, a model continues into the user's next turn.
            self._start_assistant_turn()
        self._free_finish_reason: FinishReason | None = None
        self._end_markers = self._list_end_markers()
        self.result: Resolution | None = None
        self.call_tokens: Sequence[int] = ()
        """The first tokens of a tool call, if the free answer has started one."""
        self.context: list[int] = []
        self._probability = 1.0
        # A direct answer would discard the model's reasoning.
        allow_direct_answer = not (attempt.has_reasoning() or attempt.force_resolution)
        if attempt.is_uncertain and resolver.encode_original_prompt is not None:
            self._free_context = list(resolver.encode_original_prompt())
            # Reasoning that the prompt opens would become part of the free answer.
            if content_end := editor.find_content_end(self._free_context):
                self._free_context[content_end:] = editor.assistant_header
            self._free_tokens = []
            allow_direct_answer = False
        self._steps = resolve_answer(
            output.reply, allow_direct_answer=allow_direct_answer, is_chat=attempt.is_chat
        )
        self._send_response(None)

    @property
    def is_greedy(self) -> bool:
        return self._request.answer_format is not None

    @property
    def free_answer(self) -> str:
        return self._decode(self._free_tokens)

    def _start_assistant_turn(self) -> None:
        self._free_context += self._editor.assistant_header
        self._free_tokens = []
        self._can_start_turn = False

    def _decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self._vocabulary.text_of, tokens)).decode(errors="replace")

    def _list_end_markers(self) -> list[bytes]:
        reply_format = self._output_cursor.reply.reply_format
        reasoning_format = reply_format.reasoning_format or reply_format.closed_reasoning_format
        markers = [
            self._editor.markers.user_header.rstrip(),
            reasoning_format.answer_end if reasoning_format else "",
        ]
        return [marker.encode() for marker in markers if marker] + self._list_call_tags()

    def _list_call_tags(self) -> list[bytes]:
        call_format = self._output_cursor.reply.reply_format.call_format
        tags = [tag.encode() for tag in call_format.tags] if call_format else []
        return list(filter(self._output_cursor.matcher.can_accept_bytes, tags))

    def _create_context(self, request: ResolutionRequest) -> list[int] | None:
        """Return the tokens up to the assistant's content, or None if the step cannot run."""
        editor = self._editor
        if request.step is ResolutionStep.RESTATEMENT:
            turn = editor.create_user_turn(request.instruction)
            return [*self._free_context, *self._free_tokens, *turn]
        if request.step is not ResolutionStep.DIRECT_ANSWER:
            return [*self._free_context, *self._free_tokens]
        prompt = list(self._output_cursor.prompt)
        end = len(prompt) if self._content_end is None else self._content_end
        if not self._can_edit_prompt:
            return None
        start = None
        if request.is_instruction_first and self._can_prepend and self._content_end is not None:
            start = editor.find_content_start(prompt, end, _MAX_REEVALUATED_TOKENS)
        if start is None:
            content = prompt[:end] + editor.tokenize_text(f"\n\n{request.instruction}")
        else:
            instruction = editor.tokenize_text(f"{request.instruction}\n\n")
            content = prompt[:start] + instruction + prompt[start:end]
        return content + editor.assistant_header

    def _send_response(self, response: ResolutionResponse | None) -> None:
        """Send `response` to the steps, and advance to the next runnable request or the result."""
        while True:
            try:
                self._request = request = self._steps.send(response)
            except StopIteration as stop:
                self.result = stop.value
                return
            context = self._create_context(request)
            if context is None:
                response = None
                continue
            self._probability = 1.0
            self._text = self.free_answer
            max_tokens = request.max_tokens - len(self._free_tokens)
            if request.answer_format is not None:
                self._text = request.answer_format.opening
                context += self._editor.tokenize_text(self._text)
                max_tokens = request.max_tokens
            self._prefix = self._text.encode()
            self._remaining_context = self._context_size - len(context)
            self.cursor = ReplyCursor(
                _UNCONSTRAINED,
                self._vocabulary,
                min(max_tokens, self._remaining_context),
                may_close=False,
                end_tokens=self._output_cursor.end_tokens,
            )
            finish_reason = None if self.is_greedy else self._free_finish_reason
            finish_reason = finish_reason or self._get_finish_reason()
            if finish_reason is None:
                self.context = context
                return
            response = self._create_response(finish_reason)

    def _get_finish_reason(self) -> FinishReason | None:
        request = self._request
        if self._probability < request.min_probability or not request.is_viable(self._text):
            return FinishReason.CANCELLED
        if request.answer_format is not None and request.answer_format.is_closed(self._text):
            return FinishReason.EOS_TOKEN
        if len(self.cursor.tokens) >= self._remaining_context:
            return FinishReason.TOKEN_LIMIT
        return FinishReason.MAX_TOKENS if self.cursor.out_of_tokens else None

    def _create_response(self, finish_reason: FinishReason) -> ResolutionResponse:
        return ResolutionResponse(
            self._text, finish_reason, self._probability if self.is_greedy else None
        )

    def record_probability(self, token: int, logits: LogitsArray) -> None:
        """Record the probability of a greedy request's `token`. Call it before `accept_token`."""
        self._probability *= get_local_token_probability(self._vocabulary, token, logits)

    def accept_token(self, token: int) -> bool:
        """Add `token` to the current request. Return True if `context` or `result` has changed."""
        piece = self._vocabulary.text_of(token)
        if not piece:
            if not self.is_greedy and self._can_start_turn and not self.free_answer.strip():
                # The model has treated a raw prompt as the user's turn, and has ended that turn.
                self._start_assistant_turn()
                self.context = list(self._free_context)
                return True
            if not self.is_greedy:
                self._free_finish_reason = FinishReason.EOS_TOKEN
                if (
                    token not in self.cursor.end_tokens
                    and self._output_cursor.reply.tools is not None
                ):
                    self.call_tokens = [token] if self._output_cursor.allows(token) else ()
            return self._finish_request(FinishReason.EOS_TOKEN)
        self.cursor.accept_token(token)
        self.token_count += 1
        data = self._prefix + self.cursor.data
        self._text = data.decode(errors="ignore")
        if not self.is_greedy:
            self._free_tokens.append(token)
            for marker in self._end_markers:
                if marker in data[-len(marker) - len(piece) :]:
                    return self._end_free_answer(data, marker)
        finish_reason = self._get_finish_reason()
        return finish_reason is not None and self._finish_request(finish_reason)

    def _end_free_answer(self, data: bytes, marker: bytes) -> bool:
        """Truncate the free answer `data` at the end marker `marker`, and finish the request."""
        text, _, trailing_text = data.rpartition(marker)
        self._text = text.decode(errors="replace")
        self._free_finish_reason = FinishReason.EOS_TOKEN
        if marker in self._list_call_tags():
            matcher = self._output_cursor.matcher
            tag = (
                marker + trailing_text
                if matcher.can_accept_bytes(marker + trailing_text)
                else marker
            )
            self.call_tokens = matcher.tokenize_bytes(tag) or ()
        while len(self.free_answer.encode()) > len(text):
            self._free_tokens.pop()
        self._free_tokens += self._editor.tokenize_text(self._text[len(self.free_answer) :])
        return self._finish_request(FinishReason.EOS_TOKEN)

    def _finish_request(self, finish_reason: FinishReason) -> bool:
        if self.call_tokens:
            self.result = Resolution(None, self._request, self._text.strip())
        else:
            self._send_response(self._create_response(finish_reason))
        return True

    def list_output_tokens(self, banned_tokens: Collection[int]) -> list[int]:
        """Return the output's remaining tokens, or [] if the model must generate them."""
        assert self.result is not None
        if self.result.text is None:
            return list(self.call_tokens)
        tokens = self._editor.tokenize_text(self.result.text)
        cursor = self._output_cursor.fork()
        for token in tokens:
            if token in banned_tokens or not cursor.is_allowed_within_budget(token):
                return []
            cursor.accept_token(token)
        return [*tokens, cursor.end_tokens[0]]

    def create_output_context(self, requires_logits: bool) -> list[int]:
        """Return the tokens after which the model generates or scores the masked output."""
        assert self.result is not None
        if self.call_tokens:
            return self._free_context + self._free_tokens
        request = self.result.request
        context = self._create_context(request) if requires_logits and request.instruction else None
        # Half of the remaining context is reserved for the output.
        if context is None or len(context) > (self._context_size + len(self._sequence)) // 2:
            return self._sequence
        prefix = request.answer_format.output_prefix if request.answer_format else ""
        return context + self._editor.tokenize_text(prefix)
