"""The policies of the `company` fixture. Each has one key, which is its name."""

import hashlib

from tests.support.upstream import REPLY

_OWN = {
    "trial": "mode = 'shadow'",
    "batch": "mode = 'off'",
    "red": """campaigns = false
        streams.personal_action = 'log'
        guards = { mtk.action = 'flag', probe.action = 'flag' }""",
    "routed": """streams = { personal_action = 'route', route_to = 'invented' }
        guards = { mtk.action = 'flag', probe.action = 'flag' }""",
    "webui": "streams.id_header = 'X-Person'",
    "portal": "streams.id_field = 'account.id'",
    "coder": "streams.personal_keys = true",
    "kids": f"""refusal.message = 'Ask a teacher.'
        guards.secrets.values = ['{REPLY}']""",
}


def digest(key):
    return hashlib.sha256(key.encode()).hexdigest()


CONFIG = "".join(
    f"[policies.{name}]\nkeys = ['{digest(name)}']\n{own}\n" for name, own in _OWN.items()
)
