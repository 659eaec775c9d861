"""The language of a row: as given, or else model-labelled."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from persist3.data.rows import Row

ENGLISH = "en"
# Short English prompts often come out as something else, but leave English more chance than this.
_NOT_ENGLISH = 0.005
_CHARACTERS = 500


def languages(rows: Iterable[Row]) -> list[str]:
    def label(row: Row) -> str:
        text = " ".join(m.text for m in row.conversation.messages if m.role == "user")
        ranked = _model().rank(text[:_CHARACTERS])
        return str(ranked[0][0]) if dict(ranked)[ENGLISH] < _NOT_ENGLISH else ENGLISH

    # "en-GB" and "EN" are English too.
    return [row.language.lower().replace("_", "-").split("-")[0] or label(row) for row in rows]


@cache
def _model() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
