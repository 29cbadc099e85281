"""A blog that caches six kinds of value, with no code that invalidates them.

docs/guides/django.md says how to run it.
"""

import os

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "blog.settings")
    execute_from_command_line()
