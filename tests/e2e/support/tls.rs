//! A certificate from `tideover keygen`, and stock rustls ends that use it.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tempfile::TempDir;
use tideover::net::tls::provider;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use super::{Io, soon, tideover};

/// A self-signed certificate for `localhost` and `127.0.0.1`.
pub struct Identity {
    pub folder: TempDir,
}

impl Identity {
    pub async fn generate() -> Self {
        let folder = TempDir::new().unwrap();
        let keygen = tideover(folder.path()).args(["keygen", "."]).output().await.unwrap();
        assert!(keygen.status.success(), "{keygen:?}");
        Self { folder }
    }

    /// The path of `cert.pem` or `key.pem`, quoted for TOML.
    pub fn quoted(&self, name: &str) -> String {
        toml::Value::from(self.folder.path().join(name).display().to_string()).to_string()
    }

    /// Connects to a server that must present this certificate.
    pub async fn connect<T: Io>(&self, io: T) -> io::Result<client::TlsStream<T>> {
        connect_tls(&self.certificate(), io).await
    }

    pub async fn accept<T: Io>(&self, io: T) -> io::Result<server::TlsStream<T>> {
        let key = PrivateKeyDer::from_pem_file(self.folder.path().join("key.pem")).unwrap();
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![CertificateDer::from_pem_file(self.certificate()).unwrap()], key)
            .unwrap();
        soon(TlsAcceptor::from(Arc::new(config)).accept(io)).await
    }

    pub fn certificate(&self) -> PathBuf {
        self.folder.path().join("cert.pem")
    }
}

/// Connects to a server that must present this certificate.
pub async fn connect_tls<T: Io>(certificate: &Path, io: T) -> io::Result<client::TlsStream<T>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(certificate).unwrap()).unwrap();
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    soon(TlsConnector::from(Arc::new(config)).connect("localhost".try_into().unwrap(), io)).await
}
