"""Application of token masks to a tensor of logits."""

from collections.abc import Callable

import numpy as np
import torch

from constrain.matchers.vocabulary import LogitsArray


def to_numpy(logits: torch.Tensor) -> LogitsArray:
    return logits.detach().to("cpu", torch.float32).numpy()


def mask_rows(
    logits: torch.Tensor, mask_row: Callable[[int, LogitsArray], LogitsArray]
) -> torch.Tensor:
    """Apply `mask_row(index, row)` to each row of `logits`, preserving the device and dtype.

    `mask_row` receives the logits on the CPU, to rank the tokens that require validation.
    """
    rows = to_numpy(logits.reshape(-1, logits.shape[-1]))
    masked_rows = np.stack([mask_row(index, row) for index, row in enumerate(rows)])
    is_forbidden = masked_rows == -np.inf

    def move_to_device(mask: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(mask).to(logits.device).reshape(logits.shape)

    result = logits.masked_fill(move_to_device(is_forbidden), -torch.inf)
    # A substitute token receives the probability of an equivalent forbidden token.
    is_boosted = masked_rows > rows
    if is_boosted.any():
        result[move_to_device(is_boosted)] = torch.from_numpy(masked_rows[is_boosted]).to(result)
    return result
