//! Trusts the certificates that the operating system trusts.

use std::sync::Arc;

use rustls::{client::danger::ServerCertVerifier, crypto::CryptoProvider};

pub type Verifier = Arc<dyn ServerCertVerifier>;

/// A certificate is trusted if one of these accepts it. There is none if the system has no roots.
///
/// Windows has both. Its list lacks a root that it has never needed, and its verifier may wait for
/// the network, and under Wine refuses a certificate whose revocation it cannot check.
pub fn verifiers(provider: &Arc<CryptoProvider>) -> Vec<Verifier> {
    let verifiers = [
        #[cfg(not(target_vendor = "apple"))]
        listed_roots(provider),
        #[cfg(any(windows, target_vendor = "apple"))]
        system_verifier(provider),
    ];
    verifiers.into_iter().flatten().collect()
}

#[cfg(any(windows, target_vendor = "apple"))]
fn system_verifier(provider: &Arc<CryptoProvider>) -> Option<Verifier> {
    Some(Arc::new(rustls_platform_verifier::Verifier::new(provider.clone()).ok()?))
}

/// iOS has no list that an app can read.
#[cfg(not(target_vendor = "apple"))]
fn listed_roots(provider: &Arc<CryptoProvider>) -> Option<Verifier> {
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
        rustls::client::WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
    Some(builder.build().ok()?)
}
