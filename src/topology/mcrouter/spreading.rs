//! The handles that spread hosts or requests over children which could each serve them.
//!
//! Another host or request reads another child, so each of these is a failover, whose changes
//! delete the key in the children that they do not reach.

use super::Compiler;
use super::node::{Node, Result};
use crate::topology::hash::{mix, stable_hash};
use crate::topology::placement::PlacementSpec;
use crate::topology::route::{Failover, Route, RouteId};

const DEFAULT_LATEST_COUNT: u32 = 5;
const MISSING_WEIGHT: f64 = 0.5;
/// Each further try multiplies the size of a load balancer's tree by its number of children.
const MAX_BALANCER_TRIES: usize = 8;

impl<'j> Compiler<'j, '_> {
    pub(super) fn host_id(&mut self, children: Vec<RouteId>, node: &Node<'j>) -> Result<RouteId> {
        self.check_handle(node, &["children", "salt", "same_cache"])?;
        // As `__mcrouter__.hostid` shows it.
        let host = u64::from(self.builder.environment.host_id as u32);
        let hash = match node.optional("salt", Node::text)? {
            None | Some("") => host,
            Some(salt) => mix(host ^ stable_hash(salt.as_bytes())),
        };
        let are_alike = self.are_alike(&children, node)?;
        Ok(self.only(children.clone(), (hash % children.len() as u64) as usize, are_alike))
    }

    /// Each host draws its own order, in which a heavier child tends to come earlier.
    pub(super) fn latest(
        &mut self,
        children: Vec<RouteId>,
        weights: Option<Node>,
        node: &Node<'j>,
    ) -> Result<RouteId> {
        let weights = weights.map(|list| self.weights(&list, children.len())).transpose()?;
        let salt = node.optional("salt", Node::text)?.unwrap_or("");
        let seed = self.builder.environment.host_id ^ stable_hash(salt.as_bytes());
        let draw = |index: usize| {
            let chance = mix(seed ^ mix(index as u64)) as f64 / u64::MAX as f64;
            -chance.ln()
                / weights.as_ref().map_or(1.0, |it| *it.get(index).unwrap_or(&MISSING_WEIGHT))
        };
        let mut order = Vec::from_iter(0..children.len());
        order.sort_by(|&first, &second| draw(first).total_cmp(&draw(second)));
        let count = node.optional("failover_count", Node::unsigned)?;
        let failover = Failover {
            max_children: count.unwrap_or(DEFAULT_LATEST_COUNT).max(1) as usize,
            ..Failover::new(order.into_iter().map(|index| children[index]).collect())
        };
        self.failover(
            failover,
            node,
            &["children", "hash_func", "failover_count", "salt", "weights"],
        )
    }

    /// Servers report their load only over caret and thrift, so all children weigh the same.
    pub(super) fn load_balancer(
        &mut self,
        children: Vec<RouteId>,
        node: &Node<'j>,
    ) -> Result<RouteId> {
        let fields = ["children", "hash_func", "algorithm", "salt", "failover_count", "same_cache"];
        self.check_handle(node, &fields)?;
        let tries = node.optional("failover_count", Node::unsigned)?.unwrap_or(1);
        let tries = (tries as usize).min(children.len());
        match node.optional("algorithm", Node::text)? {
            None | Some("weighted-hashing") if tries > MAX_BALANCER_TRIES => {
                Err(node.error(format!("its failover_count may be {MAX_BALANCER_TRIES} at most")))
            }
            None | Some("weighted-hashing") => {
                let are_alike = tries > 1 && self.are_alike(&children, node)?;
                let salt = node.optional("salt", Node::text)?.unwrap_or("");
                self.rehashing(children, salt, tries, are_alike, node)
            }
            Some("two-random-choices") => {
                let are_alike = self.are_alike(&children, node)?;
                self.builder.spend(children.len(), children.len() * size_of::<RouteId>())?;
                let only = |index| self.only(children.clone(), index, are_alike);
                let choices = (0..children.len()).map(only).collect();
                Ok(self.builder.branch(choices, Route::Random))
            }
            Some(_) => {
                Err(node
                    .error("its algorithm must be \"weighted-hashing\" or \"two-random-choices\""))
            }
        }
    }

    /// Hashes with `salt`. After a failure it hashes over the other children, with the handle's
    /// salt and the number of tries that are left.
    fn rehashing(
        &mut self,
        children: Vec<RouteId>,
        salt: &str,
        tries: usize,
        are_alike: bool,
        node: &Node,
    ) -> Result<RouteId> {
        self.builder.spend(1, 4 * size_of::<Route>() + children.len() * size_of::<RouteId>())?;
        let spec = PlacementSpec { salt: Some(salt), ..PlacementSpec::default() };
        let placement = spec.place(children.len(), &[], false).map_err(|it| node.error(it))?;
        let mut choices = children.clone();
        if tries > 1 {
            let salt = format!("{}{}", node.optional("salt", Node::text)?.unwrap_or(""), tries - 1);
            for (index, choice) in choices.iter_mut().enumerate() {
                let mut others = children.clone();
                others.swap_remove(index);
                let spare = self.rehashing(others, &salt, tries - 1, are_alike, node)?;
                let failover = Failover { are_alike, ..Failover::new(vec![*choice, spare]) };
                *choice = self.builder.add(Route::Failover(failover));
            }
        }
        Ok(self.builder.hash(placement, choices))
    }

    /// Sends every request to one child, and never fails over.
    pub(super) fn only(
        &mut self,
        mut children: Vec<RouteId>,
        index: usize,
        are_alike: bool,
    ) -> RouteId {
        children.rotate_left(index);
        self.builder.branch(children, |children| {
            Route::Failover(Failover { are_alike, max_children: 1, ..Failover::new(children) })
        })
    }
}
