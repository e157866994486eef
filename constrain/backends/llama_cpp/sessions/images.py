"""Image inputs for llama.cpp, encoded by a multimodal projector (mmproj) and the `mtmd` library."""

import ctypes
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import llama_cpp
from llama_cpp import Llama, mtmd_cpp

from constrain.backends.llama_cpp import internals
from constrain.backends.llama_cpp.sessions.lifetime import ModelLifetime
from constrain.backends.llama_cpp.sessions.resources import get_llama_resources, mmproj_finders
from constrain.backends.llama_cpp.sessions.session import LlamaSession
from constrain.backends.model_loader import files
from constrain.backends.model_loader.native_log import capture_native_errors, install_log_callback
from constrain.decoding.logits import Logits
from constrain.decoding.protocols import Feed
from constrain.errors import GenerationFailed, InvalidOption, UnsupportedModel
from constrain.utils.fork_safety import ForkSafeLock

if TYPE_CHECKING:
    from PIL.Image import Image

_projector_lock = ForkSafeLock()


class ImageTile(NamedTuple):
    """An mtmd chunk for all or part of an image, and the range of its placeholder tokens."""

    chunk: Any
    start: int
    end: int
    position_count: int


def _resolve_mmproj_path(llm: Llama) -> Path:
    """Return the projector's path, from the chat handler, `load` or the model's directory."""
    find_mmproj = mmproj_finders.get(llm)
    path = getattr(llm.chat_handler, "clip_model_path", None)
    path = path or (
        find_mmproj() if find_mmproj else files.find_sidecar_mmproj(Path(llm.model_path))
    )
    if path is None:
        raise UnsupportedModel(
            f"{llm.model_path} cannot process images, because no mmproj file was found for it. "
            "If it is a vision model, pass mmproj= to constrain.load"
        )
    return Path(path)


def _get_projector(llm: Llama) -> Any:
    """Return the mtmd context of `llm`, loading it on first use."""
    resources = get_llama_resources(llm)
    with _projector_lock, capture_native_errors(llm.verbose) as errors:
        if resources.projector is None:
            path = _resolve_mmproj_path(llm)
            params = mtmd_cpp.mtmd_context_params_default()
            params.use_gpu = llm.model_params.n_gpu_layers != 0
            params.n_threads = llm.n_threads_batch
            params.print_timings = llm.verbose
            params.warmup = False
            mtmd_cpp.mtmd_helper_log_set(install_log_callback(), ctypes.c_void_p())
            projector = mtmd_cpp.mtmd_init_from_file(bytes(path), llm.model, params)
            if not projector:
                raise UnsupportedModel(
                    f"llama.cpp cannot load the mmproj {path} for this model: {errors}"
                )
            internals.add_model_cleanup_callback(llm, lambda: mtmd_cpp.mtmd_free(projector))
            resources.projector = projector
    return resources.projector


