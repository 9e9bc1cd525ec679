//! TLS settings from PEM files, and handshakes over TCP.

mod platform;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{
        CryptoProvider,
        ring::{self, kx_group},
    },
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::WebPkiClientVerifier,
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::Io;

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
    #[error("this system has no trusted root certificates: install them, or set `trust`")]
    NoRoots,
}

/// The files of a certificate chain and its private key.
#[derive(Clone, Copy)]
pub struct Identity<'a> {
    pub cert: &'a Path,
    pub key: &'a Path,
}

/// With `clients`, a client may present a certificate, which must be in that file or signed by one
/// that is.
pub fn server_config(identity: Identity, clients: Option<&Path>) -> Result<ServerConfig, TlsError> {
    let verifier = match clients {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(path) => {
            WebPkiClientVerifier::builder_with_provider(roots(certificates(path)?), provider())
                .allow_unauthenticated()
                .build()
                .map_err(blame(path))?
        }
    };
    ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .with_client_cert_verifier(verifier)
        .with_single_cert(certificates(identity.cert)?, private_key(identity.key)?)
        .map_err(blame_key(identity))
}

/// A server is trusted if its certificate is in `trust`, whatever name was dialled, or is issued
/// for that name by one that is. Without `trust`, the system's roots are the issuers.
pub fn client_config(
    trust: Option<&Path>,
    identity: Option<Identity>,
) -> Result<ClientConfig, TlsError> {
    let pinned = trust.map(certificates).transpose()?;
    let issued = match trust.zip(pinned.clone()) {
        Some((path, issuers)) => {
            let builder = WebPkiServerVerifier::builder_with_provider(roots(issuers), provider());
            vec![builder.build().map_err(blame(path))? as platform::Verifier]
        }
        None => platform::verifiers(&provider()),
    };
    if issued.is_empty() {
        return Err(TlsError::NoRoots);
    }
    // For a server that insists on it.
    let mut offered = Arc::unwrap_or_clone(provider());
    offered.kx_groups.push(kx_group::SECP384R1);
    let builder = ClientConfig::builder_with_provider(offered.into())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(PinnedOrIssued {
            pinned: pinned.unwrap_or_default(),
            issued,
        }));
    match identity {
        None => Ok(builder.with_no_client_auth()),
        Some(identity) => builder
            .with_client_auth_cert(certificates(identity.cert)?, private_key(identity.key)?)
            .map_err(blame_key(identity)),
    }
}

pub async fn accept(config: Arc<ServerConfig>, tcp: TcpStream) -> io::Result<TlsStream<TcpStream>> {
    Ok(TlsAcceptor::from(config).accept(tcp).await?.into())
}

pub async fn connect(
    config: Arc<ClientConfig>,
    host: &str,
    tcp: TcpStream,
) -> io::Result<TlsStream<TcpStream>> {
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    Ok(TlsConnector::from(config).connect(name, tcp).await?.into())
}

impl Io for TlsStream<TcpStream> {
    fn socket(&self) -> Option<&TcpStream> {
        Some(self.get_ref().0)
    }
}

/// It leaves out P-384. A rustls server that has it picks it whenever the client lists it, as most
/// do, which costs a second hello and many times the processor time of X25519.
#[expect(deprecated, reason = "ring lacks post-quantum key exchange, and keeps the edge small")]
pub fn provider() -> Arc<CryptoProvider> {
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1];
    Arc::new(CryptoProvider { kx_groups, ..ring::default_provider() })
}

fn blame<E: ToString>(path: &Path) -> impl Fn(E) -> TlsError {
    move |cause| TlsError::File { path: path.to_owned(), cause: cause.to_string() }
}

fn blame_key(Identity { cert, key }: Identity) -> impl Fn(rustls::Error) -> TlsError {
    move |error| match error {
        rustls::Error::InconsistentKeys(_) => {
            blame(key)(format!("it is not the key of {}", cert.display()))
        }
        error => blame(key)(error.to_string()),
    }
}

/// A file that was pasted from YAML is indented.
fn read_pem(path: &Path) -> Result<String, TlsError> {
    let bytes = std::fs::read(path).map_err(blame(path))?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(text.trim_start_matches('\u{feff}').lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(read_pem(path)?.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(|_| blame(path)("its PEM is cut short, damaged or has lost its line breaks"))?;
    if found.is_empty() {
        return Err(blame(path)("it holds no PEM certificate"));
    }
    Ok(found)
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, TlsError> {
    // The parser's own errors can quote the key.
    PrivateKeyDer::from_pem_slice(read_pem(path)?.as_bytes())
        .map_err(|_| blame(path)("it holds no unencrypted PEM private key"))
}

fn roots(certificates: Vec<CertificateDer<'static>>) -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    Arc::new(roots)
}

#[derive(Debug)]
struct PinnedOrIssued {
    pinned: Vec<CertificateDer<'static>>,
    /// This is never empty. All of them check a handshake's signatures alike.
    issued: Vec<platform::Verifier>,
}

impl ServerCertVerifier for PinnedOrIssued {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.pinned.contains(leaf) {
            return Ok(ServerCertVerified::assertion());
        }
        let verify = |it: &platform::Verifier| it.verify_server_cert(leaf, chain, name, ocsp, now);
        let first = verify(&self.issued[0]);
        self.issued[1..].iter().fold(first, |result, next| result.or_else(|_| verify(next)))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.issued[0].verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.issued[0].verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.issued[0].supported_verify_schemes()
    }
}
