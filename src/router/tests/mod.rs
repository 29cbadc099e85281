//! Each test drives two cores' routers in virtual time.

mod chaos;
mod cluster_chaos;
mod failure;
mod handles;
mod migrations;
mod moves;
mod replicas;
mod rewriting;
mod routes;
mod server;
mod several;
mod spools;
mod world;

const ONE: &str = "pool.default.servers = ['a:1']";
const WITH_GUTTER: &str = "
    pool.default = { servers = ['a:1'], gutter = 'gutter' }
    pool.gutter = { servers = ['g:1'], max_ttl = '3s' }";
