//! What a session starts with.

use std::{net::IpAddr, sync::Arc};

use super::{origin_terms::EdgeRules, rules::Rules};
use crate::{
    message::{Digest, Opening, Terms},
    policy::RetryBudget,
    rules::Players,
};

/// What the sessions of one proxy have in common.
#[derive(Debug)]
pub struct Shared {
    /// The scope keeps this proxy's records apart from those of others in the same store.
    pub scope: Digest,
    pub retry_budget: Arc<RetryBudget>,
    pub players: Players,
    pub(super) edge_rules: EdgeRules,
}

impl Shared {
    pub fn new(scope: Digest) -> Self {
        Self {
            scope,
            retry_budget: Arc::default(),
            players: Players::default(),
            edge_rules: EdgeRules::default(),
        }
    }
}

#[derive(Clone)]
pub struct Setup<'a> {
    pub rules: Arc<Rules>,
    pub shared: Arc<Shared>,
    pub opening: &'a Opening,
    /// The client's address, or for IPv6 that of its network.
    pub address: IpAddr,
    /// Whether the client comes over a link, which makes this an origin's session.
    pub linked: bool,
    /// The origin's terms, which make this an edge's session.
    pub terms: Option<Terms>,
    pub seed: u64,
}
