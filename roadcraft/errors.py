"""The exception for errors that commands report in one line."""


class UserError(Exception):
    """An error that the user can correct. Commands print its message without a traceback."""
