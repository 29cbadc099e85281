//! memcached's `-o` options.

use std::str::FromStr;
use std::time::Duration;

use super::flash::FlashPath;
use crate::protocol::FlashSetting;

/// They tune internals that have no counterpart, or ask for what is always so.
const WITHOUT_EFFECT: &str = "\
    ext_compact_under ext_drop_under ext_drop_unread ext_io_depth ext_low_ttl ext_max_sleep \
    ext_page_size ext_threads ext_wbuf_size \
    hash_algorithm hashpower hot_lru_pct hot_max_factor inline_ascii_resp lru_crawler \
    lru_crawler_sleep lru_crawler_tocrawl lru_maintainer modern no_chunked_items \
    no_drop_privileges no_hashexpand no_inline_ascii_resp no_lru_crawler no_lru_maintainer \
    no_modern no_slab_automove no_slab_reassign read_buf_mem_limit relaxed_privileges \
    resp_obj_mem_limit slab_automove slab_automove_freeratio slab_automove_ratio \
    slab_automove_window slab_chunk_max slab_reassign slab_sizes sock_cookie_id \
    ssl_kernel_tls ssl_wbuf_size tail_repair_time temporary_ttl \
    track_sizes warm_lru_pct warm_max_factor watcher_logbuf_size worker_logbuf_size";

/// By the start of their names. Ignoring one would change capacity, routing or security.
const UNSUPPORTED: [(&str, &str); 2] =
    [("proxy_", "memcached's proxy"), ("drop_privileges", "a system call filter")];

/// One of the comma-separated options of `-o`.
#[derive(Clone, Debug)]
pub enum ExtendedOption {
    IdleTimeout(Duration),
    RefuseExcessConnections(bool),
    FlashPath(FlashPath),
    Flash(FlashSetting),
    /// `security.rs` reads these.
    Tls {
        name: String,
        value: String,
    },
    /// After a trailing comma.
    Nothing,
    WithoutEffect(String),
    Unsupported {
        name: String,
        feature: &'static str,
    },
}

impl FromStr for ExtendedOption {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, value) = text.trim().split_once('=').unwrap_or((text.trim(), ""));
        if let Some(&(_, feature)) = UNSUPPORTED.iter().find(|(start, _)| name.starts_with(start)) {
            return Ok(Self::Unsupported { name: name.into(), feature });
        }
        match name {
            "idle_timeout" => value
                .parse::<u32>()
                .map(|seconds| Self::IdleTimeout(Duration::from_secs(seconds.into())))
                .or(Err("it needs a whole number of seconds")),
            "ext_path" => FlashPath::parse(value).map(Self::FlashPath),
            _ if let Some(setting) = name.strip_prefix("ext_")
                && let Some(setting) =
                    FlashSetting::parse(setting.as_bytes(), value.as_bytes()) =>
            {
                setting.map(Self::Flash)
            }
            "" => Ok(Self::Nothing),
            "maxconns_fast" => Ok(Self::RefuseExcessConnections(true)),
            "no_maxconns_fast" => Ok(Self::RefuseExcessConnections(false)),
            _ if WITHOUT_EFFECT.split(' ').any(|known| known == name) => {
                Ok(Self::WithoutEffect(name.into()))
            }
            _ if name.starts_with("ssl_") => {
                Ok(Self::Tls { name: name.into(), value: value.into() })
            }
            _ => Err("there is no such option"),
        }
    }
}
