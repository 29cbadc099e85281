//! The Python package. Its own tests start their caches and routers, and get a database from here.

use std::process::Command;

use tempfile::TempDir;

use crate::clients::PYTHON;
use crate::harness::database::{Database, Engine, PASSWORD};
use crate::harness::{built, run_tool};

/// An interpreter that finds the package, its tests and the example.
pub fn python() -> Command {
    let mut command = Command::new(PYTHON);
    command.env("PYTHONPATH", "python:python/tests:examples/blog");
    command.env("LOOKASIDE", built("lookaside"));
    command
}

/// With `--nocapture`, this shows the figures that the tests print.
#[track_caller]
fn unittest(command: &mut Command, modules: &str) {
    print!("{}", run_tool(command.args(["-m", "unittest"]).args(modules.split(' '))));
}

#[track_caller]
fn unittest_on(engine: Engine, modules: &str) {
    let database = Database::new(engine);
    database.sql(&match engine.is_postgres() {
        true => format!("CREATE USER blog SUPERUSER PASSWORD '{PASSWORD}'"),
        false => format!("CREATE USER blog IDENTIFIED BY '{PASSWORD}'; GRANT ALL ON app.* TO blog"),
    });
    unittest(python().env("DATABASE_URL", database.url()), modules);
}

#[test]
fn the_client_works_as_installed_from_its_wheel() {
    let directory = TempDir::new().unwrap();
    let (wheels, site) = (directory.path().join("wheels"), directory.path().join("site"));
    let wheel = run_tool(Command::new("scripts/package-python").arg(wheels).env("PYTHON", PYTHON));
    let install = ["-m", "pip", "install", "--no-index", "--no-deps", wheel.trim(), "--target"];
    run_tool(Command::new(PYTHON).args(install).arg(&site));
    for file in ["py.typed", "django/management/commands/lookaside_templates.py"] {
        assert!(site.join("lookaside").join(file).exists(), "{file}");
    }
    let path = format!("{}:python/tests", site.display());
    unittest(python().env("PYTHONPATH", path), "test_client test_server test_sql");
}

#[test]
fn the_django_backend_works_on_postgres() {
    let modules = "test_backend test_origins test_transactions test_requests test_failures";
    unittest_on(Engine::Postgres, modules);
}

#[test]
fn the_django_backend_works_on_mariadb() {
    unittest_on(Engine::Mariadb, "test_backend test_origins test_transactions");
}

#[test]
fn the_blog_has_no_stale_value_after_races() {
    unittest_on(Engine::Postgres, "test_blog");
}
