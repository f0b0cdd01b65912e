"""How a request is turned down."""


class Refusal(Exception):
    """It is shown as a page, or as JSON under /api. With `again`, the page offers to sign in."""

    def __init__(self, status: int, title: str, message: str, again: bool = False) -> None:
        super().__init__(message)
        self.status, self.title, self.message, self.again = status, title, message, again


def not_found(what: str) -> Refusal:
    return Refusal(404, "Not found", f"There is no such {what}.")
