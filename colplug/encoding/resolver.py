"""Holds a user's arguments against what a table records, and finds the table's encoder."""

import functools
from pathlib import Path

from colplug.encoding.encoder import DEFAULT_MODEL, Encoder
from colplug.errors import IncompatibleTableError, ModelError
from colplug.settings import Settings, Storage

Model = str | Path | Encoder


class SettingsResolver:
    def __init__(
        self, model: Model | None, storage: Storage | None, pool_factor: float | None
    ) -> None:
        if not isinstance(model, Model | None):
            raise TypeError(
                "model must be a ColBERT checkpoint's name, its folder or a colplug Encoder, "
                f"not a {type(model).__name__}."
            )
        self._ready = isinstance(model, Encoder)
        self._given = model if isinstance(model, Encoder | None) else Encoder(model)
        given = {"storage": storage, "pool_factor": pool_factor}
        self._wanted: dict[str, object] = {k: v for k, v in given.items() if v is not None}
        self._encoders = functools.lru_cache(2)(Encoder)
        self.new_settings()  # Bad values are refused before any table is touched.

    def new_settings(self) -> Settings:
        encoder = (self._given or Encoder(DEFAULT_MODEL)).settings
        if (folder := Path(encoder.model)).is_absolute() and not folder.is_dir():
            encoder = Encoder(DEFAULT_MODEL).settings  # A slip must not bind those who come next.
        recorded = encoder.model_dump(include={"model", "window", "overlap"})
        return Settings.model_validate(recorded | self._wanted)

    def effective_settings(self, settings: Settings) -> Settings:
        """The record as our first write would leave it. Until one, any writer may name a model."""
        if settings.dimension is not None or settings.revision is not None:
            return settings
        return settings.model_copy(update=self._of_model())

    def _of_model(self) -> dict[str, object]:
        """What the `model` argument decides. A bare name leaves the windows to the table."""
        names = {"model", "window", "overlap"} if self._ready else {"model"}
        return self._given.settings.model_dump(include=names) if self._given else {}

    def check_compatible(self, settings: Settings) -> None:
        """Refuse a table whose record contradicts an argument."""
        settings, wanted = self.effective_settings(settings), self._wanted | self._of_model()
        if self._given and _is_moved(self._given, settings):
            del wanted["model"]
        for name, value in wanted.items():
            if value != getattr(settings, name):
                remedy = "Leave the argument out, or use copy() to a new place to change it."
                if settings.dimension is None:
                    remedy = "It has never held a passage, so Collection(uri, name).drop() is safe."
                raise IncompatibleTableError(
                    f"This collection was made with {name}={getattr(settings, name)!r}, not "
                    f"{value!r}. {remedy}"
                )

    def unchecked_encoder(self, settings: Settings) -> Encoder:
        if self._given and self._ready:
            return self._given
        model = self._given.settings.model if self._given else settings.model
        return self._encoders(
            model, revision=settings.revision, window=settings.window, overlap=settings.overlap
        )

    def encoder(self, settings: Settings) -> Encoder:
        """The encoder whose vectors belong in the table. This loads the model."""
        encoder = self.unchecked_encoder(settings)
        try:
            revision, dimension = encoder.revision, encoder.dimension
        except ModelError as error:
            if self._given or settings.dimension is not None:
                raise
            raise ModelError(
                f"{error} This collection has never held a passage, so you can open it with "
                "another model=."
            ) from error
        if settings.revision not in (None, revision):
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


def _is_moved(given: Encoder, settings: Settings) -> bool:
    """Whether this is the table's model in another folder. Its weights identify it."""
    folder = given.settings.model
    elsewhere = folder != settings.model and Path(folder).is_absolute()
    return elsewhere and given.revision == settings.revision
