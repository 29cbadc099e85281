"""manage.py lookaside_templates"""

import json
from argparse import ArgumentParser
from typing import Any

from django.apps import apps
from django.core.management.base import BaseCommand
from django.db import DEFAULT_DB_ALIAS, connections, router

from ...tables import tables


class Command(BaseCommand):
    help = "Prints the templates that delete the tags of this project's models, as flags."
    requires_system_checks = []

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--toml", action="store_true", help="Print a router's [invalidate].")
        parser.add_argument(
            "--no-foreign-keys",
            action="store_true",
            help="Leave out the tags of foreign keys, for which PostgreSQL must log whole rows.",
        )
        parser.add_argument("--database", default=DEFAULT_DB_ALIAS, choices=tuple(connections))

    def handle(self, *_: Any, **options: Any) -> None:
        alias = options["database"]
        names = {
            model._meta.db_table
            for model in apps.get_models(include_auto_created=True)
            if model._meta.managed and not model._meta.proxy
            if router.allow_migrate_model(alias, model)
        }
        known = tables(connections[alias].vendor)
        if options["toml"]:
            self.stdout.write("[invalidate]")
        for name in sorted(names):
            if (table := known.get(name)) is None:
                self.stderr.write(f"{name!r} is left out, since its name is not a plain word.")
                continue
            columns = [
                column
                for column in table.key_types
                if column == table.primary_key or not options["no_foreign_keys"]
            ]
            keys = [table.key_template(column) for column in (None, *columns)]
            if options["toml"]:
                self.stdout.write(f"{name} = {json.dumps(keys)}")
            else:
                self.stdout.write("\n".join(f"--invalidate={name}={key}" for key in keys))
