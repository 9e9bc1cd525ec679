//! Takes the place of `upgrade` on systems that cannot pass sockets on by a signal.

use crate::{
    app::{Inheritance, Running},
    cli::error::CliResult,
    config::Config,
};

pub struct Lineage;

pub struct Successor {
    pub pid: u32,
}

impl Lineage {
    pub async fn join() -> CliResult<(Self, Inheritance)> {
        Ok((Self, Inheritance::default()))
    }

    pub async fn take_over(&self, _: &Config, _: &Running) -> CliResult {
        Ok(())
    }

    pub async fn drain_predecessors(&self) {}

    pub async fn upgrade(&self, _: &Config, _: &Running) -> CliResult<Successor> {
        Err("upgrades need Unix".into())
    }
}

impl Successor {
    pub async fn drain_requested(&self) {
        std::future::pending().await
    }
}
