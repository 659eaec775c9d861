"""Why an operator's request was not carried out."""

from service.errors import BadRequestError


def not_found(what: str) -> BadRequestError:
    return BadRequestError(f"There is no such {what}, or it has expired.", "not_found", 404)


def conflict(message: str) -> BadRequestError:
    """Things are not as the operator took them to be."""
    return BadRequestError(message, "conflict", 409)


def out_of_date(what_happened: str) -> BadRequestError:
    return conflict(f"{what_happened} since you looked. Nothing was changed.")
