"""Run a local query engine with structured output.  Usage: python retrieval.py [MODEL]"""

import sys
from typing import Literal

import numpy as np
import transformers
from llama_index.core import Document, VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from llama_index.llms.llama_cpp import LlamaCPP
from pydantic import BaseModel, Field

import constrain
from constrain_llama_index import structured

encoder = transformers.pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2")


class LocalEmbedding(BaseEmbedding):
    def _get_text_embedding(self, text):
        return np.mean(encoder(text, truncation=True)[0], axis=0).tolist()

    _get_query_embedding = _get_text_embedding

    async def _aget_query_embedding(self, query):
        return self._get_text_embedding(query)


class Opening(BaseModel):
    place: Literal["library", "swimming pool"]
    opens_at_hour: int = Field(ge=0, le=23)


facts = ["The library opens at 9 in the morning.", "The swimming pool opens at 7 in the morning."]
index = VectorStoreIndex.from_documents(
    [Document(text=fact) for fact in facts], embed_model=LocalEmbedding()
)
llm = LlamaCPP(model_path=constrain.model_file(*sys.argv[1:]), temperature=0, verbose=False)

engine = index.as_query_engine(llm=structured(llm), output_cls=Opening, similarity_top_k=1)
response = engine.query("When can I go for a swim?")
print(repr(response.response), "from:", response.source_nodes[0].text)
