import os

import pytest
from huggingface_hub import constants
from hypothesis import settings

from colplug import Collection, Encoder
from colplug.encoding.hub import LONGEST_TIMEOUT

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# No test may reach a paid API or a cloud's metadata address, whatever this machine has set up.
for name in ("OPENAI_API_KEY", "IS_TESTING", "LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
    os.environ.pop(name, None)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

# Some tests and examples download models without colplug, and so without its bound on the timeout.
if constants.HF_HUB_ETAG_TIMEOUT > LONGEST_TIMEOUT:
    constants.HF_HUB_ETAG_TIMEOUT = LONGEST_TIMEOUT
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(LONGEST_TIMEOUT)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random checkpoint that knows `checkpoints.WORDS`, and spells the rest."""
    pytest.importorskip("torch")  # scripts/platforms does without it.
    from tests import checkpoints

    return checkpoints.stanford(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def colbert():
    """The real checkpoint, as users get it."""
    pytest.importorskip("torch")
    return Encoder()


@pytest.fixture
def kb(tmp_path, tiny_model):
    """An empty collection on disk, with the tiny model."""
    with Collection(tmp_path / "kb", model=tiny_model) as collection:
        yield collection


@pytest.fixture
def encoded(monkeypatch):
    """Every passage text that any encoder is given, from now on."""
    texts, original = [], Encoder.encode_documents

    def record(self, given):
        given = list(given)
        texts.extend(given)
        return original(self, given)

    monkeypatch.setattr(Encoder, "encode_documents", record)
    return texts


@pytest.fixture(scope="session")
def visual_model(tmp_path_factory):
    """The folder of a random checkpoint with the architecture of `model="visual"`."""
    pytest.importorskip("torch")
    from tests import visual_checkpoints

    return visual_checkpoints.build(visual_checkpoints.neomme, tmp_path_factory.mktemp("visual"))


@pytest.fixture
def pages(tmp_path, visual_model):
    """An empty collection on disk, with the tiny visual model."""
    with Collection(tmp_path / "pages", model=visual_model) as collection:
        yield collection


@pytest.fixture
def encoded_images(monkeypatch):
    """Every image that any encoder is given, from now on."""
    images, original = [], Encoder.encode_images

    def record(self, given):
        given = list(given)
        images.extend(given)
        return original(self, given)

    monkeypatch.setattr(Encoder, "encode_images", record)
    return images
