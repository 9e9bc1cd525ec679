//! What comes back from a store or from another replica, and the tokens that name players.

use std::{sync::LazyLock, time::Duration};

use bytes::Bytes;
use data_encoding::BASE64URL_NOPAD;
use jsonwebtoken::{Algorithm, EncodingKey};
use serde_json::{Value as Json, json};
use tideover::{
    cluster::ForwardRequest,
    message::{Claim, ClaimResult, Digest, Settlement},
    net::http::head,
    protocol::Codec,
    rules::Identity,
    store::Store,
};

use crate::{Target, block_on, proxy, seeds_of};

pub const RECORDS: Target = Target { name: "records", check: read_records, seeds: record_seeds };
pub const HAND_OVERS: Target =
    Target { name: "fleet", check: forward_request, seeds: forward_request_seeds };
pub const TOKENS: Target = Target { name: "tokens", check: verify, seeds: token_seeds };

const CLAIM: Claim =
    Claim { key: Digest([1; 32]), fingerprint: Digest([2; 32]), window: Duration::from_secs(60) };

fn record_seeds() -> Vec<Vec<u8>> {
    let stored = |settlement| {
        block_on(async {
            let store = Store::memory(1 << 20);
            store.claim(CLAIM).await;
            store.settle(CLAIM, settlement);
            store.flush().await;
            store.load(CLAIM.key).await.unwrap().unwrap().to_vec()
        })
    };
    let settlements =
        [Settlement::Replied("sold".into()), Settlement::Unknown, Settlement::Released];
    let packet = &b"\0\0\0\0\x02{}\x01\0\0\0\0"[..];
    let response = b"HTTP/1.1 201 Made\r\nLocation: /a\r\ncontent-length: 4\r\n\r\nsold";
    [settlements.map(stored).into(), seeds_of(&[packet, response])].concat()
}

fn read_records(input: &[u8]) {
    let bytes = Bytes::copy_from_slice(input);
    for message in Codec::saved_messages(bytes.clone()).unwrap_or_default() {
        assert!(message.bytes.len() < input.len());
    }
    if let Some(response) = head::read(bytes.clone()) {
        assert!(input.ends_with(response.body()));
    }
    block_on(async {
        let store = Store::memory(1 << 20);
        store.swap(CLAIM.key, None, Some(bytes), CLAIM.window).await.unwrap();
        match store.claim(CLAIM).await {
            ClaimResult::Replied(reply) => {
                let is_for_this = input.windows(32).any(|bytes| bytes == CLAIM.fingerprint.0);
                assert!(is_for_this && input.ends_with(&reply));
            }
            ClaimResult::Running | ClaimResult::Unavailable => panic!("the key is stuck"),
            _ => {}
        }
    });
}

fn forward_request_seeds() -> Vec<Vec<u8>> {
    let client =
        json!({ "address": "[::1]:1", "dialled": "[::1]:2", "secure": true, "linked": false });
    let visitor = json!({ "client": client, "is_certified": false, "lossy": true });
    let request = json!({ "secret": 7, "name": vec![1; 32], "visitor": visitor }).to_string();
    let request = serde_json::from_str::<ForwardRequest>(&request).unwrap().encode().unwrap();
    vec![[&request[..], b"GET /"].concat()]
}

/// A forward request leaves the connection behind it whole, and can be said again.
fn forward_request(input: &[u8]) {
    let mut rest = input;
    let Ok(request) = block_on(ForwardRequest::read(&mut rest)) else { return };
    assert_eq!(rest, &input[2 + usize::from(u16::from_be_bytes([input[0], input[1]]))..]);
    let said = request.encode().unwrap();
    assert_eq!(block_on(ForwardRequest::read(&mut &said[..])).unwrap().encode().unwrap(), said);
}

fn token_seeds() -> Vec<Vec<u8>> {
    seeds_of(&[
        r#"{"sub":"ann","exp":4000000000}"#,
        r#"{"sub":7,"nbf":1.5}"#,
        r#"{"sub":"","aud":[]}"#,
    ])
}

/// A token names the player in its claim or nobody, and nobody unless it is signed.
fn verify(claims: &[u8]) {
    static IDENTITY: LazyLock<Identity> = LazyLock::new(|| {
        proxy("player = { query = 'token', jwt = { secret = 'key' } }")
            .rules
            .player
            .clone()
            .unwrap()
    });
    let subject = |algorithm: &str, key: &[u8]| {
        let header = format!(r#"{{"alg":"{algorithm}"}}"#);
        let text = [header.as_bytes(), claims].map(|part| BASE64URL_NOPAD.encode(part)).join(".");
        let key = EncodingKey::from_secret(key).unwrap();
        let signature =
            jsonwebtoken::crypto::sign(text.as_bytes(), &key, Algorithm::HS256).unwrap();
        IDENTITY.sources[0].verifier.as_ref()?.subject(&format!("{text}.{signature}"))
    };
    assert_eq!([subject("HS256", b"other"), subject("none", b"key")], [None, None]);
    if let Some(name) = subject("HS256", b"key") {
        let claim = &serde_json::from_slice::<Json>(claims).unwrap()["sub"];
        let number = claim.as_number().map(ToString::to_string);
        assert!(!name.is_empty() && claim.as_str().or(number.as_deref()) == Some(&name));
    }
}
