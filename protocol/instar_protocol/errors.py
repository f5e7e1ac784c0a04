"""The exceptions that all of Instar shares."""


class InstarError(Exception):
    """A failure whose message tells the user all they need, so it is shown without a traceback."""


class MalformedMessage(InstarError):
    """Bytes that are not a message which this version can read."""


class OutOfMemory(InstarError):
    """One process had no memory left for a step that its peers may be in the middle of."""


def describe(error: BaseException) -> str:
    """Returns a phrase for any exception, even one whose own text is empty."""
    if isinstance(error, InstarError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
