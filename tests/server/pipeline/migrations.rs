//! Random changes of schema and rows. After each, what is cached must come to equal the database.
//! `SEEDS` runs more.

use std::collections::BTreeMap;
use std::env;

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::Rig;
use crate::harness::wait_until;

const STEPS: usize = 40;
const IDS: u32 = 20;
const TEAMS: u32 = 4;

/// `#` stands for an id, `%` for a team, and `@` for a number that no other step has.
const WRITES: [&str; 7] = [
    "INSERT INTO members (id, team, name, mood) VALUES (#, %, 'name@', 'a')",
    "INSERT INTO teams VALUES (%); INSERT INTO members (id, team, name, mood) VALUES (#, %, 'name@', 'a')",
    "UPDATE members SET name = 'name@' WHERE id = #",
    "UPDATE members SET team = % WHERE id = #",
    "UPDATE members SET id = # WHERE id = (# + 7)",
    "DELETE FROM members WHERE id = #",
    "DELETE FROM teams WHERE id = %",
];
const MYSQL_SCHEMA: &str = "CREATE TABLE members (id int PRIMARY KEY, team int, name varchar(40), mood enum('a', 'b'), \
    CONSTRAINT of_team FOREIGN KEY (team) REFERENCES teams (id) ON DELETE CASCADE)";
const MYSQL_MIGRATIONS: [&str; 14] = [
    "ALTER TABLE members ADD extra@ int DEFAULT 1 FIRST",
    "ALTER TABLE members MODIFY name varchar(90)",
    "SET sql_mode = ''; ALTER TABLE members MODIFY name varchar(3); ALTER TABLE members MODIFY name varchar(40)",
    "SET sql_mode = ''; ALTER TABLE members MODIFY mood enum('b', 'c@'); ALTER TABLE members MODIFY mood enum('a', 'b')",
    "ALTER TABLE members DROP name, ADD name varchar(40) DEFAULT 'new@'",
    "ALTER TABLE members CHANGE name old@ varchar(40), ADD name varchar(40) DEFAULT 'other@'",
    "ALTER TABLE members DROP FOREIGN KEY of_team",
    "ALTER TABLE members ADD CONSTRAINT of_team FOREIGN KEY (team) REFERENCES teams (id) ON DELETE SET NULL; DELETE FROM teams WHERE id = %",
    "CREATE TABLE new@ LIKE members; INSERT INTO new@ (id, team, name) VALUES (#, %, 'swapped'); RENAME TABLE members TO old@, new@ TO members; DROP TABLE old@",
    "SET binlog_format = STATEMENT; UPDATE members SET name = 'stated@'",
    "SET binlog_format = STATEMENT; DELETE FROM teams WHERE id = %",
    "SET binlog_row_image = MINIMAL; UPDATE members SET team = % WHERE id < #",
    "ALTER TABLE members MODIFY team bigint",
    "TRUNCATE members",
];
const POSTGRES_SCHEMA: &str = "CREATE TYPE mood AS ENUM ('a', 'b'); \
    CREATE TABLE members (id int PRIMARY KEY, team int REFERENCES teams ON DELETE CASCADE, name varchar(40), mood mood) PARTITION BY RANGE (id); \
    CREATE TABLE low PARTITION OF members FOR VALUES FROM (0) TO (10); CREATE TABLE high PARTITION OF members DEFAULT; \
    ALTER TABLE members REPLICA IDENTITY FULL; ALTER TABLE low REPLICA IDENTITY FULL; ALTER TABLE high REPLICA IDENTITY FULL";
