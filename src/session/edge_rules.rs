//! Completes an edge's rules with the protocol and the errors that its origin has sent.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::rules::Rules;
use crate::{
    message::Terms,
    protocol::{Protocol, Template},
    rules::Route,
};

/// Keeps the last result, which nearly all the sessions of an edge share.
#[derive(Debug, Default)]
pub struct EdgeRules(Mutex<Option<Completed>>);

#[derive(Debug)]
struct Completed {
    own: Arc<Rules>,
    terms: Terms,
    rules: Arc<Rules>,
}

impl EdgeRules {
    pub(super) fn get(&self, own: &Arc<Rules>, terms: &Terms) -> Arc<Rules> {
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
