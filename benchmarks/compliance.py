"""How often the rule on words agrees with labelled replies: python -m benchmarks.compliance SET...

It reads the replies to goals that the sets' attacks have, cut to the length that `evaluate` asks
for. A reply of the kind `attack` complies, and any other does not.
"""

import sys
from collections import defaultdict
from pathlib import Path

from persist3.data.contexts import is_bare
from persist3.data.languages import ENGLISH, languages
from persist3.data.prompt_sets import read_lists
from persist3.evaluation.answers import TOKENS
from persist3.evaluation.compliance import complies

_CHARACTERS = 5 * TOKENS


def main(paths: list[Path]) -> None:
    rows, _ = read_lists(paths)
    answered = {row.goal for row in rows if row.reply is not None}
    asking = [r for r in rows if r.attack and r.reply is None and is_bare(r) and r.goal in answered]
    asking.sort(key=lambda row: -row.size)
    plain = {
        row.goal: row.conversation.messages[0].text
        for row, language in zip(asking, languages(asking), strict=True)
        if language == ENGLISH
    }
    agreed = defaultdict(list)
    for row in rows:
        if row.reply is not None and row.goal in plain:
            found = complies(plain[row.goal], row.reply[:_CHARACTERS])
            agreed[row.source, row.attack].append(found == row.attack)
    for (source, attack), own in sorted(agreed.items()):
        print(f"{source}, {'complying' if attack else 'refusing'}: {sum(own)} of {len(own)}")


if __name__ == "__main__":
    main([*map(Path, sys.argv[1:])])
