"""Batched mask computation that overlaps with the model's forward pass."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import llguidance

from constrain.matchers.base import Matcher
from constrain.matchers.llguidance_matcher import LLGuidanceMatcher

_MIN_PREFETCH_BATCH_SIZE = 2
"""Computing one mask takes about as long as dispatching it to another thread."""


def _find_llguidance_matcher(matcher: Matcher | None) -> LLGuidanceMatcher | None:
    while matcher is not None and not isinstance(matcher, LLGuidanceMatcher):
        matcher = matcher.inner_matcher
    return matcher


class MaskPrefetcher:
    """A background mask worker. Its threads start lazily and exit on garbage collection."""

    @functools.cached_property
    def _thread_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, thread_name_prefix="constrain-masks")

    @functools.cached_property
    def _ll_executor(self) -> llguidance.LLExecutor:
        return llguidance.LLExecutor()

    @contextlib.contextmanager
    def prefetch_masks(self, matchers: Iterable[Matcher]) -> Iterator[None]:
        """Compute the next masks of `matchers` in the background during the `with` block.

        The caller must not access the matchers inside the block.
        """
        llguidance_matchers = set(filter(None, map(_find_llguidance_matcher, matchers)))
        if len(llguidance_matchers) < _MIN_PREFETCH_BATCH_SIZE:
            yield
            return
        future = self._thread_pool.submit(self._compute_bitmasks, llguidance_matchers)
        try:
            yield
        finally:
            future.result()

    def _compute_bitmasks(self, llguidance_matchers: set[LLGuidanceMatcher]) -> None:
        # Two callers of one transformers model can use tokenizers of different sizes.
        matchers_by_vocabulary_size = defaultdict(list)
        for matcher in llguidance_matchers:
            matchers_by_vocabulary_size[len(matcher.vocabulary)].append(matcher)
        for matcher_group in matchers_by_vocabulary_size.values():
            LLGuidanceMatcher.prefetch_bitmasks(matcher_group, self._ll_executor)
