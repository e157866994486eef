"""The state sidecar file, which stores the fingerprints and the metadata of an output."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from constrain import CannotResume

STATE_FORMAT_VERSION = 2
OVERWRITE_HINT = "pass --overwrite to start again, or choose another output"
_SAMPLE_COUNT = 256
_SAMPLE_BYTES = 1 << 16


def compute_model_fingerprint(path: Path) -> str:
    """Hash the size and evenly spaced blocks of `path`. A full read can take minutes."""
    file_size = path.stat().st_size
    digest = hashlib.sha256(str(file_size).encode())
    with path.open("rb") as file:
        for offset in range(0, file_size, max(file_size // _SAMPLE_COUNT, _SAMPLE_BYTES)):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def get_sidecar_path(output_path: Path, sidecar_type: str) -> Path:
    return output_path.with_name(f"{output_path.name}.constrain-{sidecar_type}")


def write_file_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Replace `path` with `chunks` through a temporary file, preserving its permissions.

    If the process is killed, `path` has either its previous content or the complete new content.
    """
    path = path.resolve()
    temporary_path = get_sidecar_path(path, "partial")
    try:
        with temporary_path.open("wb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@dataclass
class RunState:
    made_from: dict[str, str]
    """The fingerprints of the input, the model and the settings, by name."""
    about: dict[str, Any]
    """The input paths and the schema, for review and export."""
    format: int = STATE_FORMAT_VERSION

    @classmethod
    def from_sidecar(cls, output_path: Path) -> RunState:
        """Read the state of `output_path`.

        Raises `CannotResume` if the state file is missing, damaged or in a newer format.
        """
        path = get_sidecar_path(output_path, "state")
        try:
            stored_state = json.loads(path.read_bytes())
            version = stored_state["format"]
            if version > STATE_FORMAT_VERSION:
                raise CannotResume(
                    f"{output_path} was created by a later release (state format {version}); "
                    "upgrade constrain"
                )
            return cls(dict(stored_state["made_from"]), stored_state.get("about", {}), version)
        except FileNotFoundError:
            raise CannotResume(
                f"{output_path} exists, but its state file {path.name} is missing; {OVERWRITE_HINT}"
            ) from None
        except ValueError, KeyError, TypeError:
            raise CannotResume(f"{path} is damaged; {OVERWRITE_HINT}") from None

    def write_sidecar(self, output_path: Path) -> None:
        stored_state = {"format": self.format, "made_from": self.made_from, "about": self.about}
        write_file_atomically(
            get_sidecar_path(output_path, "state"), [json.dumps(stored_state, indent=2).encode()]
        )

    def validate_fingerprints(self, output_path: Path, fingerprints: dict[str, str]) -> None:
        """Raise `CannotResume` if any of `fingerprints` differs from the stored one."""
        changed_names = [
            name for name, value in fingerprints.items() if self.made_from.get(name) != value
        ]
        if not changed_names:
            return
        hint = OVERWRITE_HINT
        if changed_names == ["input"]:
            hint = (
                "pass --update to run only new and changed rows, "
                f"or {OVERWRITE_HINT.removeprefix('pass ')}"
            )
        if changed_names == ["model"]:
            hint = f"specify the original model with --model, or {hint}"
        raise CannotResume(
            f"the {' and the '.join(changed_names)} changed since {output_path} was created; {hint}"
        )
