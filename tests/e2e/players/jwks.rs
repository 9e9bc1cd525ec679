//! Tokens whose keys come from a JSON Web Key Set.

use std::sync::{Arc, Mutex};

use data_encoding::BASE64URL_NOPAD;
use jsonwebtoken::{Algorithm, EncodingKey, Header};

use super::{identity::is_ann, log_in};
use crate::support::*;

struct Signer {
    id: &'static str,
    pair: rcgen::KeyPair,
}

impl Signer {
    fn new(id: &'static str) -> Self {
        Self { id, pair: rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap() }
    }

    fn jwk(&self) -> Value {
        let [x, y] =
            [1..33, 33..65].map(|at| BASE64URL_NOPAD.encode(&self.pair.public_key_raw()[at]));
        json!({ "kid": self.id, "kty": "EC", "crv": "P-256", "alg": "ES256", "x": x, "y": y })
    }

    fn ann(&self) -> String {
        self.ann_under(self.id)
    }

    fn ann_under(&self, id: &str) -> String {
        let mut header = Header::new(Algorithm::ES256);
        header.kid = Some(id.into());
        let key = EncodingKey::from_ec_pem(self.pair.serialize_pem().as_bytes()).unwrap();
        jsonwebtoken::encode(&header, &json!({ "sub": "ann" }), &key).unwrap()
    }
}

/// Serves a key set, and counts its fetches.
#[derive(Clone, Default)]
struct Issuer(Arc<Mutex<(Value, usize)>>);

impl Issuer {
    fn serve(&self) -> String {
        let (issuer, server) = (self.clone(), Server::start());
        let url = format!("http://{}/keys?secret=hunter2", server.address());
        tokio::spawn(async move {
            loop {
                let mut connection = http::Connection::serve(server.accept_whenever().await);
                while let Some(exchange) = connection.next().await {
                    let (keys, fetches) = &mut *issuer.0.lock().unwrap();
                    *fetches += 1;
                    let body = json!({ "keys": keys }).to_string();
                    exchange.respond(http::response(200, http::body(body)));
                }
            }
        });
        url
    }

    fn publish(&self, keys: Value) {
        self.0.lock().unwrap().0 = keys;
    }
}

fn rules(jwks: &str) -> String {
    format!(
        "protocol = 'json-rpc'\nplayer = {{ query = 'token', jwt = {{ jwks = '{jwks}' }} }}
         [[proxy.route]]\nmatch = 'buy'\ndedup = {{ by = 'content', window = '1h' }}"
    )
}

async fn let_ann_buy(rig: &Rig, token: &str) {
    let (mut client, mut server) = rig.connect_to(&format!("/?token={token}")).await;
    assert_runs(&mut client, &mut server, request(1, "buy"), "sword").await;
}

#[tokio::test]
async fn a_file_s_keys_are_picked_by_id_and_follow_the_file() {
    let [first, second, sealing, next] = ["first", "second", "sealing", "next"].map(Signer::new);
    let mut for_encryption = sealing.jwk();
    for_encryption["use"] = "enc".into();
    let keys = json!({ "keys": [{ "kty": "new" }, first.jwk(), second.jwk(), for_encryption] });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("\u{feff}{keys:#}").replace('\n', "\r\n")).unwrap();
    let rig = Rig::start(Mode::Solo, &rules(file.path().to_str().unwrap())).await;
    let_ann_buy(&rig, &first.ann()).await;

    assert!(is_ann(&rig, &second.ann()).await);
    for token in [second.ann_under("first"), sealing.ann(), next.ann()] {
        assert!(!is_ann(&rig, &token).await);
    }
    std::fs::write(&file, json!({ "keys": [next.jwk()] }).to_string()).unwrap();
    rig.sidecar.wait_for_log("reloaded").await;
    assert!(is_ann(&rig, &next.ann()).await && !is_ann(&rig, &first.ann()).await);
}

every_mode!(the_first_token_of_a_new_key_names_its_player);

async fn the_first_token_of_a_new_key_names_its_player(mode: Mode) {
    let (issuer, [old, new]) = (Issuer::default(), ["old", "new"].map(Signer::new));
    issuer.publish(json!([old.jwk()]));
    let rig = Rig::start(mode, &rules(&issuer.serve())).await;
    let_ann_buy(&rig, &old.ann()).await;

    issuer.publish(json!([new.jwk()]));
    assert!(is_ann(&rig, &new.ann()).await);
    assert!(!is_ann(&rig, &old.ann()).await);
}

#[tokio::test]
async fn a_login_message_waits_for_the_key_of_its_token() {
    let (issuer, [old, new]) = (Issuer::default(), ["old", "new"].map(Signer::new));
    issuer.publish(json!([old.jwk()]));
    let player = format!("player = {{ field = '/params/token', jwt.jwks = '{}' }}", issuer.serve());
    let buy = "[[proxy.route]]\nmatch = 'buy'\ndedup = { by = 'content', window = '1h' }";
    let rig = Rig::start(Mode::Solo, &super::rules(&player, buy)).await;
    let (mut client, mut server, _) = log_in(&rig, &old.ann()).await;
    assert_runs(&mut client, &mut server, request(1, "buy"), "sword").await;

    issuer.publish(json!([new.jwk()]));
    let (mut client, mut server, _) = log_in(&rig, &new.ann()).await;
    client.send(request(1, "buy")).await;
    assert_eq!(client.recv().await, reply(1, "sword"));
    assert_quiet(&mut client, &mut server).await;

    let (mut client, mut server, _) = log_in(&rig, &new.ann_under("made up")).await;
    assert_runs(&mut client, &mut server, request(1, "buy"), "shield").await;
}

#[tokio::test]
async fn known_keys_outlast_a_broken_issuer_a_reload_and_made_up_ids() {
    let (issuer, signer) = (Issuer::default(), Signer::new("key"));
    issuer.publish(json!([signer.jwk()]));
    let rig = Rig::start(Mode::Solo, &rules(&issuer.serve())).await;
    let_ann_buy(&rig, &signer.ann()).await;

    issuer.publish(json!([{ "kty": "oct", "k": "cHVibGlzaGVk" }]));
    for id in 0..50 {
        rig.connect_to(&format!("/?token={}", signer.ann_under(&id.to_string()))).await;
    }
    assert!(issuer.0.lock().unwrap().1 < 40);
    rig.sidecar.wait_for_log("holds no public key").await;
    rig.sidecar.signal("HUP").await;
    rig.sidecar.wait_for_log("reloaded").await;
    assert!(is_ann(&rig, &signer.ann()).await);
    assert!(!rig.sidecar.log().contains("hunter2"));
}

#[tokio::test]
async fn a_sidecar_is_not_ready_before_it_has_the_keys() {
    let issuer = Issuer::default();
    let (top, rules) = ("admin.listen = '127.0.0.1:0'", &rules(&issuer.serve()));
    let rig = Rig::with(Mode::Solo, Setup { top, rules, ..Setup::WS }).await;
    let admin = rig.sidecar.admin_address().await;
    let status =
        async || http::Client::connect(admin).await.send(http::get("/readyz")).await.status();
    rig.sidecar.wait_for_log("is not a JSON Web Key Set").await;
    assert_eq!(status().await, 503);
    issuer.publish(json!([Signer::new("key").jwk()]));
    eventually(async || status().await == 200).await;
}
