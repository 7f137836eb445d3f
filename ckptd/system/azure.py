"""The variables of Azure's own tools that obstore does not read, such as connection strings."""

import base64
import os
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ckptd.types.errors import CkptdError

CONNECTION_STRING = "AZURE_STORAGE_CONNECTION_STRING"
_OBSTORE_KEYS = {f"AZURE_STORAGE_{kind}_KEY" for kind in ("ACCOUNT", "ACCESS", "MASTER")}
_OBSTORE_ENDPOINTS = {"AZURE_ENDPOINT", "AZURE_STORAGE_ENDPOINT"}


def store_options() -> dict[str, Any]:
    """A connection string comes first, as for `az`.

    Nothing here applies if obstore's own AZURE_STORAGE_ACCOUNT_NAME names another account.
    """
    given = {name: value for name, value in os.environ.items() if value}
    named = given.get("AZURE_STORAGE_ACCOUNT_NAME")
    if text := given.get(CONNECTION_STRING):
        options = _of_connection_string(text)
        if named in (None, options["account_name"]):
            return options
    account = given.get("AZURE_STORAGE_ACCOUNT", named)
    if account is None or named not in (None, account):
        return {}
    options = {"account_name": account}
    if (key := given.get("AZURE_STORAGE_KEY")) and not given.keys() & _OBSTORE_KEYS:
        options["account_key"] = _checked(key, "AZURE_STORAGE_KEY")
    endpoint = given.get("AZURE_STORAGE_SERVICE_ENDPOINT")
    if endpoint and not given.keys() & _OBSTORE_ENDPOINTS:
        options["endpoint"] = endpoint
    return options


def _of_connection_string(text: str) -> dict[str, Any]:
    """No error shows any of the text, which holds a secret."""
    pairs = [part.partition("=") for part in text.split(";") if part.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise CkptdError(f"{CONNECTION_STRING} is not like Name=value;Name=value.")
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    if fields.get("usedevelopmentstorage", "").lower() == "true":
        return {"account_name": "devstoreaccount1", "use_emulator": True}
    account, endpoint = fields.get("accountname"), fields.get("blobendpoint")
    if not (account or endpoint):
        raise CkptdError(f"{CONNECTION_STRING} has neither AccountName nor BlobEndpoint.")
    if not endpoint:
        scheme = fields.get("defaultendpointsprotocol", "https").lower()
        endpoint = f"{scheme}://{account}.blob.{fields.get('endpointsuffix', 'core.windows.net')}"
    options: dict[str, Any] = {"endpoint": endpoint}
    options["account_name"] = account or (urlsplit(endpoint).hostname or "").partition(".")[0]
    credential: dict[str, Any]
    if key := fields.get("accountkey"):
        if not account:
            raise CkptdError(f"{CONNECTION_STRING} has an AccountKey, but no AccountName.")
        credential = {"access_key": _checked(key, f"The AccountKey in {CONNECTION_STRING}")}
    elif signature := fields.get("sharedaccesssignature"):
        credential = {"sas_token": parse_qsl(signature.lstrip("?").replace("+", "%2B"))}
    else:  # then obstore looks for an identity, as with no string
        return options
    # As a provider, so that it goes before any credential in obstore's own variables.
    return options | {"credential_provider": lambda: credential | {"expires_at": None}}


def _checked(key: str, source: str) -> str:
    try:
        base64.b64decode(key, validate=True)
    except ValueError:
        raise CkptdError(f"{source} is not in base64.") from None
    return key
