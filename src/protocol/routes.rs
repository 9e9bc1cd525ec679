//! Gives routes their names, and says which route answers which.

use std::collections::{BTreeMap, BTreeSet};

use super::{Description, packet::ShortBytes, path::number, view::View};

type Table = BTreeMap<Box<[u8]>, String>;

#[derive(Debug, Default, PartialEq)]
pub struct Routes {
    names: Table,
    /// By name, where they have one.
    replies: Table,
    reply_routes: BTreeSet<Box<[u8]>>,
}

impl Routes {
    pub fn new(description: &Description) -> Self {
        let decimal = |route: &String| number(route).map_or(route.clone(), |n| n.to_string());
        let names: Table = (description.names.iter())
            .map(|(code, name)| (decimal(code).as_bytes().into(), name.clone()))
            .collect();
        let named = |route| {
            let route = decimal(route);
            names.get(route.as_bytes()).cloned().unwrap_or(route)
        };
        let replies: Table = (description.replies.iter())
            .map(|(request, reply)| (named(request).as_bytes().into(), named(reply)))
            .collect();
        let reply_routes = replies.values().map(|reply| reply.as_bytes().into()).collect();
        Self { names, replies, reply_routes }
    }

    /// Joins the route's fields with dots. A name may stand for all of that, or for the first field.
    pub fn read(&self, view: &View) -> ShortBytes {
        let mut route = ShortBytes::new();
        let mut first = None;
        for part in view.shape.route.iter().filter_map(|path| view.get(path)) {
            route.extend(first.map(|_| b'.'));
            part.write_text(&mut route);
            first.get_or_insert(route.len());
        }
        let named = |length: usize| Some((self.names.get(&route[..length])?, &route[length..]));
        match first.and_then(|first| named(route.len()).or_else(|| named(first))) {
            Some((name, rest)) => name.bytes().chain(rest.iter().copied()).collect(),
            None => route,
        }
    }

    pub fn reply_to(&self, request: &[u8]) -> Option<&str> {
        self.replies.get(request).map(String::as_str)
    }

    pub fn is_reply(&self, route: &[u8]) -> bool {
        self.reply_routes.contains(route)
    }

    /// A route as it is on the wire.
    pub fn code<'a>(&'a self, name: &'a str) -> &'a [u8] {
        let named = self.names.iter().find(|(_, known)| *known == name);
        named.map_or(name.as_bytes(), |(code, _)| code)
    }
}
