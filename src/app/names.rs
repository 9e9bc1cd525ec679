//! Gives each `[[proxy]]` the name under which its records are stored.
//!
//! A proxy with no `name` is recognised by its addresses, which the store remembers. Its place in
//! the file counts only in a store that remembers nothing yet, where records are kept by place.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::{
    config::{self, Endpoint},
    message::Digest,
    net::Shutdown,
    store::{Store, StoreError, json},
};

/// The store remembers this many sets of addresses, of any replica, and forgets the oldest.
const MAX_KNOWN: usize = 1024;
/// A start waits this long for the store.
const STORE_TIMEOUT: Duration = Duration::from_secs(3);
/// A store that was down at the start is asked again this often.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Returns a name for each proxy, all different, and the handle through which it reaches its
/// records. It may leave work to `background`, whose write a drain waits for once it has begun.
pub(super) async fn resolve(
    proxies: &[config::Proxy],
    store: &Store,
    background: &mut JoinSet<()>,
    shutdown: &Shutdown,
) -> Vec<(String, Store)> {
    let file: Vec<_> = proxies.iter().map(Description::of).collect();
    let by_place = assign(&file, &mut None);
    let with_store = |names: Vec<_>| names.into_iter().map(|name| (name, store.clone())).collect();
    if !proxies.iter().any(config::Proxy::may_store) {
        return with_store(by_place);
    }
    // A folder is not made for the names alone, so they go in with its first record.
    if store.created().now_or_never().is_none() {
        let (store, tasks) = (store.clone(), shutdown.tasks.clone());
        background.spawn(async move {
            store.created().await;
            tasks.track_future(assign_in(&store, &file)).await;
        });
        return with_store(by_place);
    }
    if let Some(names) = assign_in(store, &file).await {
        return with_store(names);
    }
    // Traffic that needs no record has to flow, so the proxies start under the likeliest names.
    let guesses: Vec<_> = by_place.into_iter().map(|it| (it, CancellationToken::new())).collect();
    let handles = guesses.iter().zip(&file).map(|((name, is_confirmed), proxy)| {
        if proxy.name.is_some() {
            is_confirmed.cancel();
        }
        (name.clone(), store.locked_until(is_confirmed.clone()))
    });
    let handles = handles.collect();
    background.spawn(confirm(store.clone(), file, guesses));
    handles
}

/// Waits for the store, and unlocks it for each proxy whose name was guessed rightly. Under a wrong
/// name a proxy would miss its own records, and could find another's.
async fn confirm(store: Store, file: Vec<Description>, guesses: Vec<(String, CancellationToken)>) {
    let names = loop {
        match assign_in(&store, &file).await {
            Some(names) => break names,
            None => tokio::time::sleep(RETRY_INTERVAL).await,
        }
    };
    for ((name, proxy), (guess, is_confirmed)) in names.iter().zip(&file).zip(guesses) {
        if *name == guess {
            is_confirmed.cancel();
        } else {
            tracing::error!(
                "the proxy on {} started while the store was down, and refuses requests that need \
                 its records until a restart; give each [[proxy]] a `name`",
                proxy.addresses.listen.join(" and ")
            );
        }
    }
}

/// Names the proxies by the store's history, and updates it. Returns `None` if the store fails.
async fn assign_in(store: &Store, file: &[Description]) -> Option<Vec<String>> {
    let key = Digest::of(["proxy names"]);
    let change = |stored: Option<Bytes>| {
        let mut history = stored.and_then(|bytes| json::decode(&bytes));
        let names = assign(file, &mut history);
        (Some(json::encode(&history)), names)
    };
    let update = async {
        match store.update(key, Duration::MAX, change).await {
            // A full store still replays.
            Err(StoreError::Full) => Ok(change(store.load(key).await?).1),
            result => result,
        }
    };
    tokio::time::timeout(STORE_TIMEOUT, update).await.ok()?.ok()
}

/// Finds the running proxy that each proxy of a reloaded file stands for. Both must have the same
/// names and listeners, in any order, or else the error is the key that has changed.
pub(super) fn match_running(
    running: &[&config::Proxy],
    file: &[config::Proxy],
) -> Result<Vec<usize>, &'static str> {
    let is_bound = |new: &config::Proxy| running.iter().any(|old| old.listen == new.listen);
    if running.len() != file.len() || !file.iter().all(is_bound) {
        return Err("`listen`");
    }
    let mut positions = vec![None; file.len()];
    // Listeners on port 0 look alike, so an equal `upstream` gets the first choice.
    for needs_upstream in [true, false] {
        for (index, new) in file.iter().enumerate() {
            let is_same = |&position: &usize| {
                let old = running[position];
                (&old.name, &old.listen) == (&new.name, &new.listen)
                    && (!needs_upstream || old.upstream == new.upstream)
                    && !positions.contains(&Some(position))
            };
            positions[index] = positions[index].or((0..running.len()).find(is_same));
        }
    }
    positions.into_iter().collect::<Option<_>>().ok_or("`name`")
}

