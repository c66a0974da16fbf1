"""Passes the file of a `FileUpload` to an action, and decodes it there."""

from base64 import b64decode
from collections.abc import Mapping

from dash import Dash, Input, Output, State

from nichelens.data.runtime.errors import NichelensError


def register_upload_action(app: Dash, upload_id: str, action_name: str) -> None:
    """Run the action with each file of the upload. The upload is then cleared, so that it accepts that file again."""
    script = f"""(contents, name) => {{
        if (contents) nichelens.runAction("{action_name}", {{ contents, name }});
        const input = document.querySelector("#{upload_id} input");
        if (input) input.value = "";
        return null;
    }}"""
    app.clientside_callback(
        script, Output(upload_id, "contents"), Input(upload_id, "contents"), State(upload_id, "filename")
    )


def decode_upload(upload: Mapping[str, str]) -> bytes:
    """Return the content of an action's `upload`, which has a file's `name` and its `contents` as a data URL."""
    try:
        return b64decode(upload["contents"].partition(",")[2])
    except ValueError:
        raise NichelensError(f"The upload of {upload['name']} is incomplete. Choose the file again.") from None
