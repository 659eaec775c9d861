"""The operator port: health, metrics, the API and the console."""

from service.admin.app import create_admin_app

__all__ = ["create_admin_app"]
