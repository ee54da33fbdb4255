"""Each way to store token vectors, described once."""

from typing import Final, NamedTuple

FLOAT16_BITS = 16


class StorageSpec(NamedTuple):
    """What one storage type keeps of each dimension of a vector."""

    bits: int
    """Bits a dimension. In a code, the top bit is the sign and the rest picks a magnitude."""
    magnitudes: tuple[int, ...]
    """The sizes of the levels, in sixteenths of a token's scale. `float16` has none.

    The largest, times the square root of 32, must stay below `tiles.ROW_NORM`.
    """
    deviation: float
    """The standard deviation of the Gaussian that the magnitudes suit, in their own units."""
    byte_means: bool = False
    """Whether a passage's mean takes a byte a dimension, not two. Residuals absorb the error."""

    @property
    def quantized(self) -> bool:
        """Whether vectors are stored as a passage's mean and codes, not as plain values."""
        return self.bits < FLOAT16_BITS

    @property
    def fidelity(self) -> int:
        """Higher for a storage that keeps more of a vector."""
        return self.bits


STORAGE_SPECS: Final = {
    "int1": StorageSpec(bits=1, magnitudes=(16,), deviation=20.0, byte_means=True),
    "int2": StorageSpec(bits=2, magnitudes=(12, 40), deviation=26.5),
    "int4": StorageSpec(bits=4, magnitudes=(2, 6, 10, 15, 20, 26, 33, 44), deviation=16.0),
    "float16": StorageSpec(bits=FLOAT16_BITS, magnitudes=(), deviation=0.0),
}
