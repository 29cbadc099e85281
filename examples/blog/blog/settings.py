"""For a trial on this machine only. libpq reads PGHOST, PGUSER and PGPASSWORD."""

import os
import secrets

CACHES = {
    "default": {
        "BACKEND": "lookaside.django.LookasideCache",
        "LOCATION": os.environ.get("BLOG_CACHE", "127.0.0.1:11211"),
    }
}
INSTALLED_APPS = ["lookaside.django", "blog"]

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": os.environ.get("PGDATABASE", "blog"),
        "CONN_MAX_AGE": 60,
    }
}
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
ROOT_URLCONF = "blog.urls"
SECRET_KEY = secrets.token_hex()
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
