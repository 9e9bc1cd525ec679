//! Applies a route's rate to one player.

use std::{net::IpAddr, time::Duration};

use http::StatusCode;
use web_time::Instant;

use super::{
    identity::Presented,
    players::{Player, Players},
    route::{OverRate, RateLimit},
};
use crate::message::Digest;

#[derive(Clone, Debug)]
pub struct RateCheck {
    player: Player,
    limit: RateLimit,
    /// Counts the secrets from the client's address that the server has refused.
    refusals: Option<Player>,
}

impl RateCheck {
    pub fn new(player: Player, limit: RateLimit) -> Self {
        Self { player, limit, refusals: None }
    }

    /// An HTTP request counts against its player, or with none against its address.
    ///
    /// Anyone can make up secrets, each with a full bucket. So the requests that the server refuses
    /// count against the address too, and a secret that it has not accepted yet needs room there.
    pub fn for_http(
        players: &Players,
        limit: RateLimit,
        presented: Option<Presented>,
        address: IpAddr,
        now: Instant,
    ) -> Self {
        let of_address =
            |kind| players.get(Digest::of([kind, &*address.to_string()]), address, now);
        match presented {
            Some(Presented { player: Some(id), is_verified, .. }) => Self {
                refusals: (!is_verified).then(|| of_address("refusals")),
                player: players.get(id, address, now),
                limit,
            },
            _ => Self::new(of_address("address"), limit),
        }
    }

    /// Takes a token, or says how long it is until there is one.
    pub fn take(&self, now: Instant) -> Result<(), Duration> {
        if let Some(refusals) = &self.refusals
            && !self.player.is_accepted(now)
        {
            refusals.take(self.limit, now)?;
            refusals.refund(self.limit);
        }
        self.player.take(self.limit, now)
    }

    pub(super) fn over(&self) -> OverRate {
        self.limit.over
    }

    pub(super) fn refund(&self) {
        self.player.refund(self.limit);
    }

    /// Notes what the server's answer says of the request's secret.
    pub fn note_status(&self, status: StatusCode, now: Instant) {
        let Some(refusals) = &self.refusals else { return };
        if status == StatusCode::UNAUTHORIZED {
            self.player.set_accepted(None);
        } else if !status.is_client_error() && !status.is_server_error() {
            self.player.set_accepted(Some(now));
        }
        if status.is_client_error() && !self.player.is_accepted(now) {
            // An empty bucket has nothing more to count.
            let _ = refusals.take(self.limit, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use http::{HeaderMap, header::AUTHORIZATION};

    use super::*;
    use crate::{
        policy::Rate,
        rules::{Identity, PlayerSource, SecretPlace},
    };

    #[test]
    fn made_up_secrets_share_a_rate_and_block_no_accepted_player() {
        let (players, now) = (Players::default(), Instant::now());
        let rate = Rate { count: 5, period: Duration::from_secs(60) };
        let limit = RateLimit { rate, over: OverRate::Refuse, bucket: 0 };
        let source = PlayerSource { place: SecretPlace::Header(AUTHORIZATION), verifier: None };
        let identity = Identity { sources: vec![source] };
        let passes = |secret: u32, host, status| {
            let headers = HeaderMap::from_iter([(AUTHORIZATION, secret.into())]);
            let presented = identity.presented(&"/".parse().unwrap(), &headers);
            let rate =
                RateCheck::for_http(&players, limit, presented, [10, 0, 0, host].into(), now);
            rate.take(now).map(|()| rate.note_status(status, now)).is_ok()
        };
        assert!((0..20).all(|honest| passes(honest, 1, StatusCode::OK)));
        assert_eq!((100..300).filter(|&it| passes(it, 1, StatusCode::UNAUTHORIZED)).count(), 5);
        assert!(passes(0, 1, StatusCode::OK) && passes(500, 2, StatusCode::OK));
    }
}
