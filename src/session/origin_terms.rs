//! What an edge's session knows of the rules that its origin applies.

use std::{sync::Arc, time::Duration};

use super::{rules::Rules, setup::Shared};
use crate::{
    message::{RouteTerms, Terms},
    policy::RouteTable,
};

#[derive(Debug)]
pub(super) struct OriginTerms {
    routes: RouteTable<RouteTerms>,
    fallback: RouteTerms,
    terms: Terms,
    /// The rules of the edge's own file.
    own: Arc<Rules>,
}

impl OriginTerms {
    pub fn new(terms: Terms, own: Arc<Rules>) -> Self {
        let Terms { timeout, dedups, .. } = terms;
        Self {
            routes: terms
                .routes
                .iter()
                .map(|route| (route.pattern.clone(), route.clone()))
                .collect(),
            fallback: RouteTerms { timeout, dedups, ..RouteTerms::default() },
            terms,
            own,
        }
    }

    pub fn set_terms(&mut self, terms: Terms) {
        *self = Self::new(terms, self.own.clone());
    }

    pub fn set_own_rules(&mut self, own: Arc<Rules>) {
        self.own = own;
    }

    /// The edge's own rules, with the protocol and the errors that they leave to the origin.
    pub fn rules(&self, shared: &Shared) -> Arc<Rules> {
        shared.edge_rules.get(&self.own, &self.terms)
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
        self.terms.keeps_ids
    }

    fn find(&self, route: &[u8]) -> &RouteTerms {
        self.routes.find(route, |_| true).map_or(&self.fallback, |(_, terms)| terms)
    }
}