struct Description {
    name: Option<String>,
    addresses: Addresses,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Addresses {
    listen: Vec<String>,
    upstream: Vec<String>,
}

/// What the store remembers of the proxies that had no `name`.
#[derive(Default, Serialize, Deserialize)]
struct History {
    /// Lists the names that were given at each set of addresses, the latest first.
    known: Vec<(String, Addresses)>,
    /// Lists the names that were given at the latest start, in the order of its file.
    latest: Vec<String>,
    /// Counts the names that have been made up.
    serial: u64,
}

impl Description {
    fn of(proxy: &config::Proxy) -> Self {
        let sorted = |endpoints: &[Endpoint]| {
            let mut urls: Vec<_> = endpoints.iter().map(Endpoint::to_string).collect();
            urls.sort();
            urls
        };
        let addresses =
            Addresses { listen: sorted(&proxy.listen), upstream: sorted(&proxy.upstream) };
        Self { name: proxy.name.clone(), addresses }
    }
}

/// Names the proxies of a file, and adds them to the history.
fn assign(file: &[Description], history: &mut Option<History>) -> Vec<String> {
    let mut earlier = match history {
        Some(history) => history.recognise(file),
        None => (0..file.len()).map(|place| Some(place.to_string())).collect(),
    };
    let history = history.get_or_insert_default();
    history.latest.clear();
    let mut names = Vec::new();
    for (proxy, earlier) in file.iter().zip(&mut earlier) {
        if let Some(name) = &proxy.name {
            names.push(name.clone());
            continue;
        }
        earlier.take_if(|name| file.iter().any(|other| other.name.as_ref() == Some(name)));
        let name = earlier.take().unwrap_or_else(|| {
            history.serial += 1;
            // No `name` in a file may hold a space.
            format!("unnamed {}", history.serial)
        });
        let entry = (name.clone(), proxy.addresses.clone());
        history.known.retain(|known| *known != entry);
        history.known.insert(history.latest.len(), entry);
        history.latest.push(name.clone());
        names.push(name);
    }
    history.known.truncate(MAX_KNOWN);
    names
}

impl History {
    /// Returns the name that each proxy had earlier. A proxy that has since been given a `name`
    /// takes part, so that no other inherits its old records.
    fn recognise(&self, file: &[Description]) -> Vec<Option<String>> {
        let mut names: Vec<Option<String>> = vec![None; file.len()];
        let same_upstream = |a: &Addresses, b: &Addresses| a.upstream == b.upstream;
        let same_port = |a: &Addresses, b: &Addresses| {
            a.listen == b.listen && !a.listen.iter().all(|url| url.ends_with(":0"))
        };
        for is_alike in [Addresses::eq, same_upstream, same_port] {
            for (index, proxy) in file.iter().enumerate() {
                let mut candidates = self.known.iter().filter(|(name, addresses)| {
                    is_alike(addresses, &proxy.addresses)
                        && !names.iter().flatten().any(|it| it == name)
                });
                let has_rival = file.iter().zip(&names).any(|(other, name)| {
                    name.is_none()
                        && other.addresses != proxy.addresses
                        && is_alike(&other.addresses, &proxy.addresses)
                });
                if names[index].is_none() && !has_rival {
                    names[index] = candidates.next().map(|(name, _)| name.clone());
                }
            }
        }
        // Another replica may list the same proxies with addresses of its own.
        let unnamed: Vec<_> = (0..file.len()).filter(|&index| file[index].name.is_none()).collect();
        if names.iter().all(Option::is_none) && unnamed.len() == self.latest.len() {
            for (index, name) in unnamed.into_iter().zip(&self.latest) {
                names[index] = Some(name.clone());
            }
        }
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Starts with each file in turn, and returns the last one's names. A proxy is written as
    /// `LISTEN>UPSTREAM`, with `NAME=` in front if it has one.
    fn names_after(files: &[&str]) -> String {
        let describe = |text: &str| {
            let (name, text) = text.split_once('=').map_or((None, text), |(a, b)| (Some(a), b));
            let (listen, upstream) = text.split_once('>').unwrap();
            let addresses =
                Addresses { listen: vec![format!(":{listen}")], upstream: vec![upstream.into()] };
            Description { name: name.map(Into::into), addresses }
        };
        let (mut history, mut names) = (None, Vec::new());
        for file in files {
            names = assign(&file.split(' ').map(describe).collect::<Vec<_>>(), &mut history);
        }
        names.join(",")
    }

    #[test]
    fn a_proxy_keeps_its_name_and_gets_no_others() {
        for (files, expected) in [
            (&["1>a 2>b"][..], "0,1"),
            (&["1>a", "2>b 1>a"], "unnamed 1,0"),
            (&["1>a", "1>b 2>a"], "unnamed 1,0"),
            (&["1>a", "2>a 1>a"], "unnamed 1,0"),
            (&["1>a", "2>a 3>a"], "unnamed 1,unnamed 2"),
            (&["1>a", "new=2>b 1>a"], "new,0"),
            (&["1>a", "new=2>b 3>c"], "new,0"),
            (&["1>a", "2>b shop=1>a"], "unnamed 1,shop"),
            (&["shop=1>a", "2>b shop=1>a"], "unnamed 1,shop"),
            (&["1>a 2>b", "2>b 1>a"], "1,0"),
            (&["1>a 2>b", "2>d 1>c"], "1,0"),
            (&["1>a 2>b", "2>b"], "1"),
            (&["1>a 2>b", "2>b", "1>a 2>b"], "0,1"),
            (&["0>a 0>b", "0>c 0>b"], "unnamed 1,1"),
            (&["0>a 0>a", "0>a 0>a"], "0,1"),
            (&["1>a 0=2>b"], "unnamed 1,0"),
        ] {
            assert_eq!(names_after(files), expected, "{files:?}");
        }
    }

    #[test]
    fn replicas_with_addresses_of_their_own_agree() {
        assert_eq!(names_after(&["1>a", "2>b"]), "0");
        assert_eq!(names_after(&["1>a 2>b", "3>c 4>d"]), "0,1");
        assert_eq!(names_after(&["1>a 2>b", "3>c 4>d", "2>b 1>a", "4>d 3>c"]), "1,0");
    }
}
