//! What an edge's session knows of the rules that its origin applies.

use std::time::Duration;

use crate::{
    message::{RouteTerms, Terms},
    policy::RouteTable,
};

#[derive(Debug)]
pub(super) struct OriginTerms {
    routes: RouteTable<RouteTerms>,
    fallback: RouteTerms,
    keeps_ids: bool,
}

impl OriginTerms {
    pub fn new(Terms { timeout, dedups, keeps_ids, routes, .. }: Terms) -> Self {
        Self {
            routes: routes.into_iter().map(|route| (route.pattern.clone(), route)).collect(),
            fallback: RouteTerms { pattern: String::new(), timeout, dedups },
            keeps_ids,
        }
    }

    /// How long the edge waits for an answer. `None` is for ever.
    pub fn timeout(&self, route: &[u8]) -> Option<Duration> {
        Some(self.find(route).timeout?.saturating_add(Terms::EDGE_MARGIN))
    }

    /// Whether one of the origin's routes has this name. Only a protocol with open-ended requests
    /// is told of them all.
    pub fn has_route(&self, route: &[u8]) -> bool {
        self.routes.find(route, |_| true).is_some()
    }

    /// Whether the origin might know a request on this route as the duplicate of one that has run.
    pub fn dedups(&self, route: &[u8]) -> bool {
        self.find(route).dedups
    }

    /// Whether the origin tells duplicates by their ids, so that the edge must not change any.
    pub fn keeps_ids(&self) -> bool {
        self.keeps_ids
    }

    fn find(&self, route: &[u8]) -> &RouteTerms {
        self.routes.find(route, |_| true).map_or(&self.fallback, |(_, terms)| terms)
    }
}
