"""Stands in, on loopback, for every AWS service that issues keys which expire."""

import datetime
import hashlib
import itertools
import json
import sys
import time
import urllib.parse

from botocore.credentials import SSOProvider
from botocore.tokens import SSOTokenProvider

from colplug.storage.backends import s3_credentials
from tests import s3

ROLE = "arn:aws:iam::123456789012:role/search"
PROOF = "hush-proof-of-identity"  # The token of single sign-on, of web identity and of a pod.
SOURCES = "assumed role", "web identity", "single sign-on", "process", "container", "instance"
EXPIRED = 400, b"<Error><Code>ExpiredToken</Code><Message>It has expired.</Message></Error>"
LIFETIME = datetime.timedelta(seconds=50)  # So near its end that each new key is due for renewal.
FETCH = "import sys, urllib.request as web; print(web.urlopen(sys.argv[1]).read().decode())"


class Issuer(s3.Gateway):
    """Each request gets new keys. `check` is a gateway's `before` that accepts only live ones."""

    def __init__(self):
        super().__init__(None)
        self.before, self.address = self._answer, self.options["endpoint"]
        self.lifetime, self.live, self.signers = LIFETIME, {}, set()
        self.expired = False
        self._numbers = itertools.count()

    def check(self, request):
        signer = request.headers["Authorization"].partition("=")[2].partition("/")[0]
        self.signers.add(signer)
        is_live = self.live.get(signer, "unknown") == request.headers["X-Amz-Security-Token"]
        return None if is_live else EXPIRED

    def expire(self):
        """End the life of all keys so far, once the clients have had reason to let go of them."""
        self.expired, old = True, list(self.live)
        time.sleep(2 * s3_credentials._RECHECK_NEAR_EXPIRY)
        for key in old:
            self.live.pop(key, None)

    def expire_after_an_upload(self, request):
        """A gateway's `after`: the keys expire once, between a data file and its commit."""
        if not self.expired and request.command == "PUT" and "/data/" in request.path:
            self.expire()

    def _answer(self, request):
        if request.path in ("/latest/api/token", "/latest/meta-data/iam/security-credentials/"):
            return 200, b"search"
        number = next(self._numbers)
        key, secret, token = f"ASIAHUSH{number}", f"hush-secret-{number}", f"hush-token-{number}"
        self.live[key] = token
        end = datetime.datetime.now(datetime.UTC) + self.lifetime
        if request.path.startswith("/federation/credentials"):
            assert request.headers["x-amz-sso_bearer_token"] == PROOF
            keys = {"accessKeyId": key, "secretAccessKey": secret, "sessionToken": token}
            keys["expiration"] = int(end.timestamp() * 1000)
            return 200, json.dumps({"roleCredentials": keys}).encode()
        keys = {"AccessKeyId": key, "SecretAccessKey": secret, "SessionToken": token}
        keys["Expiration"] = end.strftime("%Y-%m-%dT%H:%M:%SZ")
        if request.command == "GET":
            return 200, json.dumps(keys | {"Version": 1, "Token": token}).encode()
        form = dict(urllib.parse.parse_qsl(request.body.decode()))
        assert form["RoleArn"] == ROLE
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
        result = f"{form['Action']}Result"
        return 200, f"<R><{result}><Credentials>{fields}</Credentials></{result}></R>".encode()

    def process_profile(self):
        """The line of a profile whose keys come from a program."""
        return f"credential_process = '{sys.executable}' -I -c '{FETCH}' {self.address}/keys"

    def set_up(self, source, folder, patch):
        """Make `source` this machine's way to get keys. Returns the storage options it needs."""
        patch.setenv("AWS_ENDPOINT_URL", self.address)
        (proof := folder / "proof").write_text(PROOF)
        profile = ""
        if source == "assumed role":
            keys = "".join(f"aws_{name} = {value}\n" for name, value in s3.KEYS.items())
            profile = f"role_arn = {ROLE}\nsource_profile = mine\n[profile mine]\n{keys}"
        elif source == "web identity":
            patch.setenv("AWS_ROLE_ARN", ROLE)
            patch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(proof))
        elif source == "single sign-on":
            profile = "sso_session = work\nsso_account_id = 123456789012\nsso_role_name = search\n"
            profile += f"[sso-session work]\nsso_region = us-east-1\nsso_start_url = {self.address}"
            token = {"accessToken": PROOF, "expiresAt": "2999-01-01T00:00:00Z"}
            (folder / f"{hashlib.sha1(b'work').hexdigest()}.json").write_text(json.dumps(token))
            for provider in (SSOProvider, SSOTokenProvider):
                patch.setattr(provider, "_SSO_TOKEN_CACHE_DIR", str(folder))
        elif source == "process":
            profile = self.process_profile()
        elif source == "container":
            patch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{self.address}/keys")
            patch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(proof))
        else:
            patch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", self.address)
        if profile:
            patch.setenv("AWS_PROFILE", "shop")
            (folder / "config").write_text(f"[profile shop]\nregion = eu-west-1\n{profile}\n")
        return {"machine_role": "true"} if source in ("container", "instance") else {}
