//! Finds the rules for a route name: the first pattern that matches wins, and `*` is a wildcard.

use std::fmt;

use foldhash::HashMap;

#[derive(Clone)]
pub struct RouteTable<R> {
    routes: Vec<(String, R)>,
    /// Positions in `routes`, by the text before a pattern's first `*`. A lookup then visits only
    /// the patterns that begin like the name, however many there are.
    by_prefix: HashMap<Box<[u8]>, Vec<usize>>,
    prefix_lengths: Vec<usize>,
}

impl<R> RouteTable<R> {
    /// The first route whose pattern matches `name` and that `applies`, with its position.
    pub fn find(&self, name: &[u8], mut applies: impl FnMut(&R) -> bool) -> Option<(usize, &R)> {
        let prefixes = self.prefix_lengths.iter().map_while(|&length| name.get(..length));
        let position = prefixes
            .filter_map(|prefix| self.by_prefix.get(prefix))
            .filter_map(|positions| {
                positions.iter().copied().find(|&position| {
                    let (pattern, route) = &self.routes[position];
                    matches(pattern, name) && applies(route)
                })
            })
            .min()?;
        Some((position, &self.routes[position].1))
    }

    /// The pattern and the route at a position.
    pub fn get(&self, position: usize) -> Option<(&str, &R)> {
        self.routes.get(position).map(|(pattern, route)| (pattern.as_str(), route))
    }

    pub fn is_empty(&self) -> bool {
        self.routes.is_empty()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, &R)> {
        self.routes.iter().map(|(pattern, route)| (pattern.as_str(), route))
    }
}

/// Leaves out the index, whose order is random, so that equal tables print alike.
impl<R: fmt::Debug> fmt::Debug for RouteTable<R> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.routes.fmt(formatter)
    }
}

impl<R> Default for RouteTable<R> {
    fn default() -> Self {
        Self::from_iter([])
    }
}

impl<R> FromIterator<(String, R)> for RouteTable<R> {
    fn from_iter<I: IntoIterator<Item = (String, R)>>(routes: I) -> Self {
        let routes: Vec<_> = routes.into_iter().collect();
        let mut by_prefix = HashMap::<Box<[u8]>, Vec<usize>>::default();
        for (position, (pattern, _)) in routes.iter().enumerate() {
            let prefix = pattern.split('*').next().unwrap_or_default();
            by_prefix.entry(prefix.as_bytes().into()).or_default().push(position);
        }
        let mut prefix_lengths: Vec<_> = by_prefix.keys().map(|prefix| prefix.len()).collect();
        prefix_lengths.sort_unstable();
        prefix_lengths.dedup();
        Self { routes, by_prefix, prefix_lengths }
    }
}

fn matches(pattern: &str, name: &[u8]) -> bool {
    let mut literals = pattern.split('*').map(str::as_bytes);
    let Some(rest) = name.strip_prefix(literals.next().unwrap_or_default()) else {
        return false;
    };
    let Some(last) = literals.next_back() else {
        return rest.is_empty();
    };
    rest.strip_suffix(last)
        .and_then(|middle| {
            literals.try_fold(middle, |rest, literal| {
                memchr::memmem::find(rest, literal).map(|at| &rest[at + literal.len()..])
            })
        })
        .is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, name, expected) in [
            ("buy", "buy", true),
            ("buy", "buyer", false),
            ("*", "", true),
            ("shop.*", "shop.buy.gem", true),
            ("*.buy", "shop.buy", true),
            ("a*a", "a", false),
            ("a*b*c", "a-c-b-c", true),
            ("a*b*c", "a-c", false),
        ] {
            assert_eq!(matches(pattern, name.as_bytes()), expected, "{pattern} on {name}");
        }
    }

    #[test]
    fn the_first_route_that_applies_wins() {
        let patterns = ["shop.buy", "shop.*", "shop.sell", "*"];
        let table: RouteTable<usize> = patterns.map(String::from).into_iter().zip(0..).collect();
        let find =
            |name: &str, least| table.find(name.as_bytes(), |&n| n >= least).map(|(at, _)| at);
        assert_eq!(find("shop.buy", 0), Some(0));
        assert_eq!(find("shop.sell", 0), Some(1));
        assert_eq!(find("shop.sell", 2), Some(2));
        assert_eq!(find("chat", 0), Some(3));
        assert_eq!(find("chat", 4), None);
    }
}
