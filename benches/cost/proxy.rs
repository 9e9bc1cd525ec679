//! The proxies that are compared, and their configs.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, bail};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::rig::contender::{Contender, Launcher, edge_config, origin_config, proxy_config};
use crate::rig::process::{CONFIG, Process, require};
use crate::shape::{Front, Shape};

pub const GAME: SocketAddr = local(9000);
pub const DOOR: SocketAddr = local(7000);
const TUNNEL: SocketAddr = local(7443);
const ADMIN: SocketAddr = local(9901);
const FIRST_EDGE_PORT: u16 = 10_000;
const KCPTUN_FLAGS: &str = "--mode fast3 --ds 0 --ps 0 --nocomp --quiet";

#[derive(Clone, Copy, PartialEq, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Proxy {
    Nginx,
    Haproxy,
    /// A client and a server together, on one connection.
    Kcptun,
    /// A kcptun server alone, set as in the link benchmark, with a client for each player.
    KcptunFast3,
    #[serde(rename = "kcptun-1+2")]
    #[value(name = "kcptun-1+2")]
    KcptunTwoCopies,
    Solo,
    /// An edge and an origin together, on one link.
    Paired,
    /// An origin alone, with a link to each player's own edge.
    Origin,
}

impl fmt::Display for Proxy {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl Proxy {
    pub fn require(self) -> Result<()> {
        match self {
            Self::Nginx => require("nginx", "nginx-light"),
            Self::Haproxy => require("haproxy", "haproxy"),
            Self::Kcptun | Self::KcptunFast3 | Self::KcptunTwoCopies => {
                require("kcptun-client", "kcptun")
            }
            Self::Solo | Self::Paired | Self::Origin => Ok(()),
        }
    }

    /// Starts the processes that are measured. All but `Origin` then listen at `DOOR`.
    pub fn start(self, launcher: &Launcher, shape: &Shape) -> Result<Vec<Process>> {
        let kcptun = |role: &str, route: String| {
            launcher.start(&format!("kcptun-{role}"), &format!("{route} {KCPTUN_FLAGS}"), "")
        };
        let one_link = format!("limits = {{ sessions_per_link = {} }}\n", 2 * shape.load.players);
        let processes = match self {
            Self::Nginx => {
                vec![launcher.start("nginx", &format!("-e stderr -p . -c {CONFIG}"), &nginx(shape))]
            }
            Self::Haproxy => {
                vec![launcher.start("haproxy", &format!("-db -f {CONFIG}"), &haproxy(shape))]
            }
            Self::Kcptun => vec![
                kcptun("server", format!("-l {TUNNEL} -t {GAME}")),
                kcptun("client", format!("-l {DOOR} -r {TUNNEL}")),
            ],
            Self::KcptunFast3 | Self::KcptunTwoCopies => bail!("{self} needs a `network`"),
            Self::Solo => vec![launcher.tideover(&solo(shape))],
            Self::Paired => vec![
                launcher.tideover(&(origin_config(TUNNEL, GAME, shape.compress) + &one_link)),
                launcher.tideover(&(edge_config(DOOR, TUNNEL) + &one_link)),
            ],
            Self::Origin => vec![launcher.tideover(&origin_config(TUNNEL, GAME, shape.compress))],
        };
        processes.into_iter().collect()
    }

    /// The contender of the link benchmark that has this proxy in front of its server.
    pub fn across_a_network(self) -> Result<Contender> {
        Ok(match self {
            Self::KcptunFast3 => Contender::KcptunFast3,
            Self::KcptunTwoCopies => Contender::KcptunTwoCopies,
            Self::Origin => Contender::Paired,
            _ => bail!("{self} is not measured across a network"),
        })
    }

    /// An address that accepts connections once the proxy is up.
    pub fn listener(self) -> SocketAddr {
        if self == Self::Origin { TUNNEL } else { DOOR }
    }
}

/// Where a player finds its own edge.
pub fn edge_door(player: u32) -> SocketAddr {
    local(FIRST_EDGE_PORT + player as u16)
}

/// One process that holds these players' edges, each with its own link.
pub fn edges(launcher: &Launcher, players: &[u32]) -> Result<Process> {
    let edges = players.iter().map(|&player| edge_config(edge_door(player), TUNNEL));
    launcher.tideover(&format!("state = 'memory'\n{}", edges.collect::<String>()))
}

const fn local(port: u16) -> SocketAddr {
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), port)
}

fn solo(shape: &Shape) -> String {
    let (listen, upstream, protocol, rest) = match shape.front {
        Front::WebSocket => ("ws", "ws", shape.load.speech.preset(), ""),
        Front::Tls => {
            ("wss", "ws", "json-rpc", "tls = { cert = '../cert.pem', key = '../key.pem' }\n")
        }
        Front::Tcp => ("tcp", "tcp", "opaque", ""),
        Front::Http => ("http", "http", "opaque", ""),
    };
    let (listen, upstream) = (format!("{listen}://{DOOR}"), format!("{upstream}://{GAME}"));
    let mut config = proxy_config(&listen, &upstream, protocol) + rest + &shape.proxy + "\n";
    for number in 0..shape.unmatched_routes {
        let wildcard = if number % 2 == 0 { ".*" } else { "" };
        config += &format!("[[proxy.route]]\nmatch = 'move{number}{wildcard}'\ntimeout = '5s'\n");
    }
    if !shape.route.is_empty() {
        config += &format!("[[proxy.route]]\nmatch = 'move'\n{}\n", shape.route);
    }
    if shape.admin {
        config += &format!("[admin]\nlisten = '{ADMIN}'\n");
    }
    config
}

/// One worker, with the usual recipe for WebSocket or for kept-alive HTTP, and no access log.
fn nginx(shape: &Shape) -> String {
    // Two for each player, and room to spare: nginx closes newcomers when it runs low.
    let connections = 3 * shape.load.players;
    let tls = match shape.front {
        Front::Tls => {
            " ssl; ssl_protocols TLSv1.3; ssl_certificate ../cert.pem; ssl_certificate_key ../key.pem"
        }
        _ => "",
    };
    let connection = if shape.front == Front::Http { "''" } else { "upgrade" };
    format!(
        "daemon off; master_process off; pid pid;
        events {{ worker_connections {connections}; }}
        http {{
            access_log off;
            keepalive_requests 1000000;
            upstream game {{ server {GAME}; keepalive {connections}; keepalive_requests 1000000; }}
            server {{
                listen {DOOR}{tls};
                location / {{
                    proxy_pass http://game;
                    proxy_http_version 1.1;
                    proxy_set_header Upgrade $http_upgrade;
                    proxy_set_header Connection {connection};
                    proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
                }}
            }}
        }}"
    )
}

fn haproxy(shape: &Shape) -> String {
    let connections = shape.load.players + 100;
    let mode = if shape.front == Front::Tcp { "tcp" } else { "http\noption forwardfor" };
    format!(
        "global
            nbthread 1
            maxconn {connections}
        listen game
            mode {mode}
            timeout connect 10s
            timeout client 60s
            timeout server 60s
            bind {DOOR}
            server game {GAME}\n"
    )
}
