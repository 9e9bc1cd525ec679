//! `tideover inspect`: shows how a configuration reads captured traffic.

pub mod capture;
pub(super) mod recording;

use std::{
    fs::File,
    io::{self, BufWriter, Read, Write},
    path::PathBuf,
    sync::Arc,
};

use humantime::format_duration;

use self::capture::Connection;
use super::{error::CliResult, source::DEFAULT_FILE};
use crate::{
    config::Config,
    message::{Cause, Failure, Format, Message, Opening, Side, Upgrade},
    protocol::{Codec, Kind, Packet, Piece},
    rules::DedupBy,
    session::{Matched, Rules},
};

/// This is several times the HAR file of a long session with all its assets.
const CAPTURE_LIMIT: u64 = 1 << 30;
/// This many characters are shown of a route, an id or a message that was not read.
const EXCERPT: usize = 60;

#[derive(clap::Args)]
pub struct Inspect {
    /// The configuration file
    #[arg(short, long, value_name = "FILE", env = "TIDEOVER_CONFIG", default_value = DEFAULT_FILE)]
    config: PathBuf,
    /// Which [[proxy]] to use, counted from 1 [default: the first with a protocol]
    #[arg(long, value_name = "N")]
    proxy: Option<usize>,
    /// A file from `tideover record`, a browser's HAR file, or one message a line as text or hex, after `>` (client) or `<` (server)
    capture: PathBuf,
}

impl Inspect {
    pub fn run(self) -> CliResult {
        let config = Config::load(&self.config)?;
        let mut proxies = config.proxies.iter();
        let proxy = match self.proxy {
            Some(number) => (proxies.nth(number.wrapping_sub(1)))
                .ok_or_else(|| format!("{} has no proxy {number}", self.config.display()))?,
            None => (proxies.find(|proxy| !proxy.rules.protocol.is_opaque()))
                .ok_or_else(|| format!("no proxy in {} has a `protocol`", self.config.display()))?,
        };
        let connections = (self.read_capture(&proxy.rules))
            .map_err(|cause| format!("{}: {cause}", self.capture.display()))?;
        let opening = if proxy.listen.iter().chain(&proxy.upstream).any(|at| at.scheme.is_stream())
        {
            Opening::Stream
        } else {
            Opening::WebSocket(Upgrade { target: "/".parse()?, headers: Default::default() })
        };
        let mut out = BufWriter::new(io::stdout().lock());
        for connection in connections {
            let codec =
                Codec::new(proxy.rules.protocol.clone(), &opening, proxy.rules.limits.message);
            match (Table { out: &mut out, rules: &proxy.rules, codec }).write(connection) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
                written => written?,
            }
        }
        Ok(out.flush()?)
    }

    fn read_capture(&self, rules: &Rules) -> CliResult<Vec<Connection>> {
        let mut text = String::new();
        File::open(&self.capture)?.take(CAPTURE_LIMIT + 1).read_to_string(&mut text)?;
        if text.len() as u64 > CAPTURE_LIMIT {
            return Err("the file is larger than 1 GiB".into());
        }
        Ok(capture::parse(&text, &rules.protocol)?)
    }
}

/// The table for one connection.
struct Table<'a, W> {
    out: W,
    rules: &'a Arc<Rules>,
    codec: Codec,
}

