//! Where in the log a slot can resume, and whether that is where the pipeline left off.

use std::io;
use std::time::Duration;

use super::connection::Connection;
use crate::invalidation::error::FollowError;
use crate::invalidation::source::{Position, PostgresPosition, Start};
use crate::net::blocking::IO_TIMEOUT;

/// A new slot waits for every open transaction.
const CREATE_SLOT_TIMEOUT: Duration = Duration::from_secs(600);

/// The position to stream from. The slot is created unless there is a position to resume from.
pub fn find_position(
    slot: &str,
    start: Start,
    control: &mut Connection,
    stream: &mut Connection,
) -> Result<PostgresPosition, FollowError> {
    let [system, timeline, end, _] = stream.row("IDENTIFY_SYSTEM")?.unwrap_or_default();
    let timeline = timeline.parse().ok();
    let lsn = match (start, confirmed(control, slot, start)?) {
        (Start::From(Position::Postgres(position)), Some(Some(confirmed)))
            if position.system == system =>
        {
            // The server would silently resume from the later LSN.
            if !(confirmed..=lsn(&end)?.max(confirmed)).contains(&position.lsn) {
                let cause =
                    format!("the slot {slot} has been moved on, or the server has gone back");
                return Err(FollowError::Gap(cause));
            }
            if !is_in_history(position, timeline, stream)? {
                let cause = "a standby has taken over from an earlier place, on a new timeline";
                return Err(FollowError::Gap(cause.into()));
            }
            position.lsn
        }
        (Start::From(_), _) => {
            let cause = format!("the slot {slot} is lost, or this is another database");
            return Err(FollowError::Gap(cause));
        }
        (Start::First, Some(Some(lsn))) => lsn,
        (_, found) => {
            found.map(|_| stream.query(&format!("DROP_REPLICATION_SLOT {slot}"))).transpose()?;
            let on_standby = match control.row("SELECT pg_is_in_recovery()")? {
                Some([answer]) if answer == "t" => {
                    ", and for pg_log_standby_snapshot() on the primary"
                }
                _ => "",
            };
            tracing::info!("making the slot {slot}, which waits for open transactions{on_standby}");
            create_slot(stream, slot, matches!(start, Start::Trial))?
        }
    };
    Ok(PostgresPosition { system, timeline, lsn })
}

/// Whether the server's timeline left the position's only after it.
fn is_in_history(
    position: &PostgresPosition,
    timeline: Option<u32>,
    stream: &mut Connection,
) -> Result<bool, FollowError> {
    let Some((old, new)) = position.timeline.zip(timeline) else { return Ok(true) };
    if new <= old {
        return Ok(new == old);
    }
    let history = match stream.row(&format!("TIMELINE_HISTORY {new}")) {
        Err(FollowError::Refused { .. }) => return Ok(false),
        row => row?.map(|[_, history]| history).unwrap_or_default(),
    };
    // Each line has a timeline and the LSN at which it ended.
    let end = |line: &str| match Vec::from_iter(line.split_ascii_whitespace())[..] {
        [timeline, end, ..] if timeline.parse() == Ok(old) => lsn(end).ok(),
        _ => None,
    };
    Ok(history.lines().find_map(end).is_some_and(|end| position.lsn <= end))
}

/// The LSN that the slot has confirmed. `None` if there is no such slot, and `Some(None)` if it is
/// lost.
fn confirmed(
    control: &mut Connection,
    slot: &str,
    start: Start,
) -> Result<Option<Option<u64>>, FollowError> {
    let row = control.row(&format!(
        "SELECT confirmed_flush_lsn, wal_status, active, plugin = 'pgoutput' AND database = current_database()
        FROM pg_replication_slots WHERE slot_name = '{slot}'"
    ))?;
    let Some([confirmed, status, is_active, is_ours]) = row else { return Ok(None) };
    if is_ours != "t" || (is_active == "t" && matches!(start, Start::First)) {
        return Err(FollowError::unfit(format!(
            "another program or database has the slot {slot}: add ?slot=NAME to the URL"
        )));
    }
    Ok(Some(lsn(&confirmed).ok().filter(|_| status != "lost")))
}

fn create_slot(
    stream: &mut Connection,
    slot: &str,
    is_temporary: bool,
) -> Result<u64, FollowError> {
    let lifetime = if is_temporary { "TEMPORARY" } else { "" };
    stream.timeout = CREATE_SLOT_TIMEOUT;
    let [_, start, _, _] = stream
        .row(&format!(
            "CREATE_REPLICATION_SLOT {slot} {lifetime} LOGICAL pgoutput NOEXPORT_SNAPSHOT"
        ))?
        .unwrap_or_default();
    stream.timeout = IO_TIMEOUT;
    lsn(&start)
}

pub fn lsn(text: &str) -> Result<u64, FollowError> {
    let half = |text| u32::from_str_radix(text, 16).ok().map(u64::from);
    let lsn = text.split_once('/').and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
    lsn.ok_or_else(|| io::Error::other(format!("it gave {text:?} for a place in its log")).into())
}
