"""What is checked before a reader opens an Office, OpenDocument or EPUB file."""

import zipfile
from pathlib import Path

from colplug.ingest.text_files import check_size, read_bytes

PASSWORD = "it is protected by a password. Save a copy without one."
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_ENCRYPTED_STREAM = "EncryptedPackage".encode("utf-16-le")  # Office wraps such files in OLE.


def read_archive(path: Path) -> bytes:
    """The file's bytes, unless it is encrypted or would unpack to more than the limit."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(member.file_size for member in archive.infolist()))
    data = read_bytes(path)
    if data.startswith(_OLE_SIGNATURE) and _ENCRYPTED_STREAM in data:
        raise ValueError(f"{path}: {PASSWORD}")
    return data
