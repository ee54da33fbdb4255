"""Holds a user's arguments against what a table records, and finds the table's encoder."""

import functools
from collections.abc import Sequence
from pathlib import Path

from colplug.encoding.checkpoint import ALIASES, DEFAULT_MODEL, is_folder
from colplug.encoding.encoder import Encoder, reads_only_text
from colplug.encoding.protocol import EncoderSettings, TokenEncoder
from colplug.encoding.unreadable import UnreadableTextWarning
from colplug.errors import IncompatibleTableError, ModelError
from colplug.settings import DEFAULT_STORAGE, WIDE_DIMENSION, WIDE_STORAGE, Settings, Storage

Model = str | Path | TokenEncoder
"""What a `model` argument may be: a name, a folder or an encoder."""

_RECORDED = {"model", "window", "overlap"}  # The settings of an encoder that a table records.


def as_encoder(model: Model | None) -> TokenEncoder:
    """The encoder that a `model` argument stands for. Nothing is loaded yet."""
    if model is None:
        return Encoder()
    if isinstance(model, str | Path):
        return Encoder(model)
    if not isinstance(getattr(model, "settings", None), EncoderSettings):
        raise TypeError(
            "model must be a ColBERT checkpoint's name, an embedding model's name, a folder or a "
            f"colplug Encoder, not a {type(model).__name__}."
        )
    return model


