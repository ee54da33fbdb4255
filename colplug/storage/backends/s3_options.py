"""An `s3://` address and its `storage_options`, in the form that LanceDB and obstore both take.

Left to themselves, the two look for keys and a region in different sources, and last at the cloud's
metadata address. So both are settled here, and neither has to look.
"""

import configparser
import datetime
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from colplug.errors import StorageError

_ID = "aws_access_key_id"
_SECRET = "aws_secret_access_key"
_TOKEN = "aws_session_token"
_KEYS = _ID, _SECRET, _TOKEN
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
    """The options under one spelling each, with the keys, region and endpoint filled in."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not a {type(given).__name__}.")
    options = _RETRIES | dict(
        _normalized(*item) for item in (given or {}).items() if item[1] is not None
    )
    env = {name.lower(): value for name, value in os.environ.items() if value}
    profile = _profile()
    region = env.get("aws_region") or env.get("aws_default_region") or profile.get("region")
    if "AWS_PROFILE" in os.environ and not region:
        # LanceDB then asks the metadata address for the profile's region, whatever the options
        # say. Only the environment can stop it.
        os.environ["AWS_REGION"] = _REGION
    options.setdefault("aws_region", options.pop("aws_default_region", region or _REGION))
    names = "aws_endpoint_url_s3", "aws_endpoint_url", "aws_endpoint"
    endpoints = [options.get("aws_endpoint"), *map(env.get, names), profile.get("endpoint_url")]
    if endpoint := next(filter(None, endpoints), None):
        if not re.fullmatch(r"https?://[^@?\s]+", endpoint):
            raise ValueError("The endpoint must be an http:// or https:// address, with no keys.")
        options |= dict.fromkeys(["aws_endpoint", "aws_endpoint_url_s3"], endpoint.rstrip("/"))
        options.setdefault("allow_http", str(endpoint.startswith("http:")).lower())
    return _with_keys(options, env, profile)


def _with_keys(
    options: dict[str, str], env: Mapping[str, str], profile: Mapping[str, str]
) -> dict[str, str]:
    """The options, with the keys of the first of these three sources that has them."""
    if options.get("aws_skip_signature") == "true":
        # Dummy keys stop both clients from asking the instance metadata service.
        return options | dict.fromkeys([_ID, _SECRET], "unsigned")
    if options.get("machine_role") == "true":
        return options
    for source in (options, env, profile):
        if source.get(_ID) and source.get(_SECRET):
            # Both clients would otherwise send the environment's token along with other keys.
            blank = {_TOKEN: ""} if _TOKEN in env else {}
            return options | blank | {key: source[key] for key in _KEYS if key in source}
        if source is options and options.keys() & _KEYS:
            raise ValueError("storage_options needs both access_key_id and secret_access_key.")
    raise StorageError(
        "There are no credentials for S3. Put access_key_id and secret_access_key in "
        "storage_options, set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or keep them in an AWS "
        "profile. For the role of this machine or container pass machine_role='true' in "
        "storage_options, and for a public bucket skip_signature='true'."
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


def _profile() -> dict[str, str]:
    """The current profile of the AWS command line's two files."""
    name = os.environ.get("AWS_PROFILE", "default")
    found: dict[str, str] = {}
    for variable, default, section in (
        ("AWS_CONFIG_FILE", "config", name if name == "default" else f"profile {name}"),
        ("AWS_SHARED_CREDENTIALS_FILE", "credentials", name),
    ):
        path = Path(os.environ.get(variable, f"~/.aws/{default}")).expanduser()
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read(path, encoding="utf-8")
        except configparser.Error, UnicodeError:  # Its message quotes the line.
            raise StorageError(f"{path} is not a valid AWS settings file.") from None
        found |= parser[section] if parser.has_section(section) else {}
    return found


def client_arguments(options: Mapping[str, str]) -> dict[str, Any]:
    """Complete options, as the arguments of obstore's `S3Store`."""
    ours = {key: value for key, value in options.items() if not _NOT_OBSTORE.fullmatch(key)}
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
