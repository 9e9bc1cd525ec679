//! What a process starts with besides its configuration.

use crate::{
    cluster::{Credentials, Predecessors},
    net::Ports,
};

/// The default is for a process that takes no part in upgrades.
#[derive(Default)]
pub struct Inheritance {
    pub ports: Ports,
    pub predecessors: Option<Predecessors>,
    /// Other replicas know the port of `[fleet]` by these.
    pub fleet: Option<Credentials>,
}

impl Inheritance {
    /// For a process that has replaced none, and may be replaced.
    pub fn first() -> Self {
        let predecessors = Some(Predecessors::default());
        Self { ports: Ports::inherit(Vec::new()), predecessors, fleet: None }
    }
}
