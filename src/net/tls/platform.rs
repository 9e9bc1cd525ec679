//! Trusts the certificates that the operating system trusts.

use std::sync::Arc;

use rustls::{client::danger::ServerCertVerifier, crypto::CryptoProvider};

/// These systems are asked about each certificate. iOS has no list of roots that an app can read,
/// and Windows fetches a root only when it first needs it.
#[cfg(any(windows, target_vendor = "apple"))]
pub fn verifier(provider: Arc<CryptoProvider>) -> Option<Arc<dyn ServerCertVerifier>> {
    Some(Arc::new(rustls_platform_verifier::Verifier::new(provider).ok()?))
}

/// Returns `None` if the system has no roots.
#[cfg(not(any(windows, target_vendor = "apple")))]
pub fn verifier(provider: Arc<CryptoProvider>) -> Option<Arc<dyn ServerCertVerifier>> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(cfg_select! {
        // Android's verifier can be reached only through Java, so its roots are read from their
        // folder. Android 14 has moved that into a module which Google Play updates.
        target_os = "android" => ["/apex/com.android.conscrypt/cacerts", "/system/etc/security/cacerts"]
            .into_iter()
            .map(|folder| rustls_native_certs::load_certs_from_paths(None, Some(folder.as_ref())).certs)
            .find(|certificates| !certificates.is_empty())?,
        _ => rustls_native_certs::load_native_certs().certs,
    });
    let builder =
        rustls::client::WebPkiServerVerifier::builder_with_provider(roots.into(), provider);
    Some(builder.build().ok()?)
}
