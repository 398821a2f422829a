"""Find the provider's error in a reply of status 200 that the SDK's Responses model choked on."""

from traceback import walk_tb

from agents import ModelBehaviorError
from openai.types.responses import Response

from coordinator.dialects.encoding import plain


class ErrorInResponse(ModelBehaviorError):
    """The SDK's Chat model raises its base class for such a reply."""

    def __init__(self, body: object) -> None:
        super().__init__(f"The response holds only an error: {body}")
        self.body = body


def error_behind(error: Exception) -> ErrorInResponse | None:
    """The model fails on the missing `output`, and the response is then only in its frame.

    To see it sooner, we would have to stand in for the user's model or client.
    """
    if not isinstance(error, TypeError | ValueError):
        return None
    for frame, _ in walk_tb(error.__traceback__):
        response = frame.f_locals.get("response")
        if isinstance(response, Response) and response.error and not response.output:
            return ErrorInResponse(plain(response.error))
    return None