class ImagePrompt:
    """A builder for a prompt with images. Use it inside `ModelLifetime.keep_alive`."""

    def __init__(self, llm: Llama) -> None:
        self.projector = _get_projector(llm)
        self.tokens: list[int] = []
        self.tiles: list[ImageTile] = []
        self._placeholder_token = llm.token_eos()
        self._micro_batch_size = llm.context_params.n_ubatch
        self._is_verbose = llm.verbose

    def add_image(self, image: Image) -> None:
        """Append the markup tokens of `image`, and placeholder tokens for each of its tiles."""
        chunks = self._tokenize_image(image)
        for index in range(mtmd_cpp.mtmd_input_chunks_size(chunks)):
            chunk: Any = mtmd_cpp.mtmd_input_chunks_get(chunks, index)
            token_count = mtmd_cpp.mtmd_input_chunk_get_n_tokens(chunk)
            if mtmd_cpp.mtmd_input_chunk_get_type(chunk) == mtmd_cpp.MTMD_INPUT_CHUNK_TYPE_TEXT:
                count_pointer = ctypes.pointer(ctypes.c_size_t())
                tokens: Any = mtmd_cpp.mtmd_input_chunk_get_tokens_text(chunk, count_pointer)
                self.tokens += tokens[:token_count]
                continue
            requires_single_pass = mtmd_cpp.mtmd_decode_use_non_causal(self.projector, chunk)
            if requires_single_pass and token_count > self._micro_batch_size:
                # llama.cpp would abort the process.
                raise InvalidOption(
                    f"this image requires n_batch and n_ubatch of at least {token_count}, "
                    f"but n_ubatch={self._micro_batch_size}"
                )
            start = len(self.tokens)
            position_count = mtmd_cpp.mtmd_input_chunk_get_n_pos(chunk)
            self.tiles.append(ImageTile(chunk, start, start + token_count, position_count))
            self.tokens += [self._placeholder_token] * token_count

    def _tokenize_image(self, image: Image) -> Any:
        """Return the mtmd chunks of `image`: its tiles, and the model's markup around them."""
        data = image.tobytes()
        pixels = (ctypes.c_uint8 * len(data)).from_buffer_copy(data)
        bitmap: Any = mtmd_cpp.mtmd_bitmap_init(image.width, image.height, pixels)
        chunks: Any = mtmd_cpp.mtmd_input_chunks_init()
        weakref.finalize(self, mtmd_cpp.mtmd_input_chunks_free, chunks)
        marker = mtmd_cpp.mtmd_default_marker()
        text = ctypes.pointer(mtmd_cpp.mtmd_input_text(marker, len(marker), False, True))
        bitmaps = (mtmd_cpp.mtmd_bitmap_p_ctypes * 1)(bitmap)
        with capture_native_errors(self._is_verbose) as errors:
            status = mtmd_cpp.mtmd_tokenize(self.projector, chunks, text, bitmaps, 1)
        mtmd_cpp.mtmd_bitmap_free(bitmap)
        if status:
            raise InvalidOption(f"llama.cpp cannot tokenize this image: {errors}")
        return chunks


class ImageSession(LlamaSession):
    """The native context, cleared for one image prompt. Use it under a `ContextLease`."""

    def __init__(self, llm: Llama, lifetime: ModelLifetime, prompt: ImagePrompt) -> None:
        super().__init__(llm, internals.get_native_context(llm), 1, lifetime)
        self._prompt = prompt
        llm.n_tokens = 0
        internals.mark_logits_stale(llm)
        self._truncate_cache(0, 0)

    def _get_position(self, index: int) -> int:
        preceding_tiles = (tile for tile in self._prompt.tiles if tile.end <= index)
        return index + sum(
            tile.position_count - (tile.end - tile.start) for tile in preceding_tiles
        )

    def _evaluate_feeds(self, feeds: Sequence[Feed]) -> list[list[Logits]]:
        """Evaluate the feed's text, and each tile whose last placeholder token is in the feed."""
        (feed,) = feeds
        start = feed.start
        end = feed.start + len(feed.tokens)
        for tile in self._prompt.tiles:
            if tile.end <= start or tile.start >= end:
                continue
            self._evaluate_text(feed, start, tile.start, outputs=[])
            if tile.end <= end:
                self._evaluate_tile(tile)
            start = tile.end
        return [self._evaluate_text(feed, start, end, feed.outputs)]

    def _evaluate_text(self, feed: Feed, start: int, end: int, outputs: list[int]) -> list[Logits]:
        if start >= end:
            return []
        tokens = feed.tokens[start - feed.start : end - feed.start]
        return super()._evaluate_feeds([Feed(0, start, tokens, outputs)])[0]

    def _evaluate_tile(self, tile: ImageTile) -> None:
        position: Any = self._get_position(tile.start)
        slot: Any = 0
        next_position = ctypes.pointer(llama_cpp.llama_pos())
        with capture_native_errors(self._context.verbose) as errors:
            status = mtmd_cpp.mtmd_helper_eval_chunk_single(
                self._prompt.projector,
                self._context.ctx,
                tile.chunk,
                position,
                slot,
                self.max_forward_pass_token_count,
                False,
                next_position,
            )
        if status:
            raise GenerationFailed(
                f"llama.cpp could not evaluate an image (status {status}): {errors}"
            )
