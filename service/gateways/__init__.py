"""Routes by which a gateway asks for a verdict, and fetches the reply itself."""

from service.gateways import litellm, moderations

ROUTERS = litellm.router, moderations.router
PATHS = litellm.PATH, moderations.PATH
