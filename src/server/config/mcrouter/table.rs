//! What becomes of each of mcrouter's long flags, from its release 37 on.

/// These take a value, and have the same name here.
const SAME: &str = "\
    async-dir config config-file config-str connect-timeout-retries cross-cluster-timeout-ms \
    cross-region-timeout-ms file-observer-poll-period-ms keepalive-count keepalive-idle \
    keepalive-interval listen-addresses max-client-outstanding-reqs max-conns num-proxies \
    pem-ca-path pem-cert-path pem-key-path port probe-timeout-initial probe-timeout-max \
    route-prefix server-pem-ca-path server-pem-cert-path server-pem-key-path server-timeout \
    ssl-port target-max-inflight-requests target-max-pending-requests timeouts-until-tko \
    unix-domain-sock within-cluster-timeout-ms";

/// These take no value here, and have the same name.
const SWITCHES: &str = "\
    asynclog-disable disable-miss-on-get-errors disable-reload-configs enable-flush-cmd \
    group-remote-errors send-invalid-route-to-default ssl-require-peer-certs";

/// Each with its name here, and any value that leaves the choice to lookaside.
const RENAMED: [(&str, &str, Option<&str>); 7] = [
    ("config-params", "config-params", Some("")),
    ("pid-file", "pidfile", None),
    ("proxy-max-inflight-requests", "max-window", Some("0")),
    ("proxy-threads", "threads", Some("auto")),
    ("retry-timeout", "probe-timeout-initial", None),
    ("service-name", "config-params", Some("")),
    ("tcp-listen-backlog", "listen-backlog", None),
];

/// These two lists tune mcrouter's internals and logs, ask for what is always so, or matter only
/// together with a flag that is refused.
const IGNORED: &str = "\
    additional-ssl-service-identities big-value-batch-size client-timeout \
    collect-rxmit-stats-every-hz config-dump-root core-multiplier-threshold debug-fifo-root \
    default-qos-class default-qos-path external-carbon-connection-log-max-burst \
    external-carbon-connection-log-rate-per-hour external-carbon-connection-log-sample-rate \
    fibers-max-pool-size fibers-pool-resize-period-ms fibers-record-stack-size-every \
    fibers-stack-size file-observer-sleep-before-update-ms \
    key-client-binding-nonlookaside-verifier log-path logging-rtt-outlier-threshold-us \
    max-dumped-config-age max-no-flush-event-loops max-rxmit-reconnect-threshold \
    max-shadow-token-map-size max_preprocessed_config_history min-rxmit-reconnect-threshold \
    num-listening-sockets pool-stats-config-file post-reconfiguration-delay-ms \
    proxy-cpu-interval-s reconfiguration-delay-ms reconfiguration-jitter-ms reqs-per-read \
    reset-inactive-connection-interval rxmit-latency-deviation-us server-load-interval-ms \
    server-ssl-service-identity ssl-service-identity stats-async-queue-length \
    stats-logging-interval stats-root tcp-rto-min tcp-zero-copy-threshold tfo-queue-size \
    thrift-compression-threshold tls-ticket-key-seed-path verbosity xdp-tx-truncate-bytes";
const IGNORED_SWITCHES: &str = "\
    big-value-hide-reply-flag constantly-reload-configs delete-carbon-instance-upon-init-failure \
    destination-rate-limiting disable-failure-logging disable-fibers-use-guard-pages \
    disable-request-deadline-check disable-send-to-main-shard-split \
    dump_preprocessed_config_enabled enable-compression enable-logging-route \
    enable-pass-through-mode enable-server-compression enable-ssl-tfo \
    external-carbon-connection-logging-enabled force-same-thread gets jemalloc-nodump-buffers \
    postprocess-logging-route remote-thread retain-source-ip skip-sanity-checks \
    ssl-connection-cache ssl-handshake-offload ssl-service-identity-authorization-log \
    ssl-use-ktls12 ssl-verify-peers test-mode thread-affinity tls-prefer-ocb-cipher \
    use-asynclog-version2 use-compact-serialization use-mux-io-thread-pool";

