"""An `s3://` address and its `storage_options`, in the form that LanceDB and obstore both take.

Left to themselves, the two look for a region and an endpoint in different sources. So both are
settled here.
"""

import datetime
import os
import re
from collections.abc import Mapping
from typing import Any

import botocore.exceptions
import botocore.session
from botocore.configprovider import ConfiguredEndpointProvider

from colplug.errors import StorageError
from colplug.storage.backends.s3_credentials import ID, KEY_OPTIONS, SECRET

_ALIASES = {"endpoint_url": "endpoint", "endpoint_url_s3": "endpoint", "token": "session_token"}
_CLIENT = re.compile(r"allow_\w+|\w*timeout|http[12]_\w+|pool_\w+|proxy_\w+|user_agent")
_NOT_OBSTORE = re.compile(r"client_\w+|download_retry_count|lance_\w+|machine_role")
_REGION = "us-east-1"
_RETRIES = {"client_max_retries": "5", "client_retry_timeout": "20"}  # Not the usual 3 minutes.


def split_address(uri: str) -> tuple[str, str]:
    """The bucket and the prefix. A refused address is not repeated, as it may hold a secret."""
    scheme, _, rest = uri.partition("://")
    if scheme.lower() != "s3":
        raise ValueError(
            f"{scheme}:// addresses are not supported. Use a folder, or s3:// with an endpoint in "
            "storage_options for any store that speaks S3."
        )
    if re.search(r"^[^/]*[:@]|[?#]", rest):
        raise ValueError(
            "An s3:// address is just s3://bucket/prefix. Pass keys and the endpoint in "
            "storage_options."
        )
    bucket, _, prefix = rest.rstrip("/").partition("/")
    parts = prefix.split("/") if prefix else []
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII) or not all(
        re.fullmatch(r"[\w.=+@:, -]+", part) and part.strip(".") for part in parts
    ):
        raise ValueError(
            "An s3:// address needs a bucket, and a prefix of letters, digits, spaces and "
            "_.=+@:,- between single slashes."
        )
    if bucket.endswith("--x-s3"):
        raise ValueError("S3 Express buckets are not supported: they do not list in order.")
    return bucket, prefix


def complete_options(given: Mapping[str, str] | None) -> dict[str, str]:
    """The options under one spelling each, with the region and the endpoint filled in."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not a {type(given).__name__}.")
    options = _RETRIES | dict(
        _normalized(*item) for item in (given or {}).items() if item[1] is not None
    )
    if options.keys() & KEY_OPTIONS and not (options.get(ID) and options.get(SECRET)):
        raise ValueError("storage_options needs both access_key_id and secret_access_key.")

    region, endpoint = _configured_place()
    if not region and options.get("machine_role") != "true":
        _refuse_a_profile_without_a_region()
    options.setdefault("aws_region", options.pop("aws_default_region", region or _REGION))
    if endpoint := options.get("aws_endpoint") or endpoint:
        if not re.fullmatch(r"https?://[^@?\s]+", endpoint):
            raise ValueError("The endpoint must be an http:// or https:// address, with no keys.")
        options |= dict.fromkeys(["aws_endpoint", "aws_endpoint_url_s3"], endpoint.rstrip("/"))
        options.setdefault("allow_http", str(endpoint.startswith("http:")).lower())
    return options


def _configured_place() -> tuple[str | None, str | None]:
    """The region and the endpoint that the environment or the current AWS profile gives."""
    settings = _aws_settings()
    name = os.getenv("AWS_PROFILE") or "default"
    profile = settings["profiles"].get(name, {})
    region = os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION") or profile.get("region")
    endpoint = ConfiguredEndpointProvider(settings, profile, "s3").provide()
    return region, endpoint or os.getenv("AWS_ENDPOINT")  # LanceDB and obstore read that one.


def _aws_settings() -> Any:
    """The content of the AWS command line's two files."""
    try:
        return botocore.session.Session().full_config
    except botocore.exceptions.ConfigParseError as error:
        message = str(error)
    raise StorageError(message)  # Out here it has no context, which would quote a line of the file.


def _refuse_a_profile_without_a_region() -> None:
    """LanceDB would ask the metadata address for its region, whatever the options say."""
    may_ask = os.getenv("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
    if "AWS_PROFILE" in os.environ and may_ask:
        raise StorageError(
            f"AWS_PROFILE names {os.environ['AWS_PROFILE']!r}, which has no region, so LanceDB "
            "would ask the cloud's metadata address for one. Set AWS_REGION, or give the profile "
            "a region."
        )


def _normalized(key: str, value: object) -> tuple[str, str]:
    """One option, under the spelling that both clients take."""
    if not isinstance(value, str | int):
        raise TypeError(f"storage_options[{key!r}] must be a string, not a {type(value).__name__}.")
    key = key.lower().removeprefix("aws_")
    if not (_CLIENT.fullmatch(key) or _NOT_OBSTORE.fullmatch(key)):
        key = f"aws_{_ALIASES.get(key, key)}"
    text = str(value).strip()
    if not text.isprintable() and key != "proxy_ca_certificate":
        raise ValueError(f"storage_options[{key!r}] holds a control character.")
    return key, text.lower() if text.lower() in ("true", "false") else text


def client_arguments(options: Mapping[str, str]) -> dict[str, Any]:
    """Complete options, as the arguments of obstore's `S3Store`, but for the keys."""
    names = [key for key in options if key not in KEY_OPTIONS and not _NOT_OBSTORE.fullmatch(key)]
    ours = {key: options[key] for key in names}
    client: Any = {key: value for key, value in ours.items() if _CLIENT.fullmatch(key)}
    config: Any = {key: value for key, value in ours.items() if key not in client}
    retries: Any = {
        "max_retries": int(options["client_max_retries"]),
        "retry_timeout": datetime.timedelta(seconds=int(options["client_retry_timeout"])),
        "backoff": {
            "init_backoff": datetime.timedelta(seconds=0.1),
            "max_backoff": datetime.timedelta(seconds=5),
            "base": 2,
        },
    }
    return {"config": config, "client_options": client, "retry_config": retries}
