//! Tells tasks that the process is shutting down, and lets it wait for them.

use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// The first four tokens are the stages of a drain, in their order.
#[derive(Clone)]
pub struct Shutdown {
    /// Clients are still served, and should make their next connection elsewhere.
    pub leaving: CancellationToken,
    /// New clients are refused, and sessions go on. It implies `leaving`.
    pub refusing: CancellationToken,
    /// New requests are refused, and each session ends once it is idle. It implies `refusing`.
    pub draining: CancellationToken,
    /// The drain is out of time.
    pub stopping: CancellationToken,
    /// Another process has taken over the ports, and serves all new connections.
    pub replaced: CancellationToken,
    /// Each session, tunnel and handshake holds a token of this.
    pub clients: TaskTracker,
    /// The last stage of the drain waits for these tasks.
    pub tasks: TaskTracker,
    /// The tasks of the links to edges. A new session may come on a link for as long as it lasts.
    pub links: TaskTracker,
}

impl Default for Shutdown {
    fn default() -> Self {
        let draining = CancellationToken::new();
        let refusing = draining.child_token();
        let (stopping, replaced, clients, tasks, links) = Default::default();
        Self {
            leaving: refusing.child_token(),
            refusing,
            draining,
            stopping,
            replaced,
            clients,
            tasks,
            links,
        }
    }
}

impl Shutdown {
    /// Whether a client's next connection belongs elsewhere.
    pub fn is_leaving(&self) -> bool {
        self.leaving.is_cancelled() || self.replaced.is_cancelled()
    }

    /// Whether new sessions belong elsewhere.
    pub fn is_closed(&self) -> bool {
        self.refusing.is_cancelled() || self.replaced.is_cancelled()
    }

    pub async fn closed(&self) {
        self.replaced.run_until_cancelled(self.refusing.cancelled()).await;
    }
}
