"""Errors meant for the operator: shown as a message that names cause and remedy, with no traceback."""


class SparkfleetError(Exception):
    """A check or a step failed. Commands exit with 1."""


class InputError(SparkfleetError, ValueError):
    """The call or its input is wrong. Commands exit with 2."""
