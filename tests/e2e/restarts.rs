//! A sidecar is killed and started again: nothing runs twice, and nothing is left behind.

use crate::support::*;

paired_modes!(
    a_restarted_origin_ends_its_old_sessions_visibly,
    a_restarted_edge_closes_what_it_left_behind,
    two_edges_in_one_folder_leave_each_other_alone,
);

const RULES: &str = "protocol = 'json-rpc'\nhold = '1h'\ntimeout = 'never'";

async fn a_restarted_origin_ends_its_old_sessions_visibly(mode: Mode) {
    let mut rig = Rig::start(mode, RULES).await;
    let (mut idle, _idle_server) = rig.connect().await;
    let (mut client, mut server) = rig.connect().await;
    client.send(request(1, "buy")).await;
    server.recv().await;
    rig.restart_sidecar().await;

    assert_failure(&client.recv().await, 1, "upstream_unavailable", "unknown");
    for end in [&mut client, &mut idle] {
        assert_eq!(end.recv_close().await, (1012, "tideover: session_lost".into()));
    }
    rig.server.assert_no_new_connection();
    let (mut client, mut server) = rig.connect().await;
    assert_quiet(&mut client, &mut server).await;
}

async fn a_restarted_edge_closes_what_it_left_behind(mode: Mode) {
    let mut rig = Rig::start(mode, RULES).await;
    for _ in 0..2 {
        let (mut client, mut server) = rig.connect().await;
        assert_quiet(&mut client, &mut server).await;
        rig.edge.as_mut().unwrap().restart().await;
        assert!(matches!(server.recv_message().await, None | Some(Message::Close(_))));
    }
}

async fn two_edges_in_one_folder_leave_each_other_alone(mode: Mode) {
    let rig = Rig::start(mode, RULES).await;
    let (mut client, mut server) = rig.connect().await;

    let first = rig.edge.as_ref().unwrap();
    let config = std::fs::read_to_string(first.path("tideover.toml")).unwrap();
    let state = toml::Value::from(first.path("tideover-state").display().to_string());
    let mut second = Sidecar::start(&format!("state = {state}\n{config}")).await;
    let (_other_client, mut other_server) = rig.connect_at(second.address("ws"), "/").await;
    second.restart().await;
    assert!(matches!(other_server.recv_message().await, None | Some(Message::Close(_))));
    assert_quiet(&mut client, &mut server).await;
}
