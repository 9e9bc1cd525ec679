//! The port on which a replica takes connections from the others, and the way in.
//!
//! Inside TLS to the holder's own certificate, the caller sends a [`Knock`] as JSON after a 16-bit
//! length. The holder answers with one byte, 1 if it takes the connection.

use std::{fmt, io, sync::Arc, time::Duration};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use super::{Fleet, Visitor, listing::Holdings};
use crate::{
    config::Endpoint,
    message::Digest,
    transport::{Stream, tcp, tls},
};

const CERTIFIED_NAME: &str = "replica";
/// Replicas are close to one another, and a player is waiting.
const DIAL_TIMEOUT: Duration = Duration::from_secs(1);
const KNOCK_TIMEOUT: Duration = Duration::from_secs(2);
const KNOCKS_AT_ONCE: usize = 1024;

pub(super) struct Door {
    pub card: Card,
    _doorkeeper: AbortOnDropHandle<()>,
}

/// How to reach one replica.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Card {
    pub(super) owner: u128,
    host: String,
    port: u16,
    secret: u128,
    certificate: String,
}

/// What a replica says to have a connection taken over.
#[derive(Serialize, Deserialize)]
pub struct Knock {
    secret: u128,
    name: [u8; 32],
    visitor: Visitor,
}

struct Doorkeeper {
    tls: Arc<ServerConfig>,
    secret: u128,
    holdings: Arc<Holdings>,
}

impl Door {
    pub async fn open(
        fleet: &Fleet,
        (host, port): (&str, u16),
        advertise: Option<&Endpoint>,
    ) -> io::Result<Self> {
        let listener = tcp::bind(host, port).await?;
        let bound = listener.local_addr()?;
        let (host, port) = match advertise {
            Some(address) => (address.host.clone(), address.port),
            None if bound.ip().is_unspecified() => {
                (fleet.store.local_address().await?.to_string(), bound.port())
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
        let card =
            Card { owner: fleet.store.owner(), host, port, secret: rand::random(), certificate };
        let doorkeeper = Doorkeeper {
            tls: Arc::new(tls),
            secret: card.secret,
            holdings: fleet.holdings.clone(),
        };
        Ok(Self {
            card,
            _doorkeeper: AbortOnDropHandle::new(tokio::spawn(Arc::new(doorkeeper).run(listener))),
        })
    }
}

impl Doorkeeper {
    async fn run(self: Arc<Self>, listener: TcpListener) {
        let places = Arc::new(Semaphore::new(KNOCKS_AT_ONCE));
        while let Ok(place) = places.clone().acquire_owned().await {
            let (doorkeeper, (tcp, _)) = (self.clone(), tcp::accept(&listener).await);
            tokio::spawn(async move {
                let _ = timeout(KNOCK_TIMEOUT, doorkeeper.answer(tcp)).await;
                drop(place);
            });
        }
    }

    async fn answer(&self, tcp: TcpStream) -> io::Result<()> {
        let mut stream = tls::accept(self.tls.clone(), tcp).await?;
        let knock = Knock::read(&mut stream).await?;
        let is_replica = bool::from(knock.secret.to_be_bytes().ct_eq(&self.secret.to_be_bytes()));
        let host = self.holdings.host(&Digest(knock.name)).filter(|_| is_replica);
        stream.write_u8(host.is_some().into()).await?;
        stream.flush().await?;
        if let Some(host) = host {
            host(Box::new(stream), knock.visitor);
        }
        Ok(())
    }
}

impl Knock {
    /// Takes no byte of the connection that follows it.
    pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let mut json = vec![0; stream.read_u16().await?.into()];
        stream.read_exact(&mut json).await?;
        Ok(serde_json::from_slice(&json)?)
    }

    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let json = serde_json::to_vec(self)?;
        Ok([&(json.len() as u16).to_be_bytes(), &json[..]].concat())
    }
}

impl Card {
    /// `None` if the replica does not hold `name`.
    pub(super) async fn knock(&self, name: Digest, visitor: Visitor) -> io::Result<Option<Stream>> {
        let knock = Knock { secret: self.secret, name: name.0, visitor }.encode()?;
        let ask = async {
            let mut stream = self.connect().await?;
            stream.write_all(&knock).await?;
            stream.flush().await?;
            Ok((stream.read_u8().await? == 1).then_some(stream))
        };
        timeout(DIAL_TIMEOUT, ask).await?
    }

    pub(super) async fn connect(&self) -> io::Result<Stream> {
        let mut roots = RootCertStore::empty();
        roots
            .add_parsable_certificates(CertificateDer::from_pem_slice(self.certificate.as_bytes()));
        let config = ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let tcp = tcp::connect((self.host.as_str(), self.port)).await?;
        Ok(Box::new(tls::connect(Arc::new(config), CERTIFIED_NAME, tcp).await?))
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// A certificate in PEM form, and its key.
#[cfg(feature = "server")]
fn self_signed() -> io::Result<(String, PrivateKeyDer<'static>)> {
    let keys =
        rcgen::generate_simple_self_signed([CERTIFIED_NAME.into()]).map_err(io::Error::other)?;
    Ok((keys.cert.pem(), keys.signing_key.into()))
}

#[cfg(not(feature = "server"))]
fn self_signed() -> io::Result<(String, PrivateKeyDer<'static>)> {
    Err(io::Error::other("an edge inside a game joins no fleet"))
}
