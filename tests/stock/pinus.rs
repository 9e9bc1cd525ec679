//! Pinus over raw TCP, for which there is a stock server but no stock client on npm.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{game::*, support::*};

fn packet(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind], &(body.len() as u32).to_be_bytes()[1..], body].concat()
}

/// The body of the next packet that is no heartbeat.
async fn next_body(client: &mut TcpStream) -> Vec<u8> {
    loop {
        let header = soon(client.read_u32()).await.unwrap();
        let mut body = vec![0; header as usize & 0xff_ffff];
        soon(client.read_exact(&mut body)).await.unwrap();
        if !body.is_empty() {
            return body;
        }
    }
}

#[tokio::test]
async fn a_duplicate_under_a_route_code_and_a_longer_id_runs_once() {
    let game = Game::start("pinus").await;
    let rules = "protocol = 'pomelo'
        [[proxy.route]]
        match = 'connector.shop.buy'
        dedup = { by = 'content', window = '10m' }";
    let rig = Rig::with(Mode::Solo, Setup { rules, server: Some(game.server), ..Setup::TCP }).await;
    let mut client = dial(rig.address()).await;
    client.write_all(&packet(1, br#"{"sys":{}}"#)).await.unwrap();
    let handshake: Value = serde_json::from_slice(&next_body(&mut client).await).unwrap();
    let code = handshake["sys"]["dict"]["connector.shop.buy"].as_u64().unwrap() as u16;
    client.write_all(&packet(2, b"")).await.unwrap();

    for id in [&[1][..], &[0xac, 2]] {
        let request = [&[1], id, &code.to_be_bytes(), b"{}"].concat();
        client.write_all(&packet(4, &request)).await.unwrap();
        assert_eq!(next_body(&mut client).await, [&[4], id, br#"{"purchases":1}"#].concat());
    }
}
