"""Constrained decoding for local LLMs, with a JSON Schema, a regex or a BNF grammar."""

import functools
import importlib
from typing import TYPE_CHECKING

from constrain.activation.activation import Activation
from constrain.activation.concurrency_patches import (
    register_fastapi_import_hook as _register_fastapi_import_hook,
)
from constrain.activation.dispatcher import Dispatcher
from constrain.api.activation import (
    activate,
    constrained,
    logits_processor,
    prefix_allowed_tokens_fn,
    shared,
)
from constrain.api.asynchronous import agenerate, agenerate_many, astream
from constrain.api.classification import Classification, ClassifyOptions, aclassify, classify
from constrain.api.functions import returns
from constrain.api.generation import chat_prompt, generate, generate_many, stream
from constrain.api.loading import (
    DEFAULT_MODEL,
    EXTRACTION_MODEL,
    DraftModel,
    check_options,
    load,
    model_file,
    model_metadata,
    set_batch_size,
)
from constrain.api.options import BlockOptions, FunctionOptions, GenerateOptions, LoadOptions
from constrain.backends.adapter import Adapter
from constrain.backends.llama_cpp.hooks.interception import (
    register_llama_cpp_import_hook as _register_llama_cpp_import_hook,
)
from constrain.backends.protocols import LLM, Adapted
from constrain.backends.registry import register_adapter
from constrain.compiler.json_schema.parser.annotations import OwnWords, Verbatim
from constrain.compiler.json_schema.view import SchemaView
from constrain.constraints.base import Constraint
from constrain.constraints.conversion import as_constraint
from constrain.constraints.json_schema import json_schema
from constrain.constraints.template import template
from constrain.constraints.text import choice, grammar, regex
from constrain.constraints.tools import tools
from constrain.decoding.options import Options
from constrain.decoding.protocols import Feed, Host, Sampler, Session
from constrain.decoding.speculative.likely_values import LikelyValues
from constrain.decoding.speculative.proposers import Draft, PromptLookup, TokenPredictor
from constrain.engine.host_cursor import Cursor
from constrain.errors import (
    BackEndFailed,
    CannotResume,
    ClosedEarlyWarning,
    ConstrainError,
    EmptySchemaWarning,
    GenerationFailed,
    InputWarning,
    InvalidConstraint,
    InvalidInput,
    InvalidOption,
    InvalidOutput,
    LowCoverageWarning,
    MissingExtra,
    ModelClosed,
    OutOfRetries,
    OutOfTokens,
    PromptTooLong,
    SpoiledValue,
    UnsupportedModel,
)
from constrain.errors import import_optional_module as _import_optional_module
from constrain.matchers.vocabulary import Vocabulary
from constrain.results import Chunk, FinishReason, Generation, Token, ToolCall, ToolCallDelta

# With lazy imports, this is the only module that is certain to execute.
_register_fastapi_import_hook()
_register_llama_cpp_import_hook()

# Most programs do not use these names, so each is imported on first access.
if TYPE_CHECKING:
    from constrain import testing
    from constrain.extraction.documents.document import Document
    from constrain.extraction.documents.document_reader import read_document
    from constrain.extraction.pipeline.extract import extract
    from constrain.extraction.pipeline.options import ExtractOptions
    from constrain.extraction.pipeline.records import Record
    from constrain.extraction.runs.file_extraction import extract_file
    from constrain.extraction.runs.run_statistics import Summary
else:
    _LAZY_MODULE_BY_NAME = {
        "Document": "documents.document",
        "ExtractOptions": "pipeline.options",
        "Record": "pipeline.records",
        "Summary": "runs.run_statistics",
        "extract": "pipeline.extract",
        "extract_file": "runs.file_extraction",
        "read_document": "documents.document_reader",
    }

    def __getattr__(name):
        if name == "testing":
            return importlib.import_module("constrain.testing")
        if name not in _LAZY_MODULE_BY_NAME:
            raise AttributeError(f"module 'constrain' has no attribute {name!r}")
        try:
            return getattr(
                _import_optional_module(
                    f"constrain.extraction.{_LAZY_MODULE_BY_NAME[name]}", "extract"
                ),
                name,
            )
        except MissingExtra as error:
            # Raise only on a call, so that `help(constrain)` and `import *` work without the extra.
            return functools.partial(_raise_error, error)

    def _raise_error(error, /, *args, **kwargs):
        raise error

    def __dir__():
        return __all__


__all__ = [
    "DEFAULT_MODEL",
    "EXTRACTION_MODEL",
    "LLM",
    "Activation",
    "Adapted",
    "Adapter",
    "BackEndFailed",
    "BlockOptions",
    "CannotResume",
    "Chunk",
    "Classification",
    "ClassifyOptions",
    "ClosedEarlyWarning",
    "ConstrainError",
    "Constraint",
    "Cursor",
    "Dispatcher",
    "Document",
    "Draft",
    "DraftModel",
    "EmptySchemaWarning",
    "ExtractOptions",
    "Feed",
    "FinishReason",
    "FunctionOptions",
    "GenerateOptions",
    "Generation",
    "GenerationFailed",
    "Host",
    "InputWarning",
    "InvalidConstraint",
    "InvalidInput",
    "InvalidOption",
    "InvalidOutput",
    "LikelyValues",
    "LoadOptions",
    "LowCoverageWarning",
    "MissingExtra",
    "ModelClosed",
    "Options",
    "OutOfRetries",
    "OutOfTokens",
    "OwnWords",
    "PromptLookup",
    "PromptTooLong",
    "Record",
    "Sampler",
    "SchemaView",
    "Session",
    "SpoiledValue",
    "Summary",
    "Token",
    "TokenPredictor",
    "ToolCall",
    "ToolCallDelta",
    "UnsupportedModel",
    "Verbatim",
    "Vocabulary",
    "aclassify",
    "activate",
    "agenerate",
    "agenerate_many",
    "as_constraint",
    "astream",
    "chat_prompt",
    "check_options",
    "choice",
    "classify",
    "constrained",
    "extract",
    "extract_file",
    "generate",
    "generate_many",
    "grammar",
    "json_schema",
    "load",
    "logits_processor",
    "model_file",
    "model_metadata",
    "prefix_allowed_tokens_fn",
    "read_document",
    "regex",
    "register_adapter",
    "returns",
    "set_batch_size",
    "shared",
    "stream",
    "template",
    "testing",
    "tools",
]
