//! TLS settings from PEM files, and handshakes over TCP.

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
    crypto::CryptoProvider,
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
        .map_err(blame(identity.key))
}

/// A server is trusted if its certificate is in `trust`, whatever name was dialled, or is issued
/// for that name by one that is. Without `trust`, the system's roots are the issuers.
pub fn client_config(
    trust: Option<&Path>,
    identity: Option<Identity>,
) -> Result<ClientConfig, TlsError> {
    let pinned = trust.map(certificates).transpose()?;
    let issuers = pinned.clone().unwrap_or_else(|| rustls_native_certs::load_native_certs().certs);
    let issued = WebPkiServerVerifier::builder_with_provider(roots(issuers), provider())
        .build()
        .map_err(|error| trust.map_or(TlsError::NoRoots, |path| blame(path)(error)))?;
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(PinnedOrIssued {
            pinned: pinned.unwrap_or_default(),
            issued,
        }));
    match identity {
        None => Ok(builder.with_no_client_auth()),
        Some(Identity { cert, key }) => builder
            .with_client_auth_cert(certificates(cert)?, private_key(key)?)
            .map_err(blame(key)),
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
    fn reset_on_drop(&self) {
        self.get_ref().0.reset_on_drop();
    }
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, and keeps the edge small")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn blame<E: ToString>(path: &Path) -> impl Fn(E) -> TlsError {
    move |cause| TlsError::File { path: path.to_owned(), cause: cause.to_string() }
}

fn read_pem(path: &Path) -> Result<String, TlsError> {
    let text = std::fs::read_to_string(path).map_err(blame(path))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(read_pem(path)?.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(blame(path))?;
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
    issued: Arc<WebPkiServerVerifier>,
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
        self.issued.verify_server_cert(leaf, chain, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.issued.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.issued.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.issued.supported_verify_schemes()
    }
}
