//! Who a connection is, and when that is believed.

use jsonwebtoken::{Algorithm, EncodingKey, Header};

use super::{log_in, login, rules};
use crate::support::*;

const BUY: &str = "[[proxy.route]]\nmatch = 'buy'\ndedup = { by = 'content', window = '1h' }";
const SECRET: &str = "a shared secret of at least thirty-two bytes";
const YEAR_2100: u64 = 4_102_444_800;

every_mode!(
    a_reply_follows_the_player_named_in_a_login,
    nothing_cached_is_served_before_the_server_accepts
);

async fn a_reply_follows_the_player_named_in_a_login(mode: Mode) {
    let rig = Rig::start(mode, &rules("player = { field = '/params/token' }", BUY)).await;
    let (mut client, mut server, _) = log_in(&rig, "ann-secret").await;
    assert_runs(&mut client, &mut server, request(1, "buy"), "sword").await;

    let (mut client, mut server) = rig.connect().await;
    client.send(login(1, "ann-secret")).await;
    client.send(request(2, "buy")).await;
    assert_eq!(server.recv().await, login(1, "ann-secret"));
    server.send(reply(1, "welcome")).await;
    assert_eq!(client.recv_sorted(2).await, [reply(1, "welcome"), reply(2, "sword")]);
    assert_quiet(&mut client, &mut server).await;

    let (mut client, mut server, _) = log_in(&rig, "bob-secret").await;
    assert_runs(&mut client, &mut server, request(1, "buy"), "shield").await;
}

async fn nothing_cached_is_served_before_the_server_accepts(mode: Mode) {
    let rig = Rig::start(mode, &rules("player = { query = 'token' }", BUY)).await;
    let (mut client, mut server, _) = log_in(&rig, "revoked").await;
    assert_runs(&mut client, &mut server, request(1, "buy"), "sword").await;

    let (mut client, mut server) = rig.connect_to("/?token=revoked").await;
    client.send(login(1, "revoked")).await;
    client.send(request(2, "buy")).await;
    assert_eq!(server.recv().await, login(1, "revoked"));
    server.send(json!({ "id": 1, "error": { "code": 401 } })).await;
    assert_eq!(server.recv().await, request(2, "buy"));
}

#[tokio::test]
async fn a_request_in_the_logins_batch_waits_for_the_verdict() {
    let rig = Rig::start(Mode::Solo, &rules("player = { field = '/params/token' }", BUY)).await;
    let (mut client, mut server, _) = log_in(&rig, "ann").await;
    assert_runs(&mut client, &mut server, request(1, "buy"), "sword").await;

    let (mut client, mut server) = rig.connect().await;
    client.send(json!([login(1, "ann"), request(2, "buy")])).await;
    assert_eq!(server.recv().await, json!([login(1, "ann")]));
    server.send(json!([reply(1, "welcome")])).await;
    assert_eq!(client.recv().await, json!([reply(1, "welcome")]));
    assert_eq!(client.recv().await, json!([reply(2, "sword")]));
    assert_quiet(&mut client, &mut server).await;
}

#[tokio::test]
async fn a_login_with_no_verdict_ends_the_earlier_one() {
    let keys = "player = { field = '/params/token' }
        [[proxy.route]]
        match = 'login'
        when = { '/params/token' = 'bob' }
        login = true
        accepted = { '/result' = { present = true } }
        timeout = '1s'";
    let rig = Rig::start(Mode::Solo, &rules(keys, BUY)).await;
    let (mut client, mut server, _) = log_in(&rig, "ann").await;
    client.send(login(1, "bob")).await;
    assert_eq!(server.recv().await, login(1, "bob"));
    assert_failure(&client.recv().await, 1, "timeout", "unknown");
    server.send(reply(1, "welcome, late")).await;
    assert_runs(&mut client, &mut server, request(2, "buy"), "Bob's shield").await;

    let (mut client, mut server, _) = log_in(&rig, "ann").await;
    assert_runs(&mut client, &mut server, request(1, "buy"), "Ann's sword").await;
}

