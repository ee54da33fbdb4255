"""Writes a model and the compiled kernels into a folder that can be moved and made read-only."""

import logging
from pathlib import Path
from typing import NamedTuple

from colplug.encoding.checkpoint import locate_files
from colplug.encoding.encoder import Encoder
from colplug.encoding.model_records import ModelRecord
from colplug.encoding.runtime import Loader
from colplug.errors import require_torch
from colplug.preparation.rehearsal import rehearse_model, rehearse_tables
from colplug.simd.kernel_cache import copy_used_kernels

logger = logging.getLogger(__name__)


class Prepared(NamedTuple):
    """What was put in a folder."""

    model: ModelRecord
    needs_torch: bool
    """Whether the int8 kernels cannot run the model, so that a server needs its checkpoint."""
    kernels: int


def prepare_folder(folder: Path, encoder: Encoder) -> Prepared:
    """Add the encoder's model, and the kernels for this CPU, to what the folder holds.

    The work is done in the ordinary cache and copied from there, so none of it is done twice.
    """
    require_torch("`colplug prepare`")
    settings = encoder.settings
    checkpoint = locate_files(settings.model, settings.revision, settings.trust_remote_code)
    folder.mkdir(parents=True, exist_ok=True)

    model = None if checkpoint.kind == "visual" else Loader(checkpoint, "cpu").export(folder)
    logger.info("Compiling the kernels.")
    if model is not None:
        rehearse_model(model)
    rehearse_tables(encoder)
    kernels = copy_used_kernels(folder)

    record = ModelRecord(
        name=checkpoint.name,
        asked_revision=settings.revision,
        revision=checkpoint.revision,
        kind=checkpoint.kind,
        fingerprint=checkpoint.fingerprint(),
        model_digest=checkpoint.model_digest(),
    )
    record.save(folder)  # Last, so that a folder never names a model that it lacks.
    return Prepared(record, needs_torch=model is None, kernels=kernels)
