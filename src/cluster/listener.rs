//! The port on which a replica takes connections from the others.

use std::{io, sync::Arc, time::Duration};

use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use subtle::ConstantTimeEq;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    registration::LocalSessions,
    replica::{ForwardRequest, ReplicaAddress},
};
use crate::{
    config::Endpoint,
    message::Digest,
    net::{tcp, tls},
    store::Store,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
const HANDSHAKES_AT_ONCE: usize = 1024;

pub struct ReplicaListener {
    pub address: ReplicaAddress,
    _task: AbortOnDropHandle<()>,
}

struct Acceptor {
    tls: Arc<ServerConfig>,
    secret: u128,
    local: Arc<LocalSessions>,
}

impl ReplicaListener {
    pub async fn bind(
        store: &Store,
        local: &Arc<LocalSessions>,
        (host, port): (&str, u16),
        advertise: Option<&Endpoint>,
    ) -> io::Result<Self> {
        let listener = tcp::bind(host, port).await?;
        let bound = listener.local_addr()?;
        let (host, port) = match advertise {
            Some(address) => (address.host.clone(), address.port),
            None if bound.ip().is_unspecified() => {
                (store.local_address().await?.to_string(), bound.port())
            }
            None => (bound.ip().to_string(), bound.port()),
        };
        tracing::info!("other replicas reach this one at {host}:{port}");

        let (certificate, key) = self_signed()?;
        let chain =
            vec![CertificateDer::from_pem_slice(certificate.as_bytes()).map_err(io::Error::other)?];
        let tls = ServerConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map_err(io::Error::other)?;
        let secret = rand::random();
        let acceptor = Arc::new(Acceptor { tls: Arc::new(tls), secret, local: local.clone() });
        Ok(Self {
            address: ReplicaAddress { owner: store.owner(), host, port, secret, certificate },
            _task: AbortOnDropHandle::new(tokio::spawn(acceptor.run(listener))),
        })
    }
}

impl Acceptor {
    async fn run(self: Arc<Self>, listener: TcpListener) {
        let handshakes = Arc::new(Semaphore::new(HANDSHAKES_AT_ONCE));
        while let Ok(permit) = handshakes.clone().acquire_owned().await {
            let (socket, _) = tcp::accept(&listener).await;
            if tcp::is_short_of_descriptors(&socket) {
                continue;
            }
            let acceptor = self.clone();
            tokio::spawn(async move {
                let _ = timeout(HANDSHAKE_TIMEOUT, acceptor.answer(socket)).await;
                drop(permit);
            });
        }
    }

    async fn answer(&self, socket: TcpStream) -> io::Result<()> {
        let mut stream = tls::accept(self.tls.clone(), socket).await?;
        let request = ForwardRequest::read(&mut stream).await?;
        let is_replica = request.secret.to_be_bytes().ct_eq(&self.secret.to_be_bytes()).into();
        let accept = if is_replica { self.local.get(Digest(request.name)) } else { None };
        stream.write_u8(accept.is_some().into()).await?;
        stream.flush().await?;
        if let Some(accept) = accept {
            accept(Box::new(stream), request.client);
        }
        Ok(())
    }
}

/// Makes a certificate in PEM form, and its key.
#[cfg(feature = "server")]
fn self_signed() -> io::Result<(String, PrivateKeyDer<'static>)> {
    let keys = rcgen::generate_simple_self_signed([super::replica::CERTIFIED_NAME.into()])
        .map_err(io::Error::other)?;
    Ok((keys.cert.pem(), keys.signing_key.into()))
}

#[cfg(not(feature = "server"))]
fn self_signed() -> io::Result<(String, PrivateKeyDer<'static>)> {
    Err(io::Error::other("an edge inside a game joins no cluster"))
}
