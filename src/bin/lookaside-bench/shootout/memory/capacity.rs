//! How many items a full cache holds for its resident memory.

use anyhow::Result;

use super::{Arena, Section, pair, verdict};
use crate::replay::{Access, Shapes};

const MEMORY_MB: usize = 256;

pub fn measure(arena: &Arena) -> Result<Section> {
    let mut section = Section::new(
        "Capacity",
        "A `-m 256 -t 2` cache, overfilled with 20 B keys. Resident memory is the whole process's.",
        &["Value", "Resident bytes an item", "Items a byte", "Resident over `-m`", "Target"],
    );
    for value_bytes in [32, 100, 1000, 10_000, 500_000] {
        let count = (MEMORY_MB << 20) * 5 / 4 / (value_bytes + 32);
        let figures = arena.both(MEMORY_MB, 2, |server, client| {
            client.shapes = Shapes::lasting(value_bytes);
            client.run((0..count as u32).map(Access::Write))?;
            Ok((server.resident_bytes()?, client.control.stat("curr_items")?))
        })?;
        let per_item = figures.map(|(resident, items)| resident / items);
        let fullness = figures.map(|(resident, _)| resident / (MEMORY_MB << 20) as f64);
        let ratio = per_item[1] / per_item[0];
        let mut targets = verdict("1.1 × `-m`", fullness[0] <= 1.1);
        if value_bytes == 32 {
            targets = format!("{}; {targets}", verdict("1.5×", ratio >= 1.5));
        }
        section.row(&[
            format!("{value_bytes} B"),
            pair(per_item, 1),
            format!("**{ratio:.2}×**"),
            pair(fullness, 3),
            targets,
        ]);
    }
    Ok(section)
}
