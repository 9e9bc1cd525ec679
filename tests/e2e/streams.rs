//! Raw TCP.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::*;

every_mode!(
    either_end_may_shut_its_write_side_and_read_on,
    the_server_may_speak_first,
    a_reset_is_not_dressed_up_as_an_end,
);
paired_modes!(a_stream_comes_through_cuts);

async fn connect(rig: &Rig) -> (TcpStream, TcpStream) {
    tokio::join!(dial(rig.address()), rig.server.accept())
}

async fn send_and_shut(from: &mut TcpStream, to: &mut TcpStream, bytes: &[u8]) {
    let sending = async {
        from.write_all(bytes).await?;
        from.shutdown().await
    };
    let mut received = Vec::new();
    soon(async { tokio::try_join!(sending, to.read_to_end(&mut received)) }).await.unwrap();
    assert!(received == bytes, "{} bytes arrived of {}", received.len(), bytes.len());
}

async fn either_end_may_shut_its_write_side_and_read_on(mode: Mode) {
    let rig = Rig::with(mode, Setup::TCP).await;
    let (mut client, mut server) = connect(&rig).await;
    send_and_shut(&mut client, &mut server, b"warm up").await;
    let descriptors = || rig.sidecars().map(Sidecar::descriptors).sum::<usize>();
    let baseline = descriptors();

    for _ in 0..3 {
        let (first, second) = (connect(&rig).await, connect(&rig).await);
        for (mut asker, mut answerer) in [first, (second.1, second.0)] {
            send_and_shut(&mut asker, &mut answerer, b"the map, please").await;
            send_and_shut(&mut answerer, &mut asker, &noise(1 << 20)).await;
        }
    }
    // A link may have moved to TCP meanwhile, with a socket at each end. A leak would be three or more.
    let carrier = if mode == Mode::Quic { 2 } else { 0 };
    eventually(async || descriptors() <= baseline + carrier).await;
}

async fn the_server_may_speak_first(mode: Mode) {
    let rig = Rig::with(mode, Setup::TCP).await;
    let (mut client, mut server) = connect(&rig).await;
    server.write_u8(7).await.unwrap();
    assert_eq!(soon(client.read_u8()).await.unwrap(), 7);
}

async fn a_reset_is_not_dressed_up_as_an_end(mode: Mode) {
    let rig = Rig::with(mode, Setup::TCP).await;
    let (first, second) = (connect(&rig).await, connect(&rig).await);
    for (mut dying, mut other) in [first, (second.1, second.0)] {
        dying.write_u8(7).await.unwrap();
        assert_eq!(soon(other.read_u8()).await.unwrap(), 7);
        dying.set_zero_linger().unwrap();
        drop(dying);
        let error = soon(other.read_u8()).await.unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
}

async fn a_stream_comes_through_cuts(mode: Mode) {
    let rig = Rig::with(mode, Setup::TCP).await;
    let (mut client, mut server) = connect(&rig).await;
    let bytes = noise(2 << 20);
    let receiving = async {
        for expected in bytes.chunks(400_000) {
            let mut piece = vec![0; expected.len()];
            client.read_exact(&mut piece).await?;
            assert!(piece == expected);
            rig.network.cut();
        }
        Ok(())
    };
    soon(async { tokio::try_join!(server.write_all(&bytes), receiving) }).await.unwrap();
}
