//! The parts of the process that reports are read from.

use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;

use super::lines::Baseline;
use crate::base::latest::Latest;
use crate::base::time::Clock;
use crate::invalidation::Coverage;
use crate::io::DriverKind;
use crate::io::xdp::Xdp;
use crate::server::config::Settings;
use crate::server::mailbox::Mailboxes;
use crate::server::observe::connection_info::ConnectionInfo;
use crate::server::observe::telemetry::Telemetry;
use crate::server::roles::{PipelineHost, Role};
use crate::server::security::Certificates;
use crate::store::Store;

/// Everything that `stats`, `/metrics` and the probes show. They only read it, and the request path
/// does not use it.
pub struct StatSources {
    pub settings: &'static Settings,
    pub store: &'static Store,
    pub telemetry: &'static Telemetry,
    pub mailboxes: &'static Mailboxes,
    pub certificates: Option<&'static Certificates>,
    pub role: Role,
    pub pipeline: Option<&'static PipelineHost>,
    pub coverage: &'static Latest<Coverage>,
    pub clock: Clock,
    pub listening: Listening,
    /// Known once the cores have been launched.
    pub driver: OnceLock<DriverKind>,
    pub baseline: RwLock<Baseline>,
}

/// Where the process listens.
pub struct Listening {
    pub listeners: Vec<ConnectionInfo>,
    pub tcp_port: u16,
    /// Those of the first address, by core.
    pub udp_ports: Vec<u16>,
    pub xdp: Option<Arc<Xdp>>,
}
