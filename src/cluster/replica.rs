//! Dials another replica, and asks it to take over a connection.
//!
//! Inside TLS to that replica's own certificate, the caller sends a [`ForwardRequest`] as JSON after
//! a 16-bit length. The replica answers with one byte, an [`Answer`].
//!
//! A replaced process on loopback speaks the same without TLS. All its edges dial again at an upgrade,
//! and a handshake for each with each such process would keep them waiting.

use std::{fmt, io, sync::Arc, time::Duration};

use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    time::timeout,
};

use crate::{
    message::Digest,
    net::{Stream, tcp, tls},
};

pub const CERTIFIED_NAME: &str = "replica";
/// Replicas are close to one another, and a player is waiting.
const DIAL_TIMEOUT: Duration = Duration::from_secs(1);
/// A replaced process that does not refuse the dial lives, and is only busy.
pub const LOOPBACK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaAddress {
    /// The id under which the replica keeps its pulse in the store.
    pub(super) owner: u128,
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) secret: u128,
    pub(super) certificate: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct ForwardRequest {
    pub(super) secret: u128,
    pub(super) name: [u8; 32],
    /// Replicas of different versions run side by side in a rollout, so the JSON key is fixed.
    #[serde(rename = "visitor")]
    pub(super) client: Value,
}

pub(super) enum Answer {
    Unknown = 0,
    /// The connection is taken.
    Held = 1,
    Released = 2,
}

pub enum Holder {
    Reached(Stream, ReplicaAddress),
    /// No other living process holds the session.
    Nobody,
    /// Its holder has just let go of it, with nothing under way.
    Released,
    /// The process that holds it does not answer just now.
    Unsure,
}

impl Holder {
    pub(super) fn into_stream(self) -> Option<Stream> {
        if let Self::Reached(stream, _) = self { Some(stream) } else { None }
    }
}

impl ForwardRequest {
    /// Reads no byte of the connection that follows it.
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

impl ReplicaAddress {
    pub(super) async fn forward(&self, name: Digest, client: &Value) -> io::Result<Holder> {
        let request = ForwardRequest { secret: self.secret, name: name.0, client: client.clone() }
            .encode()?;
        let ask = async {
            let mut stream = self.connect().await?;
            stream.write_all(&request).await?;
            stream.flush().await?;
            Ok(match stream.read_u8().await? {
                byte if byte == Answer::Held as u8 => Holder::Reached(stream, self.clone()),
                byte if byte == Answer::Released as u8 => Holder::Released,
                _ => Holder::Nobody,
            })
        };
        let limit = if self.certificate.is_some() { DIAL_TIMEOUT } else { LOOPBACK_TIMEOUT };
        timeout(limit, ask).await?
    }

    pub(super) async fn connect(&self) -> io::Result<Stream> {
        let tcp = tcp::connect((self.host.as_str(), self.port)).await?;
        let Some(certificate) = &self.certificate else { return Ok(Box::new(tcp)) };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::from_pem_slice(certificate.as_bytes()));
        let config = ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Box::new(tls::connect(Arc::new(config), CERTIFIED_NAME, tcp).await?))
    }
}

impl fmt::Display for ReplicaAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}
