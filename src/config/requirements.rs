//! Refuses keys that would do nothing, or harm, without some other key.

use super::{
    Scheme,
    diagnostic::{Mistake, forbid, forbid_on, is_on},
    hints::unknown,
    proxy::ProxyTable,
    route::RouteTable,
};
use crate::{protocol::OnRestart, session::Rules};

const NEEDS_LOGIN: &str = "needs a route with `login = true`, or a protocol with a handshake";

pub(super) fn check(proxy: &ProxyTable, rules: &Rules) -> Result<(), Mistake> {
    let logs_in = rules.protocol.speaks_first().is_some() || rules.has_login_route();
    let in_login = rules.names_player_in_login();
    if in_login && !logs_in {
        forbid(&proxy.player, &format!("a player's `field` {NEEDS_LOGIN}"))?;
    }
    if in_login && rules.protocol.greeting_is_verdict() && !rules.has_login_route() {
        let cause = "this protocol's server does not answer the client's handshake, so a player's \
                     `field` needs a route with `login = true`";
        forbid(&proxy.player, cause)?;
    }
    if !logs_in {
        forbid(&proxy.sequence, &format!("`sequence` {NEEDS_LOGIN}"))?;
    }
    if rules.player.is_none() {
        forbid(&proxy.sequence, "`sequence` needs a `player`")?;
        forbid_on(&proxy.solo_hold, "`solo_hold` needs a `player`, to know who has come back")?;
    }
    if proxy.endpoints().any(|endpoint| endpoint.scheme.is_stream()) {
        check_stream(proxy, rules, in_login)?;
    }
    if rules.protocol.matches_by_order() {
        let cause = "`server_envelopes` needs request ids: a resend upsets the order of replies";
        forbid(&proxy.server_envelopes, cause)?;
    }
    if rules.observe {
        forbid_active(proxy, "cannot be observed, since it changes what the two sides send")?;
    }
    if proxy.upstream.0[0].scheme == Scheme::Link {
        forbid_active(proxy, "belongs on the origin, not on an edge")?;
    }
    check_replays(proxy, rules)?;
    proxy.route.0.iter().try_for_each(|route| check_route(route, rules))
}

/// `solo_hold` and `reconnect` replay recorded messages, which is safe only with some protocols.
fn check_replays(proxy: &ProxyTable, rules: &Rules) -> Result<(), Mistake> {
    let protocol = &rules.protocol;
    if let Some(why) = protocol.hold_objection() {
        forbid_on(&proxy.solo_hold, &format!("`solo_hold` is not safe with this protocol: {why}"))?;
    }
    if let Some(why) = protocol.reconnect_objection() {
        forbid_on(&proxy.reconnect, &format!("`reconnect` is not safe with this protocol: {why}"))?;
    }
    let any_route_says = rules.routes.iter().any(|(_, route)| route.on_restart.is_some());
    if protocol.on_restart() == OnRestart::Close && !any_route_says {
        let cause = "`reconnect` needs routes with `on_restart`, since a message of this protocol may \
                     join a room that a restarted server lacks: \"replay\" for those that do, and \
                     \"skip\" for the others";
        forbid_on(&proxy.reconnect, cause)?;
    }
    Ok(())
}

fn check_stream(proxy: &ProxyTable, rules: &Rules, in_login: bool) -> Result<(), Mistake> {
    if !in_login {
        forbid(&proxy.player, "raw TCP has no query, header or cookie: name a `field`")?;
    }
    if rules.protocol.is_opaque() {
        forbid_on(&proxy.reconnect, "`reconnect` needs a `protocol`, to find whole messages")?;
    }
    forbid(&proxy.client_envelopes, "envelopes need WebSocket")?;
    forbid(&proxy.server_envelopes, "envelopes need WebSocket")
}

fn forbid_active(proxy: &ProxyTable, why: &str) -> Result<(), Mistake> {
    forbid_on(&proxy.solo_hold, &format!("`solo_hold` {why}"))?;
    forbid_on(&proxy.reconnect, &format!("`reconnect` {why}"))?;
    forbid(&proxy.sequence, &format!("`sequence` {why}"))?;
    forbid(&proxy.client_envelopes, &format!("`client_envelopes` {why}"))?;
    forbid(&proxy.server_envelopes, &format!("`server_envelopes` {why}"))
}

fn check_route(route: &RouteTable, rules: &Rules) -> Result<(), Mistake> {
    if is_on(&route.login) {
        let cause = "each connection's login must reach the server";
        forbid(&route.dedup, &format!("{cause}, so it takes no `dedup`"))?;
        forbid_on(&route.sequenced, &format!("{cause}, so it cannot be `sequenced`"))?;
        if route.accepted.is_none() && rules.protocol.speaks_first().is_none() {
            forbid_on(&route.login, "a `login` needs `accepted`: the replies that mean yes")?;
        }
        forbid(&route.on_restart, "`reconnect` always repeats the `login`: remove `on_restart`")?;
    } else {
        if route.on_restart.as_deref().is_none_or(|word| word.0 != OnRestart::Replay) {
            forbid(
                &route.accepted,
                "`accepted` needs `login = true` or `on_restart = \"replay\"`",
            )?;
        }
        let cause = "`on_return` needs `login = true`: other messages always reach the server";
        forbid(&route.on_return, cause)?;
    }
    if !rules.solo_hold {
        forbid(&route.on_return, "`on_return` needs `solo_hold = true` on its proxy")?;
    }
    if !rules.reconnect {
        forbid(&route.on_restart, "`on_restart` needs `reconnect = true` on its proxy")?;
    }
    if rules.sequence.is_none() {
        forbid_on(&route.sequenced, "`sequenced` needs a `sequence` table on its proxy")?;
    }
    if is_on(&route.sequenced) {
        forbid(&route.dedup, "a `sequenced` route has its key already, and takes no `dedup`")?;
    }
    if rules.client_envelopes.is_some() {
        forbid(
            &route.dedup,
            "with `client_envelopes` the envelope's id is the key: remove `dedup`",
        )?;
    }
    check_durable(route, rules)?;
    let resources: Vec<_> = rules.resources.iter().map(|(name, _)| name.as_str()).collect();
    let mut spent = route.spends.iter().flat_map(|spends| spends.keys());
    match spent.find(|name| !resources.contains(&name.as_str())) {
        Some(_) if resources.is_empty() => {
            forbid(&route.spends, "`spends` needs `resources` on its proxy")
        }
        Some(name) => forbid(&route.spends, &unknown("resource", name, &resources)),
        None => Ok(()),
    }
}

fn check_durable(route: &RouteTable, rules: &Rules) -> Result<(), Mistake> {
    let is_guarded = route.dedup.is_some()
        || route.spends.is_some()
        || is_on(&route.sequenced)
        || is_on(&route.login);
    let cause = if rules.player.is_none() {
        "`durable` needs a `player`, to know whose messages they are"
    } else if !route.idempotent && rules.server_envelopes.is_none() {
        "`durable` sends messages again, so it needs `idempotent = true` or `server_envelopes`"
    } else if is_guarded || rules.client_envelopes.is_some() {
        "`durable` cannot go with `dedup`, `sequenced`, `spends`, `login` or `client_envelopes`"
    } else {
        return Ok(());
    };
    forbid(&route.durable, cause)
}
