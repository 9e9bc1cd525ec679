//! `mode = "observe"`.

use crate::support::*;

every_mode!(the_rules_are_logged_and_change_nothing);

async fn the_rules_are_logged_and_change_nothing(mode: Mode) {
    let rules = "protocol = 'json-rpc'\nmode = 'observe'\nplayer = { query = 'token' }
        route = [
            { match = 'buy', dedup = { by = 'content', window = '1h' } },
            { match = 'chat', rate = '1/h', over_rate = 'close' },
            { match = 'slow', timeout = '50ms' },
        ]";
    let rig = Rig::start(mode, rules).await;
    let (mut client, mut server) = rig.connect_to("/?token=ann").await;
    for (id, method) in [(1, "buy"), (2, "buy"), (3, "chat"), (4, "chat")] {
        assert_runs(&mut client, &mut server, request(id, method), &format!("run {id}")).await;
    }
    client.send(request(5, "slow")).await;
    server.recv().await;
    for verdict in ["replayed", "rate_limited", "timeout"] {
        rig.sidecar.wait_for_log(&format!("observed: {verdict}")).await;
    }
    server.send(reply(5, "late")).await;
    assert_eq!(client.recv().await, reply(5, "late"));
    assert_quiet(&mut client, &mut server).await;
}
