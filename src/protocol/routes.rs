//! Gives routes their names, and says which route answers which.

use std::collections::{BTreeMap, BTreeSet};

use super::{Description, path::number, value::ShortBytes, view::View};

pub type Table = BTreeMap<Box<[u8]>, String>;

#[derive(Debug, Default, PartialEq)]
pub struct Routes {
    names: Table,
    /// The reply's route for each request's. A route that has a name is listed under it.
    replies: Table,
    reply_routes: BTreeSet<Box<[u8]>>,
    ignore_case: bool,
}

impl Routes {
    pub fn new(description: &Description) -> Self {
        let decimal = |route: &String| number(route).map_or(route.clone(), |n| n.to_string());
        let names: Table = (description.names.iter())
            .map(|(code, name)| (decimal(code).as_bytes().into(), name.clone()))
            .collect();
        let ignore_case = description.ignore_case.unwrap_or(false);
        let named = |route| {
            let route = decimal(route);
            fold(ignore_case, names.get(route.as_bytes()).unwrap_or(&route))
        };
        let replies: Table = (description.replies.iter())
            .map(|(request, reply)| (named(request).as_bytes().into(), named(reply)))
            .collect();
        let reply_routes = replies.values().map(|reply| reply.as_bytes().into()).collect();
        Self { names, replies, reply_routes, ignore_case }
    }

    /// Joins the route's fields with dots. A name may stand for all of that, or for the first field.
    pub fn read(&self, view: &View, learnt: Option<&Table>, route: &mut ShortBytes) {
        route.clear();
        let mut first = None;
        for part in view.shape.route.iter().filter_map(|path| view.get(path)) {
            if first.is_some() {
                route.push(b'.');
            }
            part.write_text(route);
            first.get_or_insert(route.len());
        }
        let name =
            |code: &[u8]| learnt.and_then(|names| names.get(code)).or_else(|| self.names.get(code));
        let named_prefix = |length: usize| Some((name(&route[..length])?, length));
        if let Some(first) = first
            && let Some((name, length)) = named_prefix(route.len()).or_else(|| named_prefix(first))
        {
            let code = std::mem::replace(route, ShortBytes::from_slice(name.as_bytes()));
            route.extend_from_slice(&code[length..]);
        }
        if self.ignore_case {
            route.make_ascii_lowercase();
        }
    }

    pub fn has_names(&self) -> bool {
        !self.names.is_empty()
    }

    pub fn pattern(&self, text: &str) -> String {
        fold(self.ignore_case, text)
    }

    pub fn reply_to(&self, request: &[u8]) -> Option<&str> {
        self.replies.get(request).map(String::as_str)
    }

    pub fn is_reply(&self, route: &[u8]) -> bool {
        self.reply_routes.contains(route)
    }

    /// The code that stands for a named route on the wire.
    pub fn code<'a>(&'a self, name: &'a str) -> &'a [u8] {
        let named = self.names.iter().find(|(_, known)| self.pattern(known) == name);
        named.map_or(name.as_bytes(), |(code, _)| code)
    }
}

fn fold(ignore_case: bool, text: &str) -> String {
    if ignore_case { text.to_ascii_lowercase() } else { text.into() }
}
