"""Pickling of an `ExecutorTask`, including user classes but not their parent namespaces.

Pydantic retains the local variables of the function that defined a class. They can be large or
contain the Spark session, which cannot be pickled. A fully built class no longer needs them.
"""

import io
import pickle
from typing import Any

from pyspark.cloudpickle import CloudPickler

from constrain_spark.worker import ExecutorTask


class _NamespaceOmittingPickler(CloudPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)  # type: ignore[no-untyped-call]
        self._omitted_namespace_ids: set[int] = set()

    def persistent_id(self, obj: Any) -> str | None:
        if isinstance(obj, type) and (namespace := vars(obj).get("__pydantic_parent_namespace__")):
            self._omitted_namespace_ids.add(id(namespace))
        return "omitted" if id(obj) in self._omitted_namespace_ids else None


class _NamespaceOmittingUnpickler(pickle.Unpickler):
    def persistent_load(self, _: Any) -> None:
        return None


def serialize_task(executor_task: ExecutorTask) -> bytes:
    file = io.BytesIO()
    _NamespaceOmittingPickler(file).dump(executor_task)  # type: ignore[no-untyped-call]
    return file.getvalue()


def deserialize_task(data: bytes) -> ExecutorTask:
    executor_task: ExecutorTask = _NamespaceOmittingUnpickler(io.BytesIO(data)).load()
    return executor_task
