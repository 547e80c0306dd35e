"""The cause of a library's exception, in one line."""

import re


def describe_error(error: BaseException) -> str:
    """Return the HTTP status and the server's message if an HTTP reply caused `error`, and else its first line.

    The first line of a Hub error is often only a request id, and transformers and datasets raise their own
    exceptions from it.

    Args:
        error: Any exception. Its chain of `__cause__` is searched.
    """
    cause: BaseException | None = error
    while cause is not None:
        response = getattr(cause, "response", None)
        if hasattr(response, "reason_phrase"):
            status = f"{response.status_code} {response.reason_phrase}"  # type: ignore[union-attr]
            message = getattr(cause, "server_message", None) or response.headers.get("X-Error-Message", "")  # type: ignore[union-attr]
            retry_advice = re.findall(r"Retry after \d+ seconds", str(cause))
            details = ". ".join(" ".join(part.split()).rstrip(".") for part in (message, *retry_advice) if part)
            return f"{status}: {details}" if details else status
        cause = cause.__cause__
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
