"""Logits that are masked on the model's device, so that only the top-k reach the CPU."""

import numpy as np
import torch

from constrain.backends.transformers.device_lock import requires_device_lock
from constrain.backends.transformers.masking import to_numpy
from constrain.decoding.logits import Logits, TokenCandidates, resize_packed_mask
from constrain.matchers.vocabulary import LogitsArray, TokenBitmask


def is_on_cpu(logits: torch.Tensor) -> bool:
    return logits.device.type == "cpu"


def split_logits_rows(logits: torch.Tensor) -> list[Logits]:
    """Return one `Logits` object for each row of `logits`."""
    if is_on_cpu(logits) or requires_device_lock(logits.device):
        # NumPy is several times faster on the CPU, and MPS uses unified memory.
        return [Logits(row) for row in to_numpy(logits)]
    batch = _ForwardPassLogits(logits)
    max_logits, argmax_tokens = logits.max(dim=-1)
    top_tokens = argmax_tokens.masked_fill(~max_logits.isfinite(), -1)
    margins = max_logits.float() - logits.topk(2).values[:, 1].float()
    # Stacking needs only one transfer. A float32 represents every token id exactly.
    row_summaries = torch.stack([top_tokens.float(), margins], dim=1).tolist()
    return [
        _DeviceLogits(batch, row_index, int(token) if token >= 0 else None, margin)
        for row_index, (token, margin) in enumerate(row_summaries)
    ]


class _ForwardPassLogits:
    """The logits of one forward pass. Batches its mask requests into one transfer per direction."""

    def __init__(self, logits: torch.Tensor) -> None:
        self.logits = logits
        self.pending_mask_requests: dict[int, tuple[TokenBitmask, int]] = {}
        self._candidates_by_row: dict[int, TokenCandidates] = {}

    def get_candidates(self, row_index: int) -> TokenCandidates:
        if row_index in self.pending_mask_requests:
            self._process_mask_requests()
        return self._candidates_by_row[row_index]

    def _process_mask_requests(self) -> None:
        """Apply all pending masks on the device, and store the top-k candidates of each row."""
        vocabulary_size = self.logits.shape[-1]
        masks = np.stack(
            [
                resize_packed_mask(mask, vocabulary_size)
                for mask, _ in self.pending_mask_requests.values()
            ]
        )
        device_masks = torch.from_numpy(masks).to(self.logits.device)
        bit_values = device_masks.new_tensor([1 << bit for bit in range(8)])
        is_forbidden = (device_masks[..., None] & bit_values).flatten(1)[:, :vocabulary_size] == 0
        masked_logits = self.logits[list(self.pending_mask_requests)].masked_fill(
            is_forbidden, -torch.inf
        )
        top_k = masked_logits.topk(
            min(max(count for _, count in self.pending_mask_requests.values()), vocabulary_size)
        )

        top_k_rows = zip(top_k.indices.cpu().numpy(), to_numpy(top_k.values), strict=True)
        for (row_index, (_, candidate_count)), (tokens, logits) in zip(
            self.pending_mask_requests.items(), top_k_rows, strict=True
        ):
            indices = np.flatnonzero(logits[:candidate_count] > -np.inf)
            indices = indices[tokens[indices].argsort()]
            self._candidates_by_row[row_index] = TokenCandidates(tokens[indices], logits[indices])
        self.pending_mask_requests = {}


class _DeviceLogits(Logits):
    """One row of a `_ForwardPassLogits`."""

    def __init__(
        self, batch: _ForwardPassLogits, row_index: int, top_token: int | None, logit_margin: float
    ) -> None:
        self.top_token = top_token
        self._batch = batch
        self._row_index = row_index
        self._logit_margin = logit_margin

    def has_top_token_margin(self, margin: float) -> bool:
        return self._logit_margin > margin

    def to_array(self) -> LogitsArray:
        return to_numpy(self._batch.logits[self._row_index])

    def request_candidates(self, packed_mask: TokenBitmask, candidate_count: int) -> None:
        super().request_candidates(packed_mask, candidate_count)
        self._batch.pending_mask_requests[self._row_index] = (packed_mask, candidate_count)

    def get_candidates(self) -> TokenCandidates:
        return self._batch.get_candidates(self._row_index)
