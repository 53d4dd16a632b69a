"""The exception for user errors, and helpers that describe exceptions."""


class UserError(Exception):
    """An error that the user can fix. Its message names the cause and the fix, and is shown without a traceback."""


def describe_error(error: BaseException) -> str:
    """Return the type of `error` and the first 500 characters of its message."""
    return f"{type(error).__name__}: {str(error).strip()[:500]}"


def list_causes(error: BaseException) -> list[BaseException]:
    """Return `error` and its chained exceptions, outermost first."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    return causes
