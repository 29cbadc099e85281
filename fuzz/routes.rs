//! A file is refused, or gives routes that every request can follow.

use lookaside::topology::{Address, Environment, Format, Operation, Query, Topology};

const KEYS: [&[u8]; 5] = [b"k", b"a:{tag}|#|1", b"/east/a/b:1", b"/*/*/k", &[b'a'; 250]];

/// A line of three dashes parts the seeds.
pub fn sow(seeds: &str, format: Format) {
    crate::sow(seeds.split("\n---\n").inspect(|seed| check(seed, format).unwrap()));
}

pub fn check(text: &str, format: Format) -> Result<(), String> {
    let environment = Environment { is_only_checking: true, ..Environment::default() };
    // A name has no member, one or two, by its port.
    let members = &mut |name: &Address| match name {
        Address::Tcp { port, .. } => {
            (0..port % 3).map(|port| Address::Tcp { host: "member".into(), port }).collect()
        }
        _ => Vec::new(),
    };
    let topology = Topology::compile(text, format, &environment, members)
        .map_err(|error| error.to_string())?;
    for key in KEYS {
        let (prefix_bytes, targets) = topology.targets(key);
        for (operation, unix_time) in [(Operation::Get, 0), (Operation::Delete, u32::MAX)] {
            let query = Query { key: &key[prefix_bytes..], operation, unix_time, serial: 7 };
            topology.list_routes(targets.routes(), &query);
            topology.sole_reader(&query, 3);
        }
        topology.holders_of(key, 105);
        topology.servers_below(&topology.all_roots(), &key[..1]);
    }
    if let Some(server) = topology.destinations.first() {
        topology.copiers_of(&server.address);
    }
    Ok(())
}
