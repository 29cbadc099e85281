//! The process's side of the traits through which the engine and a handoff reach it.

use std::io;

use socket2::Socket;

use super::sockets::Sockets;
use super::{daemon, signals};
use crate::base::time::Moment;
use crate::protocol::{Reply, StatsGroup};
use crate::server::config::Settings;
use crate::server::engine::Admin;
use crate::server::handoff::Process;
use crate::server::observe::{StatSources, logging};

/// Answers the commands that concern the whole process.
pub struct ProcessAdmin(pub &'static StatSources);

impl Admin for ProcessAdmin {
    fn report_stats(
        &self,
        group: StatsGroup,
        asker: i32,
        now: Moment,
        reply: &mut dyn FnMut(Reply),
    ) {
        self.0.report(group, asker, now, reply);
    }

    fn has_all_items(&self) -> bool {
        self.0.has_all_items()
    }

    fn set_verbosity(&self, level: u32) {
        logging::set_verbosity(level);
    }

    fn request_stop(&self) {
        signals::request_stop();
    }
}

/// This process, as one side of a takeover.
pub struct ThisProcess {
    pub sockets: &'static Sockets,
    pub settings: &'static Settings,
}

impl Process for ThisProcess {
    fn sockets(&self) -> Vec<&Socket> {
        self.sockets.all().collect()
    }

    fn adopt_sockets(&self) -> io::Result<()> {
        self.sockets.adopt(self.settings)
    }

    fn release_sockets(&self) {
        self.sockets.release();
    }

    fn is_told_to_stop(&self) -> io::Result<bool> {
        signals::is_told_to_stop()
    }

    fn report_successor(&self, pid: u32) {
        daemon::report_successor(pid);
    }
}
