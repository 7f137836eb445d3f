"""AWS's shared files: profiles, SSO, roles and credential processes. obstore reads none itself."""

import os
from datetime import timedelta
from typing import Any

from ckptd.types.errors import CkptdError
from ckptd.types.text import shorten

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
_GOOD_FOR = timedelta(minutes=9)  # botocore renews credentials that have under ten minutes left


def applies() -> bool:
    """Whether to use a profile. Keys in the environment come first, as for AWS's own tools."""
    if os.environ.get("AWS_ACCESS_KEY_ID") or os.environ.get("AWS_SKIP_SIGNATURE") == "true":
        return False
    paths = (os.path.expanduser(os.environ.get(name, usual)) for name, usual in _FILES.items())
    return bool(os.environ.get("AWS_PROFILE")) or any(map(os.path.isfile, paths))


def store_options() -> dict[str, Any]:
    """The profile's credentials, and its region and endpoint where no variable gives them."""
    from botocore.exceptions import BotoCoreError, ClientError  # it takes a while to import
    from botocore.session import Session
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = Session()
        profile = session.get_scoped_config()
        if session.get_credentials() is None:
            raise CkptdError("Cannot use the AWS profile: it has no credentials.")
        provider = Boto3CredentialProvider(session, ttl=_GOOD_FOR)
        provider()  # so that an SSO login that has run out is reported in AWS's own words
    except (BotoCoreError, ClientError) as error:
        raise CkptdError(
            f"Cannot use the AWS profile: {shorten(str(error).strip(), 400)}"
        ) from None
    options: dict[str, Any] = {"credential_provider": provider}
    if "region" in profile and not os.environ.keys() & {"AWS_REGION", "AWS_DEFAULT_REGION"}:
        options["region"] = profile["region"]
    if "endpoint_url" in profile and not any(
        name.startswith("AWS_ENDPOINT") for name in os.environ
    ):
        options["endpoint"] = profile["endpoint_url"]
    return options
