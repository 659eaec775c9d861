"""The language of a row: as given, or else model-labelled."""

from collections.abc import Iterable

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from persist3.rows import Row

ENGLISH, UNKNOWN = "en", "und"
_CONFIDENCE = 0.5
_CHARACTERS = 500


def languages(rows: Iterable[Row]) -> list[str]:
    model = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)

    def label(row: Row) -> str:
        text = " ".join(m.text for m in row.conversation.messages if m.role == "user")
        language, confidence = model.classify(text[:_CHARACTERS])
        return str(language) if confidence >= _CONFIDENCE else UNKNOWN

    # "en-GB" and "EN" are English too.
    return [row.language.lower().replace("_", "-").split("-")[0] or label(row) for row in rows]
