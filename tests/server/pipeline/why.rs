//! `why` and `watch` name the table whose commit has deleted a key.

use std::time::UNIX_EPOCH;

use super::{Engine, Rig, USERS, store, survivors};
use crate::harness::{Deployment, Launch, wait_until};
use crate::observing::keys::{assert_says, why};

#[test]
fn a_commit_is_the_cause_in_a_following_cache_and_behind_a_following_router() {
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs();
    let (rig, behind) = (Rig::new(Engine::Mariadb), Launch::new().start());
    let deployment = Deployment::of_one_pool(&[&behind]);
    let flags = format!("{USERS} --invalidate users=page:*");
    let cache = rig.launch(&flags).start();
    let state = deployment.directory.path().join("state");
    let following = deployment
        .used_by(Launch::new())
        .flags(&format!("--follow {} --state-dir {}", rig.database.url(), state.display()))
        .flags(&format!("{flags} --invalidate beat=beat"));
    // A repeat of an earlier delete could take a key before the commit does.
    let router = following.clone().flags("--delete-again off").start();
    for (front, holder) in [(&cache, &cache), (&router, &behind)] {
        let (mut client, mut watcher) = (front.connect(), holder.connect());
        rig.settle(&mut client);
        store(&mut client, "user:1");
        rig.database.sql("UPDATE users SET note = concat(note, 'x') WHERE id = 1");
        rig.settle(&mut client);
        assert_says(front, "user:1", &["by a commit to app.users, read from the log at 2"]);
        assert_says(front, "user:1", &[&holder.address().to_string(), "  app.users=user:{id}"]);
        assert_says(holder, "user:1", &["by a commit to app.users"]);

        store(&mut client, "user:2 page:1");
        watcher.check("watch deletions|", "OK|");
        let before = now();
        rig.database.sql("UPDATE users SET note = concat(note, 'x') WHERE id = 2");
        let mut lines = std::iter::repeat_with(|| watcher.line());
        let line = lines.find(|line| line.contains("key=user%3A2 ")).unwrap();
        let (_, time) = line.split_once("by=commit:app.users read_at=").unwrap();
        assert!((before..=now()).contains(&time.parse().unwrap()), "{line}");
        wait_until("the prefix has gone", || {
            why(front, "page:1").contains("by invalidation, for a change to users or a gap")
        });
    }
    router.stop();
    let _router = following.flags("--delete-again 1s").start();
    let (mut late_filler, mut updated_at) = (behind.connect(), 0);
    wait_until("a repeat has deleted a late fill", || {
        if now() > updated_at + 2 {
            rig.database.sql("UPDATE users SET note = concat(note, 'x') WHERE id = 1");
            updated_at = now();
        }
        let text = why(&behind, "user:1");
        if text.contains("is not on") {
            late_filler.set("user:1", "v");
        }
        text.contains("by --delete-again, after a commit to app.users")
    });
}

#[test]
fn why_and_the_monitor_find_a_key_that_a_route_has_rewritten() {
    let (rig, behind) = (Rig::new(Engine::Mariadb), Launch::new().start());
    let file = r#"{"pools": {"p": {"servers": ["$0"]}}, "route":
        {"type": "ModifyKeyRoute", "ensure_key_prefix": "v2:", "target": "PoolRoute|p"}}"#;
    let deployment = Deployment::new(file, &[&behind]);
    let router = deployment.used_by(rig.launch(USERS)).flags("--monitor-interval 1ms").start();
    let mut client = router.connect();
    client.check("catch_up 60000|", "OK|");
    // The monitor may sample the key of the email, or its first look may be too slow.
    wait_until("the monitor finds a copy", || {
        store(&mut client, "user:1");
        rig.database.sql("UPDATE users SET note = concat(note, 'x') WHERE id = 1");
        client.check("catch_up 60000|", "OK|");
        assert_eq!(survivors(&mut behind.connect(), "v2:user:1"), "");
        client.stat("monitor_copies") > 0
    });
    assert_says(&router, "user:1", &["by a commit to app.users", "  app.users=user:{id}"]);
}
