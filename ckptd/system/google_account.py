"""Google's credential files for workload identity federation, which obstore cannot read."""

import json
import os
from pathlib import Path
from typing import Any

from ckptd.system import optional
from ckptd.types.errors import CkptdError
from ckptd.types.text import shorten

_TYPES = ("external_account", "external_account_authorized_user")
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"  # impersonation takes no narrower one
_COME_FIRST = (
    *("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "GOOGLE_SERVICE_ACCOUNT_KEY"),
    "GOOGLE_BEARER_TOKEN",
)


def store_options() -> dict[str, Any]:
    """Return google-auth's provider if the default credentials are of such a type, else nothing."""
    if any(map(os.environ.get, _COME_FIRST)) or os.environ.get("GOOGLE_SKIP_SIGNATURE") == "true":
        return {}
    usual = os.path.expanduser("~/.config/gcloud/application_default_credentials.json")
    path = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") or usual
    try:
        info = dict(json.loads(Path(path).read_bytes()))
    except (OSError, ValueError, TypeError):  # obstore says what is wrong
        return {}
    if info.get("type") not in _TYPES:
        return {}
    if optional.lacking("google.auth.transport.requests", "obstore.auth.google"):
        raise CkptdError(f"The credentials in {path} need `pip install 'ckptd[gcs]'`.")
    import google.auth
    from google.auth.credentials import with_scopes_if_required
    from obstore.auth.google import GoogleCredentialProvider

    try:
        # Not `google.auth.default`, which may probe the metadata server. And the scope comes
        # afterwards, or loading would ask the Resource Manager for a project that is of no use.
        found = google.auth.load_credentials_from_dict(info)[0]  # type: ignore[no-untyped-call]
        scoped = with_scopes_if_required(found, [_SCOPE])  # type: ignore[no-untyped-call]
        provider = GoogleCredentialProvider(scoped)
        provider()  # so that a refusal is reported in Google's own words
    except (google.auth.exceptions.GoogleAuthError, ValueError, TypeError, LookupError) as error:
        why = shorten(str(error.args[0] if error.args else error), 400)
        raise CkptdError(f"Cannot use the credentials in {path}: {why}") from None
    return {"credential_provider": provider}
