//! What an edge's session knows of the rules that its origin applies.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{credentials::LoginFilter, rules::Rules};
use crate::{
    message::{RouteTerms, Terms},
    policy::RouteTable,
    protocol::{Piece, Protocol, Template},
    rules::Route,
};

#[derive(Debug)]
pub(super) struct OriginTerms {
    routes: RouteTable<RouteTerms>,
    fallback: RouteTerms,
    terms: Terms,
    login_filter: Option<Box<LoginFilter>>,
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
            login_filter: LoginFilter::new(&terms),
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
    pub fn rules(&self, cache: &EdgeRules) -> Arc<Rules> {
        cache.get(&self.own, &self.terms)
    }

    /// Keeps a message out of the link's compression if the origin would take it for a login.
    pub fn protect_logins(&mut self, piece: &mut Piece) {
        if let Some(filter) = &mut self.login_filter {
            filter.protect_logins(piece);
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
        self.terms.keeps_ids
    }

    fn find(&self, route: &[u8]) -> &RouteTerms {
        self.routes.find(route, |_| true).map_or(&self.fallback, |(_, terms)| terms)
    }
}

/// Completes an edge's rules with the protocol and the errors that its origin has sent. It keeps the
/// last result, which nearly all the sessions of an edge share.
#[derive(Debug, Default)]
pub struct EdgeRules(Mutex<Option<Completed>>);

#[derive(Debug)]
struct Completed {
    own: Arc<Rules>,
    terms: Terms,
    rules: Arc<Rules>,
}

impl EdgeRules {
    fn get(&self, own: &Arc<Rules>, terms: &Terms) -> Arc<Rules> {
        let last = &mut *self.0.lock();
        if let Some(last) = last
            && Arc::ptr_eq(&last.own, own)
            && last.terms == *terms
        {
            return last.rules.clone();
        }
        let rules = complete(own, terms).map_or_else(|| own.clone(), Arc::new);
        *last = Some(Completed { own: own.clone(), terms: terms.clone(), rules: rules.clone() });
        rules
    }
}

/// What the edge's own file says comes first. An edge that cannot read a newer origin's description
/// still carries the messages, unread.
fn complete(own: &Rules, terms: &Terms) -> Option<Rules> {
    let exported = terms.protocol.as_ref()?;
    let protocol = if own.protocol.is_opaque() {
        Arc::new(Protocol::import(exported.clone())?)
    } else if own.protocol.exported() == Some(exported) {
        own.protocol.clone()
    } else {
        return None;
    };
    let template = |exported: &Option<Bytes>| exported.as_deref().and_then(Template::import);
    let mut rules = Rules { protocol, ..own.clone() };
    if own.fallback.error.is_none() && own.routes.is_empty() {
        rules.fallback.error = template(&terms.error);
        if terms.routes.iter().any(|route| route.error.is_some()) {
            let routes = terms.routes.iter().map(|route| {
                let error = template(&route.error).or_else(|| rules.fallback.error.clone());
                (route.pattern.clone(), Route { error, ..Route::default() })
            });
            rules.routes = routes.collect();
        }
    }
    Some(rules)
}