impl<W: Write> Table<'_, W> {
    fn write(mut self, connection: Connection) -> io::Result<()> {
        if let Some(url) = connection.url {
            writeln!(self.out, "{}", url.escape_debug())?;
        }
        self.row(["#", "from", "kind", "route", "id", "rule"])?;
        for (number, from, message) in connection.messages {
            self.codec.feed(from, message);
            loop {
                let packets = match self.codec.next(from) {
                    Ok(Some(Piece::One(packet))) => vec![packet],
                    Ok(Some(Piece::Batch { members, .. })) => members,
                    Ok(None) => break,
                    Err(reason) => {
                        return writeln!(self.out, "{number:>5}  the session ends here: {reason}");
                    }
                };
                packets.iter().try_for_each(|packet| self.packet(number, from, packet))?;
            }
        }
        for side in Side::BOTH {
            if let Some(rest) = self.codec.remainder(side) {
                self.note(
                    &format!("the {} ends in mid-message", name(side)),
                    &excerpt(&show(&rest)),
                )?;
            }
        }
        Ok(())
    }

    fn packet(&mut self, number: usize, from: Side, packet: &Packet) -> io::Result<()> {
        let is_ruled = matches!(packet.kind, Kind::Request | Kind::Notification | Kind::Unknown);
        let is_request = from == Side::Client && packet.kind == Kind::Request;
        let route =
            Matched::find(self.rules, packet.route(), |when| self.codec.matches(packet, when));
        let rule = if from == Side::Client && is_ruled {
            let is_unnamed = route.position().is_none();
            describe(&route, is_request && !(is_unnamed && self.codec.is_open_ended(packet)))
        } else {
            "-".into()
        };
        let route_name = excerpt(&String::from_utf8_lossy(packet.route()));
        let id = excerpt(&packet.id.as_ref().map(ToString::to_string).unwrap_or_default());
        self.row([&number.to_string(), name(from), packet.kind.label(), &route_name, &id, &rule])?;
        if packet.kind == Kind::Unknown {
            self.note("passes unread", &excerpt(&show(&packet.message)))?;
        }
        if !is_request {
            return Ok(());
        }
        let (address, failure) = (self.codec.address(packet), Failure::unknown(Cause::Timeout));
        let error = self.codec.error(&address, failure, route.error.as_ref(), &[]);
        self.note(
            "error",
            &error.map_or("none can be written".into(), |error| show(&error.message)),
        )
    }

    fn row(&mut self, [number, from, kind, route, id, rule]: [&str; 6]) -> io::Result<()> {
        writeln!(self.out, "{number:>5}  {from:6}  {kind:16}  {route:24}  {id:10}  {rule}")
    }

    fn note(&mut self, label: &str, text: &str) -> io::Result<()> {
        writeln!(self.out, "{:15}{label}: {}", "", text.trim_end())
    }
}

fn describe(route: &Matched, can_time_out: bool) -> String {
    let timeout = if can_time_out { route.timeout } else { None };
    let dedup = route.dedup.as_ref().map(|dedup| match &dedup.by {
        DedupBy::Id => "id".into(),
        DedupBy::Content => "content".into(),
        DedupBy::Field(path) => path.to_string(),
    });
    let terms = [
        timeout.map(|timeout| format!("timeout {}", format_duration(timeout))),
        route.rate.map(|limit| {
            format!("rate {}/{}", limit.rate.count, format_duration(limit.rate.period))
        }),
        dedup.map(|by| format!("dedup by {by}")),
    ];
    let terms: Vec<_> = terms.into_iter().flatten().collect();
    let pattern = if route.position().is_some() { route.label() } else { "-" };
    if terms.is_empty() { pattern.into() } else { format!("{pattern} ({})", terms.join(", ")) }
}

fn name(side: Side) -> &'static str {
    match side {
        Side::Client => "client",
        Side::Server => "server",
    }
}

/// Shows text as it is, and anything else in hex.
fn show(message: &Message) -> String {
    match message.format {
        Format::Text => printable(&String::from_utf8_lossy(&message.bytes)),
        Format::Binary => message.bytes.iter().map(|byte| format!("{byte:02x} ")).collect(),
    }
}

fn excerpt(text: &str) -> String {
    match text.char_indices().nth(EXCERPT) {
        _ if text.is_empty() => "-".into(),
        Some((end, _)) => printable(&text[..end]) + "…",
        None => printable(text),
    }
}

/// Keeps captured text from steering the terminal.
fn printable(text: &str) -> String {
    let mut shown = String::new();
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_debug());
        } else {
            shown.push(character);
        }
    }
    shown
}
