//! mcrouter's JSON, with its comments and trailing commas.

mod failover;
mod fields;
mod handles;
mod hashing;
pub mod macros;
mod modifiers;
mod node;
mod pools;
mod selectors;
mod servers;
mod shadows;
mod spreading;
mod throttles;

#[cfg(test)]
mod tests;

use std::collections::HashMap;

use serde_json_lenient::Value;

use super::builder::TreeBuilder;
use super::roots::{Cluster, UnknownPrefix};
use super::route::RouteId;
use super::{ConfigError, Environment, Resolve, Topology};
use node::{Node, Result};

const DEFAULT_HOME: &str = ".";

struct Compiler<'j, 'b> {
    builder: TreeBuilder<'b>,
    home: Cluster,
    pool_definitions: HashMap<&'j str, Node<'j>>,
    pools: HashMap<&'j str, pools::CompiledPool<'j>>,
    handle_definitions: HashMap<&'j str, Node<'j>>,
    handles: HashMap<&'j str, Vec<RouteId>>,
    /// How deep the handle in the making lies. Names can form a circle.
    depth: usize,
}

fn parse(text: &str) -> Result<Value> {
    serde_json_lenient::from_str(text).map_err(|error| {
        let message = error.to_string();
        let cause = message.rsplit_once(" at line ").map_or(&message[..], |(cause, _)| cause);
        ConfigError::new(format!("line {}, column {}", error.line(), error.column()), cause)
    })
}

/// `text` has had its macros expanded.
pub fn compile(text: &str, environment: &Environment, resolve: Resolve) -> Result<Topology> {
    let value = parse(text)?;
    let top = Node::top(&value);
    let default_home = || Cluster { region: DEFAULT_HOME.into(), name: DEFAULT_HOME.into() };
    let mut compiler = Compiler {
        builder: TreeBuilder::new(environment, resolve),
        home: environment.home.clone().unwrap_or_else(default_home),
        pool_definitions: definitions(top.get("pools"))?.into_iter().collect(),
        pools: HashMap::new(),
        handle_definitions: HashMap::new(),
        handles: HashMap::new(),
        depth: 0,
    };
    compiler.check_fields(&top, &["pools", "route", "routes", "named_handles"])?;
    top.optional("named_handles", |section| compiler.define_handles(section))?;
    let roots = compiler.roots(&top)?;
    let home = roots.iter().find(|(cluster, _)| *cluster == compiler.home);
    let may_choose = environment.is_only_checking && environment.home.is_none();
    if may_choose && home.is_none() {
        compiler.warn(&top, "a router with this file needs one of its aliases as --route-prefix");
    }
    let Some(&(_, home_route)) = home.or(roots.first().filter(|_| may_choose)) else {
        let cause =
            format!("none has the alias {}, which is this router's --route-prefix", compiler.home);
        return Err(ConfigError::new("routes", cause));
    };
    compiler.builder.finish((Some(&compiler.home), home_route), roots, UnknownPrefix::HasNoRoute)
}

/// From an object by name, or from a list of objects with a `name` each.
fn definitions(section: Option<Node<'_>>) -> Result<Vec<(&str, Node<'_>)>> {
    match section {
        None => Ok(Vec::new()),
        Some(list) if list.value.is_array() => list
            .items()?
            .into_iter()
            .map(|item| Ok((item.require("name")?.text()?, item)))
            .collect(),
        Some(object) => object.entries(),
    }
}

impl<'j> Compiler<'j, '_> {
    fn define_handles(&mut self, section: &Node<'j>) -> Result<()> {
        for (name, handle) in definitions(Some(section.clone()))? {
            self.handle_definitions.entry(name).or_insert_with(|| handle.clone());
            // mcrouter builds all of a list at once, so any handle inside it can be used by name.
            if section.value.is_array() {
                self.define_names_in(&handle);
            }
        }
        Ok(())
    }

    fn roots(&mut self, top: &Node<'j>) -> Result<Vec<(Cluster, RouteId)>> {
        let mut aliased = Vec::new();
        match (top.get("route"), top.get("routes")) {
            (Some(route), None) => return Ok(vec![(self.home.clone(), self.route(&route)?)]),
            (None, Some(list)) if list.value.is_array() => {
                for entry in list.items()? {
                    self.check_fields(&entry, &["aliases", "route"])?;
                    let route = self.route(&entry.require("route")?)?;
                    for alias in entry.require("aliases")?.items()? {
                        aliased.push((alias.text()?, route, alias));
                    }
                }
            }
            (None, Some(object)) => {
                for (alias, route) in object.entries()? {
                    aliased.push((alias, self.route(&route)?, route));
                }
            }
            _ => return Err(top.error("it needs either \"route\" or \"routes\"")),
        }
        let mut roots: Vec<(Cluster, RouteId)> = Vec::new();
        for (alias, route, place) in aliased {
            let cluster = alias.parse().map_err(|cause: String| place.error(cause))?;
            match roots.iter_mut().find(|(other, _)| *other == cluster) {
                Some((_, earlier)) => {
                    *earlier = route;
                    self.warn(&place, &format!("it replaces an earlier route for {alias:?}"));
                }
                None => roots.push((cluster, route)),
            }
        }
        Ok(roots)
    }
}
