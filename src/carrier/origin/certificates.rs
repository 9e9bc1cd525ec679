//! The short-lived certificates that an origin makes for its UDP socket, which edges trust by hash.
//!
//! Each is for one period of the calendar, and is kept in the store. So all replicas present the
//! same one, and an edge's UDP may reach another replica than its WebSocket did.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};

use crate::{
    message::Digest,
    net::{quic, tls},
    store::{Store, Swap, json},
};

const PERIOD: Duration = Duration::from_hours(5 * 24);
/// A certificate is valid for this long before and after its period, for devices whose clocks are
/// wrong. Browsers refuse one that is valid for more than 14 days in all.
const MARGIN: Duration = Duration::from_hours(4 * 24);

#[derive(Serialize, Deserialize)]
struct Certificate {
    der: Bytes,
    key: Bytes,
}

/// The certificates of the present period and of the next.
pub struct Certificates {
    store: Store,
    period: u32,
    pair: [Certificate; 2],
}

impl Certificates {
    pub async fn new(store: Store) -> Self {
        let period = period_at(SystemTime::now());
        let mut certificates = Self { store, period, pair: [period, period + 1].map(generate) };
        certificates.refresh(SystemTime::now()).await;
        certificates
    }

    /// Moves on with the calendar, and adopts what the store has. While the store cannot be
    /// reached, this process goes on with its own.
    pub async fn refresh(&mut self, now: SystemTime) {
        let period = period_at(now);
        if period == self.period + 1 {
            self.pair.swap(0, 1);
            self.pair[1] = generate(period + 1);
        } else if period != self.period {
            self.pair = [period, period + 1].map(generate);
        }
        self.period = period;
        for (own, period) in self.pair.iter_mut().zip(period..) {
            let key = Digest::of([b"udp certificate".as_slice(), &period.to_be_bytes()]);
            match self.store.swap(key, None, Some(json::encode(own)), 3 * PERIOD).await {
                Ok(Swap::Found(Some(stored))) => {
                    let stored = json::decode::<Certificate>(&stored);
                    if let Some(stored) = stored.filter(|it| it.server_config().is_ok()) {
                        *own = stored;
                    }
                }
                Ok(_) => {}
                Err(_) => return,
            }
        }
    }

    pub fn server_config(&self) -> Arc<ServerConfig> {
        Arc::new(self.pair[0].server_config().expect("it was made here, or checked"))
    }

    /// The next one's is announced too, for an edge that dials after the period has ended.
    pub fn hashes(&self) -> Vec<[u8; 32]> {
        self.pair.iter().map(|certificate| quic::certificate_hash(&certificate.der)).collect()
    }
}

impl Certificate {
    fn server_config(&self) -> Result<ServerConfig, rustls::Error> {
        let key = PrivatePkcs8KeyDer::from(self.key.to_vec());
        ServerConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![self.der.to_vec().into()], key.into())
    }
}

fn period_at(time: SystemTime) -> u32 {
    let elapsed = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    (elapsed.as_secs() / PERIOD.as_secs()) as u32
}

/// Browsers take only ECDSA.
fn generate(period: u32) -> Certificate {
    let generate = || {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let mut parameters = rcgen::CertificateParams::new(["tideover".to_owned()])?;
        let start = rcgen::date_time_ymd(1970, 1, 1) + PERIOD * period;
        parameters.not_before = start - MARGIN;
        parameters.not_after = start + PERIOD + MARGIN;
        let der = parameters.self_signed(&key)?.der().to_vec().into();
        Ok::<_, rcgen::Error>(Certificate { der, key: key.serialize_der().into() })
    };
    generate().expect("the system has random numbers")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn replicas_agree_and_announce_each_certificate_a_period_ahead() {
        let store = Store::memory(1 << 20);
        let mut first = Certificates::new(store.clone()).await;
        let mut second = Certificates::new(store).await;
        let announced = first.hashes();
        assert_eq!(second.hashes(), announced);

        let later = SystemTime::now() + PERIOD;
        first.refresh(later).await;
        second.refresh(later).await;
        assert_eq!(first.hashes(), second.hashes());
        assert_eq!(first.hashes()[0], announced[1]);
        assert!(!announced.contains(&first.hashes()[1]));
    }
}
