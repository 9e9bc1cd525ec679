//! A JSON Web Key Set at a URL, which is fetched again as its issuer rotates the keys.

use std::{
    collections::HashMap,
    error::Error,
    fmt,
    sync::{Arc, LazyLock, OnceLock, Weak},
    time::{Duration, Instant},
};

use http::{
    HeaderMap, Request,
    header::{ACCEPT, CACHE_CONTROL, USER_AGENT},
};
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::keys::{self, Key};
use crate::{
    net::{
        http::{Body, ServiceClient, ServiceUrl, tokens},
        tls::TlsError,
    },
    policy::{Bucket, Rate},
    rules::MAX_KEY_WAIT,
};

/// While fetches succeed, a key that its issuer has withdrawn is trusted for up to this long.
const MAX_REFRESH: Duration = Duration::from_secs(300);
const MIN_REFRESH: Duration = Duration::from_secs(5);
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
/// Any client can name a key that does not exist, and so cause a fetch.
const FETCHES_FOR_TOKENS: Rate = Rate { count: 6, period: Duration::from_secs(30) };
/// This has room for hundreds of keys with their certificate chains.
const SIZE_LIMIT: usize = 1 << 20;

/// A reloaded configuration finds its keys here, and so is never without them.
static IN_USE: LazyLock<Mutex<HashMap<ServiceUrl, Weak<RemoteKeys>>>> =
    LazyLock::new(Mutex::default);

pub struct RemoteKeys {
    shared: Arc<Shared>,
    task: OnceLock<AbortOnDropHandle<()>>,
}

struct Shared {
    client: ServiceClient,
    state: watch::Sender<State>,
    allowance: Mutex<Bucket>,
    wanted: Notify,
}

#[derive(Default)]
struct State {
    keys: Arc<[Key]>,
    /// A fetch has been asked for, or is under way.
    is_fetching: bool,
    has_failed: bool,
}

impl RemoteKeys {
    pub(super) fn at(url: ServiceUrl) -> Result<Arc<Self>, TlsError> {
        let mut in_use = IN_USE.lock();
        in_use.retain(|_, keys| keys.strong_count() > 0);
        if let Some(keys) = in_use.get(&url).and_then(Weak::upgrade) {
            return Ok(keys);
        }
        let shared = Arc::new(Shared {
            client: ServiceClient::new(&url)?,
            state: watch::Sender::new(State { is_fetching: true, ..State::default() }),
            allowance: Mutex::new(Bucket::full(Instant::now())),
            wanted: Notify::new(),
        });
        let keys = Arc::new(Self { shared, task: OnceLock::new() });
        in_use.insert(url, Arc::downgrade(&keys));
        Ok(keys)
    }

    /// Fetches the keys now and from time to time, until this is dropped.
    pub fn follow(&self) {
        self.task.get_or_init(|| AbortOnDropHandle::new(tokio::spawn(self.shared.clone().run())));
    }

    pub fn is_loaded(&self) -> bool {
        !self.current().is_empty()
    }

    pub fn is_fetching(&self) -> bool {
        self.shared.state.borrow().is_fetching
    }

    pub(super) fn current(&self) -> Arc<[Key]> {
        self.shared.state.borrow().keys.clone()
    }

    /// Has the keys fetched for a token that names none of them. It returns the wait for that, unless
    /// there is no fetch or the issuer has been failing.
    pub(super) fn refresh(&self) -> Option<impl Future<Output = ()> + use<>> {
        let Shared { state, allowance, wanted, .. } = &*self.shared;
        state.send_if_modified(|state| {
            let starts = !state.is_fetching
                && allowance.lock().take(FETCHES_FOR_TOKENS, Instant::now()).is_ok();
            if starts {
                state.is_fetching = true;
                wanted.notify_one();
            }
            starts
        });
        let mut state = state.subscribe();
        let is_worth_waiting =
            matches!(*state.borrow(), State { is_fetching: true, has_failed: false, .. });
        is_worth_waiting.then_some(async move {
            let _ = timeout(MAX_KEY_WAIT, state.wait_for(|state| !state.is_fetching)).await;
        })
    }
}

impl Shared {
    async fn run(self: Arc<Self>) {
        loop {
            let fetched = timeout(FETCH_TIMEOUT, self.fetch()).await;
            let pause = match fetched.unwrap_or_else(|late| Err(late.into())) {
                Ok((keys, lifetime)) => {
                    self.state.send_replace(State { keys: keys.into(), ..State::default() });
                    lifetime
                }
                Err(error) => {
                    if !self.state.borrow().has_failed {
                        let url = &self.client.url;
                        tracing::warn!("cannot fetch the `jwks` at {url}, and will retry: {error}");
                    }
                    self.state.send_modify(|state| {
                        (state.is_fetching, state.has_failed) = (false, true);
                    });
                    MIN_REFRESH
                }
            };
            tokio::select! {
                () = sleep(pause) => self.state.send_modify(|state| state.is_fetching = true),
                () = self.wanted.notified() => {}
            }
        }
    }

    /// Returns the keys, and the time until they are fetched again.
    async fn fetch(&self) -> Result<(Vec<Key>, Duration), Box<dyn Error + Send + Sync>> {
        // Some firewalls in front of issuers refuse a request with no user agent.
        let request =
            Request::builder().header(ACCEPT, "application/json").header(USER_AGENT, "tideover");
        let (head, body) = self.client.send(request, Body::default()).await?.into_parts();
        let json = Limited::new(body, SIZE_LIMIT).collect().await?.to_bytes();
        let mut keys = keys::from_jwks(&json).map_err(|cause| format!("its answer {cause}"))?;
        // Whoever can fetch a secret can sign with it.
        keys.retain(|key| !key.is_shared_secret());
        if keys.is_empty() {
            return Err("its answer holds no public key".into());
        }
        Ok((keys, lifetime(&head.headers)))
    }
}

fn lifetime(headers: &HeaderMap) -> Duration {
    let max_age =
        tokens(headers, CACHE_CONTROL).find_map(|it| it.strip_prefix("max-age=")?.parse().ok());
    max_age.map_or(MAX_REFRESH, Duration::from_secs).clamp(MIN_REFRESH, MAX_REFRESH)
}

impl fmt::Debug for RemoteKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteKeys({})", self.shared.client.url)
    }
}