/// Ignoring one would change routing, capacity or security. Each has the value with which it asks
/// for nothing, and what it asks for otherwise.
const REFUSED: [(&str, &str, &str); 16] = [
    ("additional-config-params", "", "a second list of constants (see --config-params)"),
    ("big-value-split-threshold", "0", "values split into pieces (see -I)"),
    ("carbon-router-name", "Memcache", "a protocol other than memcached's"),
    ("cluster-pools-timeout", "0", "timeouts by pool_locality (see --within-cluster-timeout-ms)"),
    ("connection-limit", "0", "its own limit on file descriptors (see --max-conns)"),
    ("core-multiplier", "0", "a number of threads for each CPU (see --num-proxies)"),
    ("listen-sock-fd", "-1", "a listener from the parent process (see --takeover)"),
    ("maximum-soft-tkos", "0", "reads from a server that has missed deletes"),
    ("proxy-max-inflight-shadow-requests", "0", "a limit on shadow requests alone"),
    ("proxy-max-throttled-requests", "0", "errors for clients that must wait (see --max-window)"),
    ("regional-pools-timeout", "0", "timeouts by pool_locality (see --cross-cluster-timeout-ms)"),
    ("runtime-vars-file", "", "routing by variables outside the configuration"),
    ("target-max-shadow-requests", "0", "a limit on shadow requests alone"),
    ("thrift-listen-sock-fd", "-1", "the Thrift protocol"),
    ("thrift-port", "0", "the Thrift protocol"),
    ("waiting-request-timeout-ms", "0", "errors for clients that must wait (see --max-window)"),
];
const REFUSED_SWITCHES: [(&str, &str); 14] = [
    ("acl-checker-enable", "access control lists (see -Y)"),
    ("acl-checker-enforce", "access control lists (see -Y)"),
    ("allow-only-gets", "a mode that drops deletes"),
    ("disable-shard-split-route", "a way to skip the file's shard_splits"),
    ("disable-tko-tracking", "reads from a server that has missed deletes"),
    ("enable-axonlog", "deletes through Meta's Axon log"),
    ("enable-qos", "DSCP marks on packets"),
    ("enable-service-router", "routing through Meta's ServiceRouter"),
    ("key-client-binding-enable", "keys that are bound to their clients"),
    ("key-client-binding-nonlookaside-enable", "keys that are bound to their clients"),
    ("no-network", "made-up replies"),
    ("prefix-acl-checker-enable", "access control lists (see -Y)"),
    ("ssl-service-identity-authorization-enforce", "a check of servers' service identities"),
    ("use-thrift", "the Thrift protocol"),
];

/// What becomes of one flag.
#[derive(Clone, Copy)]
pub enum Treatment<'a> {
    /// It is the flag of this name, unless it has the value that stands for the default.
    Implemented {
        name: &'a str,
        default: Option<&'a str>,
    },
    Ignored,
    /// With the harmless value, it is only ignored.
    Refused {
        feature: &'a str,
        harmless: Option<&'a str>,
    },
}

/// One of mcrouter's long flags.
#[derive(Clone, Copy)]
pub struct Flag<'a> {
    /// A switch has a value only after `=`, and that is true or false.
    pub is_switch: bool,
    pub treatment: Treatment<'a>,
}

pub fn find(name: &str) -> Option<Flag<'_>> {
    let is_in = |list: &str| list.split(' ').any(|known| known == name);
    let (is_switch, treatment) = if is_in(SAME) || is_in(SWITCHES) {
        (is_in(SWITCHES), Treatment::Implemented { name, default: None })
    } else if is_in(IGNORED) || is_in(IGNORED_SWITCHES) {
        (is_in(IGNORED_SWITCHES), Treatment::Ignored)
    } else if let Some(&(_, name, default)) = RENAMED.iter().find(|row| row.0 == name) {
        (false, Treatment::Implemented { name, default })
    } else if let Some(&(_, harmless, feature)) = REFUSED.iter().find(|row| row.0 == name) {
        (false, Treatment::Refused { feature, harmless: Some(harmless) })
    } else {
        let &(_, feature) = REFUSED_SWITCHES.iter().find(|row| row.0 == name)?;
        (true, Treatment::Refused { feature, harmless: None })
    };
    Some(Flag { is_switch, treatment })
}
