//! Shadows, which get a copy of some servers' requests.

use super::Compiler;
use super::node::{Node, Result};
use crate::topology::route::{Route, RouteId, Shadow};

impl<'j> Compiler<'j, '_> {
    /// The children of a `ShadowRoute`, as a list.
    pub(super) fn shadow_route(&mut self, node: &Node<'j>) -> Result<Vec<RouteId>> {
        self.check_handle(node, &["children", "shadows"])?;
        let mut children = self.routes(&node.require("children")?)?;
        node.optional("shadows", |shadows| self.add_shadows(&mut children, shadows))?;
        Ok(children)
    }

    pub(super) fn add_shadows(&mut self, servers: &mut [RouteId], list: &Node<'j>) -> Result<()> {
        let mut all = Vec::new();
        for node in list.items()? {
            self.check_fields(&node, &["target", "index_range", "key_fraction_range"])?;
            let indices = node.optional("index_range", |range| range.pair(Node::unsigned))?;
            let fractions =
                node.optional("key_fraction_range", |range| range.pair(Node::fraction))?;
            let target = self.route(&node.require("target")?)?;
            match indices.zip(fractions) {
                // An index range leaves out its end.
                Some((indices, _)) if indices.start() == indices.end() => {
                    self.warn(&node, "it shadows nothing, since index_range leaves out its end")
                }
                Some((indices, fractions)) => {
                    all.push((*indices.start()..*indices.end(), fractions, target))
                }
                None => self
                    .warn(&node, "it shadows nothing without index_range and key_fraction_range"),
            }
        }
        self.builder.spend(servers.len(), size_of::<Route>() + all.len() * size_of::<Shadow>())?;
        for (index, server) in (0..).zip(servers) {
            let own = all.iter().filter(|(indices, ..)| indices.contains(&index));
            let shadows = Vec::from_iter(own.map(|(_, fractions, target)| Shadow {
                target: *target,
                key_fractions: fractions.clone(),
            }));
            if !shadows.is_empty() {
                *server = self.builder.add(Route::Shadowed { normal: *server, shadows });
            }
        }
        Ok(())
    }
}
