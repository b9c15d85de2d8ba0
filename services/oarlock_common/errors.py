"""Oarlock's errors, sorted by what the caller does next."""


class OarlockError(Exception):
    """The work failed. The message is written for the user, who sees no traceback."""

    exit_status = 1


class InputError(OarlockError):
    """A setting or a file is wrong. Trying again will not help until the user fixes it."""

    exit_status = 2


class RefusedError(OarlockError):
    """The service is in no state to take this call, and changed nothing."""


class UnavailableError(OarlockError):
    """The service could not be reached, or its engine has died."""


class DeadlineError(UnavailableError):
    """The service took the call, or may have, and made no progress with it."""


class OutOfMemoryError(OarlockError):
    """The work ran out of memory. A smaller piece of it might fit."""


class DeniedError(InputError):
    """The caller's credential is missing, wrong, or not enough for this call."""


class SupersededError(OarlockError):
    """The weights asked for have been replaced by newer ones."""


class DamagedError(OarlockError):
    """A stored file is corrupt: it is not as it was written."""


class VerificationError(OarlockError):
    """A replica does not hold the learner's weights, or does not compute with them what the learner does."""


def first_cause(error: BaseException) -> BaseException:
    """Unwraps the groups that task groups raise."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> str:
    """Returns an error's message for the user: Oarlock's errors as written, any other with its type."""
    error = first_cause(error)
    return str(error) if isinstance(error, OarlockError) else f"{type(error).__name__}: {error}"
