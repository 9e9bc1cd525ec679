//! Traffic that gets past the routes for messages is counted.

use super::AdminPort;
use crate::support::*;

every_mode!(what_gets_past_the_routes_is_counted_by_reason);

async fn what_gets_past_the_routes_is_counted_by_reason(mode: Mode) {
    let rules = "protocol = 'phoenix'\nroute = [{ match = '*.buy', rate = '1/s' }]";
    let (rig, admin) = AdminPort::start(mode, rules).await;
    let (mut client, mut server) = rig.connect().await;
    client.send(r#"{"topic":"shop:1","event":"buy","payload":{},"ref":"1"}"#).await;
    client.send_frame(Message::binary(vec![0, 1, 2])).await;
    for _ in 0..2 {
        server.recv_message().await.unwrap();
    }

    let mut poller = http::Client::connect(rig.address()).await;
    let serve = async {
        let mut server = http::Connection::serve(rig.server.accept().await);
        server.next().await.unwrap().respond(http::response(200, http::body("")));
        server
    };
    let post = http::post("/socket/longpoll?token=t", http::body("[]"));
    let (response, _server) = tokio::join!(poller.send(post), serve);
    assert_eq!(response.status(), 200);

    for reason in ["unread_message", "unread_format", "messages_over_http"] {
        admin
            .wait_for_metric(&format!("tideover_unprotected_total{{reason=\"{reason}\"}} 1"))
            .await;
        rig.sidecar.wait_for_log(reason).await;
    }
}