#[tokio::test]
async fn a_request_that_duplicates_a_notification_is_answered() {
    let rig = Rig::start(Mode::Solo, &rules("", BUY)).await;
    let (mut client, mut server) = rig.connect().await;
    client.send(r#"[{"method":"buy"},{"method":"buy","id":1}]"#).await;
    assert_eq!(server.recv().await, json!([{ "method": "buy" }]));
    assert_failure(&client.recv().await[0], 1, "already_executed", "unknown");
}

fn token(algorithm: Algorithm, key: &EncodingKey, claims: Value) -> String {
    jsonwebtoken::encode(&Header::new(algorithm), &claims, key).unwrap()
}

/// Whether a purchase under this token gets the reply that is cached for Ann.
pub async fn is_ann(rig: &Rig, token: &str) -> bool {
    let (mut client, mut server) = rig.connect_to(&format!("/?token={token}")).await;
    client.send(request(1, "buy")).await;
    tokio::select! {
        answer = client.recv() => answer == reply(1, "sword"),
        _ = server.recv() => false,
    }
}

#[tokio::test]
async fn only_a_valid_token_names_its_player() {
    let player =
        format!("player = {{ query = 'token', jwt = {{ claim = 'uid', secret = '{SECRET}' }} }}");
    let rig = Rig::start(Mode::Solo, &format!("protocol = 'json-rpc'\n{player}\n{BUY}")).await;
    let signed = |secret: &str, claims| {
        token(Algorithm::HS256, &EncodingKey::from_secret(secret.as_bytes()).unwrap(), claims)
    };
    let first = signed(SECRET, json!({ "uid": "ann", "exp": YEAR_2100 }));
    let (mut client, mut server) = rig.connect_to(&format!("/?token={first}")).await;
    assert_runs(&mut client, &mut server, request(1, "buy"), "sword").await;

    assert!(is_ann(&rig, &signed(SECRET, json!({ "uid": "ann", "exp": YEAR_2100 + 1 }))).await);
    let unsigned = format!("eyJhbGciOiJub25lIn0.{}.", first.split('.').nth(1).unwrap());
    for other in [
        signed(SECRET, json!({ "uid": "bob" })),
        signed(SECRET, json!({ "uid": "ann", "exp": 1 })),
        signed(SECRET, json!({ "uid": "ann", "aud": "another game" })),
        signed(&SECRET.to_uppercase(), json!({ "uid": "ann" })),
        unsigned,
        "ann".into(),
    ] {
        assert!(!is_ann(&rig, &other).await, "{other}");
    }
    assert!(!rig.sidecar.log().contains(SECRET) && !rig.sidecar.log().contains(&first));
}

#[tokio::test]
async fn a_token_is_verified_with_a_public_key() {
    let (pair, folder) =
        (rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap(), tempfile::tempdir().unwrap());
    let path = folder.path().join("public.pem");
    std::fs::write(&path, pair.public_key_pem()).unwrap();
    let player =
        format!("player = {{ query = 'token', jwt = {{ key = {path:?}, issuer = 'us' }} }}");
    let rig = Rig::start(Mode::Solo, &format!("protocol = 'json-rpc'\n{player}\n{BUY}")).await;
    let key = EncodingKey::from_ed_pem(pair.serialize_pem().as_bytes()).unwrap();
    let ann = |round: u8| json!({ "sub": "ann", "iss": "us", "round": round });
    let first = token(Algorithm::EdDSA, &key, ann(1));
    let (mut client, mut server) = rig.connect_to(&format!("/?token={first}")).await;
    assert_runs(&mut client, &mut server, request(1, "buy"), "sword").await;

    assert!(is_ann(&rig, &token(Algorithm::EdDSA, &key, ann(2))).await);
    assert!(!is_ann(&rig, &token(Algorithm::EdDSA, &key, json!({ "sub": "ann" }))).await);
    let public_as_secret = EncodingKey::from_secret(pair.public_key_pem().as_bytes()).unwrap();
    assert!(!is_ann(&rig, &token(Algorithm::HS256, &public_as_secret, ann(3))).await);
}

#[tokio::test]
async fn every_key_of_a_rotation_verifies_and_any_other_is_reported() {
    let pairs = [
        &rcgen::PKCS_ED25519,
        &rcgen::PKCS_ECDSA_P256_SHA256,
        &rcgen::PKCS_ED25519,
        &rcgen::PKCS_ED25519,
    ]
    .map(|algorithm| rcgen::KeyPair::generate_for(algorithm).unwrap());
    let folder = tempfile::TempDir::new().unwrap();
    let (path, keys) =
        (folder.path().join("keys.pem"), pairs.each_ref().map(|it| it.public_key_pem()));
    let file = format!("\u{feff}{}# the next two\n{}{}", keys[0], keys[1], keys[2]);
    std::fs::write(&path, file.replace('\n', "\r\n")).unwrap();
    let player = format!("player = {{ query = 'token', jwt = {{ key = {path:?} }} }}");
    let rig = Rig::start(Mode::Solo, &format!("protocol = 'json-rpc'\n{player}\n{BUY}")).await;
    let signed = |index: usize| {
        let (pem, ann) = (pairs[index].serialize_pem(), json!({ "sub": "ann" }));
        if index == 1 {
            token(Algorithm::ES256, &EncodingKey::from_ec_pem(pem.as_bytes()).unwrap(), ann)
        } else {
            token(Algorithm::EdDSA, &EncodingKey::from_ed_pem(pem.as_bytes()).unwrap(), ann)
        }
    };
    let (mut client, mut server) = rig.connect_to(&format!("/?token={}", signed(0))).await;
    assert_runs(&mut client, &mut server, request(1, "buy"), "sword").await;

    assert!(is_ann(&rig, &signed(1)).await && is_ann(&rig, &signed(2)).await);
    assert!(!rig.sidecar.log().contains("names no player"));
    assert!(!is_ann(&rig, &signed(3)).await);
    rig.sidecar.wait_for_log("token_signature").await;
}
