//! Takes the place of `upgrade` on systems that cannot pass sockets on by a signal.

use std::time::Duration;

use crate::{
    app::{Inheritance, Running},
    cli::error::CliResult,
};

pub struct Lineage;

pub struct Successor {
    pub pid: u32,
}

impl Lineage {
    pub async fn join() -> CliResult<(Self, Inheritance)> {
        Ok((Self, Inheritance::default()))
    }

    pub async fn take_over(&self, _: &Running) -> CliResult {
        Ok(())
    }

    pub async fn drain_predecessors(&self) {}

    pub async fn upgrade(&self, _: &Running, _: Duration) -> CliResult<Successor> {
        Err("upgrades need Unix".into())
    }
}

impl Successor {
    pub async fn drain_requested(&self) {
        std::future::pending().await
    }
}
