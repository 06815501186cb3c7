"""The one exception that users are meant to meet."""


class K3Error(Exception):
    """A fault in the input, the files or the machine. Its message names the cause and the cure."""
