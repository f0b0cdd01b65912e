"""Errors, split by who can fix them."""


class UserError(Exception):
    """A setting, an argument or a service is wrong. The command prints the message and fails."""


class BadRecord(Exception):
    """A record cannot be processed. It is set aside with its cause and blocks nothing."""


class TooNew(UserError):
    """Stored data has a later format than this release reads. It waits for an upgrade."""
