"""The keys that sign requests to S3. botocore finds them, and renews those that expire.

Left to themselves, LanceDB and obstore look for keys in different sources, and last at the cloud's
metadata address. So both are handed these, and neither has to look.
"""

import collections
import contextvars
import dataclasses
import logging
import math
import os
import time
from collections.abc import Mapping
from typing import Any

import botocore.credentials
import botocore.session

from colplug.errors import StorageError

ID = "aws_access_key_id"
SECRET = "aws_secret_access_key"
TOKEN = "aws_session_token"
KEY_OPTIONS = ID, SECRET, TOKEN

_METADATA_PROVIDERS = "container-role", "iam-role"
_RECHECK = 30.0  # Seconds for which keys that expire are used before botocore is asked again.
_RECHECK_NEAR_EXPIRY = 0.5
_REMEMBERED = 4  # Sets of keys. A request that was signed with an older one can still fail.
_QUOTING_LOGGERS = "auth", "credentials", "endpoint", "parsers", "utils"

# At the DEBUG level, botocore logs whole requests and answers, with the secrets in them.
_is_fetching = contextvars.ContextVar("is_fetching", default=False)
for _name in _QUOTING_LOGGERS:
    logging.getLogger(f"botocore.{_name}").addFilter(
        lambda record: record.levelno > logging.DEBUG or not _is_fetching.get()
    )


@dataclasses.dataclass(frozen=True, repr=False)
class Keys:
    """One set of keys. It has no repr."""

    id: str
    secret: str
    token: str | None = None
    use_until: float = math.inf  # By `time.time()`. After that, ask for keys again.

    def options(self) -> dict[str, str]:
        """The keys as storage options."""
        values = self.id, self.secret, self.token
        return {name: value for name, value in zip(KEY_OPTIONS, values, strict=True) if value}


class Credentials:
    """The keys in some complete storage options, or else those of the AWS credential chain.

    LanceDB and obstore call this from threads of their own, for a thread that waits for them. So it
    takes no `Lock`, which would make it wait for a fork that in turn waits for that thread.
    """

    def __init__(self, options: Mapping[str, str]) -> None:
        self._options = options
        self._sources: dict[int, Any] = {}  # By process: a fork must not share connections.
        self._recent: collections.deque[Keys] = collections.deque(maxlen=_REMEMBERED)
        if options.get("aws_skip_signature") == "true":
            self._recent.append(Keys("unsigned", "unsigned"))  # These stop the clients' search.
        elif ID in options:
            self._recent.append(Keys(options[ID], options[SECRET], options.get(TOKEN)))

    def __reduce__(self) -> Any:
        raise TypeError("Credentials cannot be pickled. Open the collection in each process.")

    def current(self) -> Keys:
        """The keys to sign with now."""
        if self._recent and time.time() < self._recent[-1].use_until:
            return self._recent[-1]
        with _is_fetching.set(True):
            keys = self._fetch()
        self._recent.append(keys)
        return keys

    def secrets(self) -> list[str]:
        """What no message may show."""
        return [value for keys in self._recent.copy() for value in keys.options().values()]

    def _fetch(self) -> Keys:
        process = os.getpid()
        if process not in self._sources:
            self._sources[process] = _find_source(self._options)
        source = self._sources[process]
        found = source.get_frozen_credentials()
        keys = Keys(found.access_key, found.secret_key, found.token)
        can_renew = isinstance(source, botocore.credentials.RefreshableCredentials)
        if not can_renew or source.method == "env":
            return keys
        term = _RECHECK_NEAR_EXPIRY if source.refresh_needed(2 * _RECHECK) else _RECHECK
        return dataclasses.replace(keys, use_until=time.time() + term)


def _find_source(options: Mapping[str, str]) -> Any:
    """botocore's credentials, from the first source in its chain that has any."""
    session = botocore.session.Session()
    session.set_config_variable("defaults_mode", "standard")  # "auto" asks the metadata address.
    chain = botocore.credentials.create_credential_resolver(
        session, region_name=options["aws_region"]
    )
    if options.get("machine_role") != "true":
        for provider in _METADATA_PROVIDERS:
            chain.remove(provider)
    source = chain.load_credentials()
    if source is None:
        raise StorageError(
            "There are no credentials for S3. Put access_key_id and secret_access_key in "
            "storage_options, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or set up an AWS "
            "profile. For the role of this machine or container pass machine_role='true' in "
            "storage_options, and for a public bucket skip_signature='true'."
        )
    return source