const POSTGRES_MIGRATIONS: [&str; 13] = [
    "ALTER TABLE members ADD extra@ int DEFAULT 1",
    "ALTER TABLE members ALTER name TYPE varchar(90)",
    "ALTER TABLE members ALTER name TYPE varchar(40) USING 'using@'",
    "ALTER TYPE mood RENAME VALUE 'a' TO 'a@'; ALTER TYPE mood ADD VALUE 'a'",
    "ALTER TABLE members DROP name, ADD name varchar(40) DEFAULT 'new@'",
    "BEGIN; ALTER TABLE members RENAME name TO old@; ALTER TABLE members ADD name varchar(40) DEFAULT 'other@'; COMMIT",
    "ALTER TABLE members DETACH PARTITION low",
    "UPDATE low SET name = 'attached@'; ALTER TABLE members ATTACH PARTITION low FOR VALUES FROM (0) TO (10)",
    "ALTER TABLE members DETACH PARTITION high; UPDATE high SET name = 'away@'; ALTER TABLE members ATTACH PARTITION high DEFAULT",
    "ALTER TABLE high SET UNLOGGED; UPDATE high SET name = 'unlogged@'; ALTER TABLE high SET LOGGED",
    "BEGIN; ALTER TABLE high REPLICA IDENTITY DEFAULT; UPDATE high SET team = %; ALTER TABLE high REPLICA IDENTITY FULL; COMMIT",
    "ALTER PUBLICATION lookaside SET (publish = 'insert'); UPDATE members SET name = 'hidden@'; ALTER PUBLICATION lookaside SET (publish = 'insert, update, delete, truncate')",
    "TRUNCATE high",
];

/// What the application would cache for each key, rows that do not exist included.
fn truth(rig: &Rig) -> BTreeMap<String, String> {
    let keys =
        (0..IDS).map(|id| format!("member:{id}")).chain((0..TEAMS).map(|it| format!("team:{it}")));
    let mut values: BTreeMap<_, _> = keys.map(|key| (key, "=".to_owned())).collect();
    let rows = "SELECT concat_ws(',', id, coalesce(team, -1), name, mood) FROM members ORDER BY id";
    for row in rig.database.sql(rows).lines() {
        for (prefix, id) in ["member", "team"].into_iter().zip(row.split(',')) {
            values.entry(format!("{prefix}:{id}")).and_modify(|value| *value += row);
        }
    }
    values
}

fn run(rig: &Rig, seed: u64) {
    let (schema, migrations) = match rig.database.engine.is_postgres() {
        true => (POSTGRES_SCHEMA, &POSTGRES_MIGRATIONS[..]),
        false => (MYSQL_SCHEMA, &MYSQL_MIGRATIONS[..]),
    };
    let rows = Vec::from_iter(
        (0..IDS).step_by(2).map(|id| format!("({id}, {}, 'first', 'a')", id / 2 % TEAMS)),
    );
    rig.database.sql(&format!(
        "CREATE TABLE teams (id int PRIMARY KEY); INSERT INTO teams VALUES (0), (1), (2), (3); {schema}; \
         INSERT INTO members VALUES {}",
        rows.join(",")
    ));
    let server =
        rig.launch("--invalidate members=member:{id} --invalidate members=team:{team}").start();
    let (mut client, mut random, mut kept) = (server.connect(), SmallRng::seed_from_u64(seed), 0);
    for step in 0..STEPS {
        let before = truth(rig);
        // A delete or a suspension from the last step may still be on its way.
        wait_until("all are cached", || {
            before.iter().for_each(|(key, value)| client.set(key, value));
            before.keys().all(|key| client.get(key).is_some())
        });
        let script = if random.random_bool(0.4) { migrations } else { &WRITES };
        let script = (script.choose(&mut random).unwrap())
            .replace('#', &random.random_range(0..IDS).to_string())
            .replace('%', &random.random_range(0..TEAMS).to_string())
            .replace('@', &step.to_string());
        // It may fail, as a duplicate or for the schema of the moment.
        rig.database.client("app", &script).output().unwrap();
        let after = truth(rig);
        wait_until(
            &format!("no value is stale after step {step} of seed {seed}: {script}"),
            || {
                after
                    .iter()
                    .all(|(key, value)| client.get(key).is_none_or(|cached| cached == *value))
            },
        );
        kept += after.keys().filter(|key| client.get(key).is_some()).count();
    }
    assert!(
        kept > STEPS * IDS as usize / 3,
        "deleting everything would pass too, and only {kept} were kept"
    );
}

on! { [mariadb, mysql, postgres, new_postgres]
    fn the_cache_equals_the_database_after_each_random_change(engine) {
        let seeds = env::var("SEEDS").map_or(1, |count| count.parse().unwrap());
        (0..seeds).for_each(|seed| run(&Rig::new(engine), seed + 100 * engine as u64));
    }
}
