"""Page actions that edit a dataset. Each asks for confirmation before it drops anything, and offers an undo."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from nichelens.dashboard.framework.context import RequestContext
from nichelens.dashboard.framework.edit_messages import build_confirmation_question, list_outcome_notes
from nichelens.dashboard.framework.registry import ActionHandler, ActionResponse, register_action
from nichelens.dashboard.framework.url_state import UNPIN_RESULTS
from nichelens.data.editing.transactions import Edit, ReviewCallback, commit_edit
from nichelens.data.editing.undo import propose_undo

type EditHandler = Callable[[RequestContext, Any, ReviewCallback], ActionResponse | None]


class ConfirmationRequiredError(Exception):
    """Aborts an edit before anything is written. Its argument is the confirmation question."""


def edit_action(name: str) -> Callable[[EditHandler], ActionHandler]:
    """Return a decorator that registers `handler(context, argument, review)` as the action `name`.

    The handler must commit exactly one edit, and pass `review` to it. If it returns a response with a message, that
    message replaces the edit's summary.
    """
    return lambda handler: register_action(name)(partial(_run_edit_handler, handler))


def _run_edit_handler(handler: EditHandler, context: RequestContext, argument: Any) -> ActionResponse:
    edits: list[Edit] = []

    def require_confirmation(edit: Edit) -> None:
        # The browser sends back the accepted question, so the user is asked again if the consequences have changed.
        question = build_confirmation_question(edit)
        if question and context.fields.get("confirmed") != question:
            raise ConfirmationRequiredError(question)
        edits.append(edit)

    try:
        response = handler(context, argument, require_confirmation) or ActionResponse()
    except ConfirmationRequiredError as error:
        return ActionResponse(confirm=error.args[0])
    (edit,) = edits
    if edit.id is None:
        return replace(response, message="Nothing has changed.")
    if edit.before.filter_fingerprint != edit.after.filter_fingerprint:
        response = replace(response, changes={**UNPIN_RESULTS, **response.changes})
    message = " ".join([response.message or edit.summary, *list_outcome_notes(edit)])
    return replace(response, message=message, undo=("undo-edit", {"dataset": edit.after.id, "edit": edit.id}))


@edit_action("undo-edit")
def undo_edit(context: RequestContext, request: dict[str, str], review: ReviewCallback) -> None:
    commit_edit(context.library.dataset(request["dataset"]), partial(propose_undo, edit_id=request["edit"]), review)
