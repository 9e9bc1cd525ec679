//! The port on which a process takes connections from the others.

use std::{io, sync::Arc, time::Duration};

use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tokio::{
    io::{AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::timeout,
};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use super::{
    predecessors::Predecessors,
    registration::{Listing, LocalSessions},
    replica::{Answer, CERTIFIED_NAME, ForwardRequest, Holder, LOOPBACK_TIMEOUT, ReplicaAddress},
};
use crate::{
    message::Digest,
    net::{Ports, Stream, tcp, tls},
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
const HANDSHAKES_AT_ONCE: usize = 1024;

pub struct ReplicaListener {
    pub address: ReplicaAddress,
    pub credentials: Credentials,
    _task: AbortOnDropHandle<Option<()>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Credentials {
    secret: u128,
    tls: Option<KeyPair>,
}

/// Both are in PEM form.
#[derive(Clone, Serialize, Deserialize)]
struct KeyPair {
    certificate: String,
    key: String,
}

/// Where a listener looks for a session.
#[derive(Clone)]
pub struct Sources {
    pub local: Arc<LocalSessions>,
    pub predecessors: Predecessors,
    /// A process that relays to a predecessor must not exit meanwhile.
    pub clients: TaskTracker,
}

struct Acceptor {
    tls: Option<Arc<ServerConfig>>,
    secret: u128,
    sources: Sources,
}

impl Credentials {
    pub(super) fn new() -> io::Result<Self> {
        let keys = rcgen::generate_simple_self_signed([CERTIFIED_NAME.into()])
            .map_err(io::Error::other)?;
        let (certificate, key) = (keys.cert.pem(), keys.signing_key.serialize_pem());
        Ok(Self { secret: rand::random(), tls: Some(KeyPair { certificate, key }) })
    }

    pub(super) fn for_loopback() -> Self {
        Self { secret: rand::random(), tls: None }
    }
}

impl KeyPair {
    fn server_config(&self) -> Result<ServerConfig, Box<dyn std::error::Error + Send + Sync>> {
        let chain = vec![CertificateDer::from_pem_slice(self.certificate.as_bytes())?];
        Ok(ServerConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_slice(self.key.as_bytes())?)?)
    }
}

impl ReplicaListener {
    pub fn start(
        socket: TcpListener,
        (owner, host, port): (u128, String, u16),
        credentials: Credentials,
        sources: Sources,
        ports: Ports,
    ) -> io::Result<Self> {
        let (secret, keys) = (credentials.secret, credentials.tls.as_ref());
        let tls =
            keys.map(KeyPair::server_config).transpose().map_err(io::Error::other)?.map(Arc::new);
        let certificate = keys.map(|keys| keys.certificate.clone());
        let acceptor = Arc::new(Acceptor { tls, secret, sources });
        let task = tokio::spawn(ports.serve(acceptor.run(socket)));
        Ok(Self {
            address: ReplicaAddress { owner, host, port, secret, certificate },
            credentials,
            _task: AbortOnDropHandle::new(task),
        })
    }
}

impl Acceptor {
    async fn run(self: Arc<Self>, listener: TcpListener) {
        let handshakes = Arc::new(Semaphore::new(HANDSHAKES_AT_ONCE));
        let limit = if self.tls.is_some() { HANDSHAKE_TIMEOUT } else { LOOPBACK_TIMEOUT };
        while let Ok(permit) = handshakes.clone().acquire_owned().await {
            let (socket, _) = tcp::accept(&listener).await;
            if tcp::is_short_of_descriptors(&socket) {
                continue;
            }
            let acceptor = self.clone();
            tokio::spawn(async move {
                let _ = timeout(limit, acceptor.answer(socket)).await;
                drop(permit);
            });
        }
    }

    async fn answer(&self, socket: TcpStream) -> io::Result<()> {
        let mut stream: Stream = match self.tls.clone() {
            Some(config) => Box::new(tls::accept(config, socket).await?),
            None => Box::new(socket),
        };
        let request = ForwardRequest::read(&mut stream).await?;
        if !bool::from(request.secret.to_be_bytes().ct_eq(&self.secret.to_be_bytes())) {
            return send(&mut stream, Answer::Unknown).await;
        }
        match self.sources.local.get(Digest(request.name)) {
            Some(Listing::Held(accept)) => {
                send(&mut stream, Answer::Held).await?;
                accept(stream, request.client);
            }
            Some(Listing::Released(asked)) => {
                send(&mut stream, Answer::Released).await?;
                asked.cancel();
            }
            None => self.answer_for_predecessors(stream, request).await?,
        }
        Ok(())
    }

    /// Their registrations still name this port, which was theirs.
    async fn answer_for_predecessors(
        &self,
        mut stream: Stream,
        request: ForwardRequest,
    ) -> io::Result<()> {
        match self.sources.predecessors.forward(Digest(request.name), &request.client).await {
            Holder::Reached(mut holder, _) => {
                send(&mut stream, Answer::Held).await?;
                let relay = async move { copy_bidirectional(&mut stream, &mut holder).await };
                self.sources.clients.spawn(relay);
                Ok(())
            }
            Holder::Released => send(&mut stream, Answer::Released).await,
            Holder::Nobody => send(&mut stream, Answer::Unknown).await,
            Holder::Unsure => Ok(()),
        }
    }
}

async fn send(stream: &mut Stream, answer: Answer) -> io::Result<()> {
    stream.write_u8(answer as u8).await?;
    stream.flush().await
}