class SettingsResolver:
    """Decides what a table records, and which encoder reads and writes it.

    A table's model stays open to change until its first write. The `settled_by` methods give the
    record as each kind of write must leave it, and change nothing that is settled already.
    """

    def __init__(
        self, model: Model | None, storage: Storage | None, pool_factor: float | None
    ) -> None:
        self._named_encoder = None if model is None else as_encoder(model)
        self._is_bare_name = isinstance(model, str | Path)
        self._named_storage = storage
        arguments = {"storage": storage, "pool_factor": pool_factor}
        self._named = {name: value for name, value in arguments.items() if value is not None}
        self._make_encoder = functools.lru_cache(4)(Encoder)
        self._unreadable = UnreadableTextWarning()
        self._record_for(Encoder())  # Bad values are refused before any table is touched.

    def new_settings(self) -> Settings:
        """The record of a table that is about to be made.

        A model that cannot be found or used is not recorded, so that a typo does not make the table
        unusable for whoever opens it next. The first write of text reports the error.
        """
        encoder = self._named_encoder
        return self._record_for(encoder if encoder and _is_usable(encoder) else Encoder())

    def effective_settings(self, settings: Settings) -> Settings:
        """The record under our arguments, which count until the table's first write."""
        if settings.dimension is not None or settings.revision is not None:
            return settings
        changes = self._model_arguments()
        if self._named_storage and not settings.storage_named:
            changes["storage"] = self._named_storage
        return settings.model_copy(update=changes)

    def settled_by_model(self, settings: Settings) -> Settings:
        """The record that a write of text or images needs. This loads the model."""
        settings = self.effective_settings(settings)
        if settings.revision is not None:
            return settings
        encoder = self.encoder(settings)
        return self._with_dimension(settings, encoder.dimension, from_model=True).updated(
            revision=encoder.revision,
            model_digest=encoder.model_digest,
            embedding_model=encoder.is_embedding_model,
            visual_model=encoder.is_visual_model,
        )

    def settled_by_vectors(self, settings: Settings, dimension: int) -> Settings:
        """The record that a write of the user's own vectors needs."""
        return self._with_dimension(self.effective_settings(settings), dimension, from_model=False)

    def settled_by_copy(self, settings: Settings, source: Settings) -> Settings:
        """The record that a table needs to take in the stored vectors of `source`."""
        settings = self.effective_settings(settings)
        from_model = source.revision is not None
        if source.dimension is not None:
            settings = self._with_dimension(settings, source.dimension, from_model=from_model)
        if settings.revision is not None or not from_model:
            return settings
        return settings.updated(
            revision=source.revision,
            model_digest=source.model_digest,
            embedding_model=source.embedding_model,
            visual_model=source.visual_model,
        )

    def check_compatible(self, settings: Settings) -> None:
        """Refuse a table whose record contradicts an argument."""
        settings = self.effective_settings(settings)
        for name, value in (self._named | self._model_arguments()).items():
            recorded = getattr(settings, name)
            if value == recorded or (name == "model" and self._is_renamed_model(settings)):
                continue
            remedy = "Leave the argument out, or use copy() to a new place to change it."
            if settings.dimension is None:
                remedy = "It has never held a passage, so Collection(uri, name).drop() is safe."
            raise IncompatibleTableError(
                f"This collection was made with {name}={recorded!r}, not {value!r}. {remedy}"
            )

    def is_visual(self, settings: Settings) -> bool:
        """Whether the table's model reads images. No weights are loaded for this."""
        if settings.revision is not None:
            return settings.visual_model
        if settings.model in {DEFAULT_MODEL, *ALIASES.values()}:
            return settings.model == ALIASES["visual"]
        return self.unchecked_encoder(settings).is_visual_model

    def check_visual(self, settings: Settings) -> None:
        if not self.is_visual(settings):
            raise reads_only_text(settings.model)

    def unchecked_encoder(self, settings: Settings) -> TokenEncoder:
        """The table's encoder, without loading it to see whether it still fits the table."""
        named = self._named_encoder
        if named and not self._is_bare_name:
            return named
        model = named.settings.model if named else settings.model
        return self._make_encoder(
            model,
            revision=settings.revision if model == settings.model else None,
            window=settings.window,
            overlap=settings.overlap,
        )

    def encoder(self, settings: Settings) -> TokenEncoder:
        """The encoder whose vectors belong in the table. This loads the model."""
        encoder = self.unchecked_encoder(settings)
        try:
            dimension = encoder.dimension
        except ModelError as error:
            if self._named_encoder or settings.dimension is not None:
                raise
            raise ModelError(
                f"{error} This collection has never held a passage, so you can open it with "
                "another model=."
            ) from error
        if settings.revision is not None and not self._has_same_weights(encoder, settings):
            raise IncompatibleTableError(
                f"This collection was encoded with revision {settings.revision} of "
                f"{settings.model}, but the model is now revision {encoder.revision}. Use the "
                "old revision, or encode the collection again with copy(uri, model=...)."
            )
        if settings.dimension not in (None, dimension):
            raise IncompatibleTableError(
                f"This collection holds vectors of {settings.dimension} dimensions, but "
                f"{settings.model} gives {encoder.dimension}. Pass vectors, not text."
            )
        return encoder

    def encoder_for_writing(self, settings: Settings, texts: Sequence[str]) -> TokenEncoder:
        """`encoder`, which also warns once if the model cannot read much of what is written."""
        encoder = self.encoder(settings)
        self._unreadable.observe(encoder, texts)
        return encoder

    def _record_for(self, encoder: TokenEncoder) -> Settings:
        fields = encoder.settings.model_dump(include=_RECORDED) | self._named
        fields["storage_named"] = self._named_storage is not None
        return Settings.model_validate(fields).updated()

    def _model_arguments(self) -> dict[str, object]:
        """What the `model` argument decides. A bare name leaves the windows to the table."""
        if self._named_encoder is None:
            return {}
        names = {"model"} if self._is_bare_name else _RECORDED
        return self._named_encoder.settings.model_dump(include=names)

    def _with_dimension(self, settings: Settings, dimension: int, *, from_model: bool) -> Settings:
        """Settle the dimension, and with it the storage if nobody has named one."""
        if settings.dimension is not None:
            return settings
        if settings.storage_named or self._named_storage:
            return settings.updated(dimension=dimension, storage_named=True)
        is_wide = from_model and dimension >= WIDE_DIMENSION
        storage = WIDE_STORAGE if is_wide else DEFAULT_STORAGE
        return settings.updated(dimension=dimension, storage=storage)

    def _is_renamed_model(self, settings: Settings) -> bool:
        """Whether the `model` argument is the table's model under another name or folder."""
        if settings.revision is None:  # No text was encoded, so there are no weights to compare.
            return False
        encoder = self.unchecked_encoder(settings)
        try:
            if settings.model_digest is None and encoder.revision == settings.revision:
                return True
            digest = encoder.model_digest
        except ModelError:
            return False
        return digest == self._recorded_digest(settings)

    def _has_same_weights(self, encoder: TokenEncoder, settings: Settings) -> bool:
        if encoder.revision == settings.revision:
            return True
        return encoder.model_digest == self._recorded_digest(settings)

    def _recorded_digest(self, settings: Settings) -> str | None:
        """The digest of the table's model, which an older table does not record."""
        if settings.model_digest is not None:
            return settings.model_digest
        if is_folder(settings.model):
            return settings.revision  # It is a hash of the weights.
        try:
            # Only files are read, so no code of the model's runs.
            original = self._make_encoder(
                settings.model, revision=settings.revision, trust_remote_code=True
            )
            return original.model_digest
        except ModelError:
            return None


def _is_usable(encoder: TokenEncoder) -> bool:
    """Whether a model exists and was trained for retrieval. No weights are downloaded for this."""
    if encoder.settings.model in {DEFAULT_MODEL, *ALIASES.values()}:
        return True
    try:
        return bool(encoder.revision)
    except ModelError:
        return False
