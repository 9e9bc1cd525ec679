//! HTTP exchanges in the odd but legal forms that hand-written clients and servers produce.

use std::{
    io,
    net::{Shutdown, SocketAddr},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use rand::{RngExt, rngs::StdRng};
use socket2::SockRef;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use super::{Transcript, payload, pick, summary, write_split};
use crate::support::*;

/// A proxy may change these headers, which describe one connection or name the client.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "te",
    "transfer-encoding",
    "upgrade",
    "http2-settings",
    "x-forwarded-for",
    "x-forwarded-proto",
];
const TARGETS: [&str; 8] = [
    "/",
    "//a/../b/./",
    "/a;jsessionid=1?",
    "/%2F%zz?a=1&a=2&b=%20+",
    "/é?q=日本",
    "/top?q={'a':[1]}|^",
    "/a:b@c?next=http://other/?x",
    "/~a/$b,(c)*!",
];
const HEADERS: [&[u8]; 9] = [
    b"x-lower: 1",
    b"X_UNDER_SCORE: 2",
    b"X-Empty:",
    b"X-Tight:a  b\t",
    b"X-Latin: caf\xe9",
    b"X-Twice: 1\r\nx-twice: 2",
    b"Content-Encoding: gzip",
    b"Set-Cookie: a=1; Expires=Thu, 01 Jan 2099 00:00:00 GMT\r\nSet-Cookie: b=2; Secure",
    b"Date: whenever",
];

struct Exchange {
    method: &'static str,
    request: Vec<u8>,
    response: Vec<u8>,
    /// Each end pauses after this many bytes.
    split: usize,
    ending: Ending,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    KeepAlive,
    /// The client speaks HTTP/1.0, or says `Connection: close`.
    ClientCloses,
    /// The client also shuts its side right behind its request.
    HalfClose,
    /// The response's body ends with the connection.
    ServerCloses,
    /// The server hangs up in the middle of its response.
    BreaksOff,
    /// The connection switches to a protocol of the game's own, in which the server echoes.
    Upgrade,
}

pub async fn play(mut rng: StdRng, entrance: SocketAddr, server: &Server) -> Transcript {
    use Ending::*;
    let mut script: Vec<_> =
        (0..rng.random_range(0..3)).map(|_| exchange(&mut rng, KeepAlive)).collect();
    let last =
        pick(&mut rng, &[KeepAlive, ClientCloses, HalfClose, ServerCloses, BreaksOff, Upgrade]);
    script.push(exchange(&mut rng, last));
    let is_pipelined = last == KeepAlive && rng.random();

    let at_server = Mutex::new((script.iter(), Transcript::new()));
    let serve_all = async {
        let mut connections = FuturesUnordered::new();
        loop {
            tokio::select! {
                stream = server.accept_whenever() => connections.push(serve(stream, &at_server)),
                Some(_) = connections.next() => {}
            }
        }
    };
    let at_client = tokio::select! {
        seen = ask(dial(entrance).await, &script, is_pipelined) => seen,
        never = serve_all => never,
    };
    // The sidecar has to see its idle connections close before the next seed could use one.
    pause(5).await;
    [at_server.into_inner().1, at_client].concat()
}

async fn ask(stream: TcpStream, script: &[Exchange], is_pipelined: bool) -> Transcript {
    let ((reader, mut writer), mut seen) = (stream.into_split(), Transcript::new());
    let mut reader = BufReader::new(reader);
    for batch in script.chunks(if is_pipelined { script.len() } else { 1 }) {
        let write = async {
            for exchange in batch {
                if exchange.ending == Ending::HalfClose {
                    writer.write_all(&exchange.request).await.unwrap();
                    writer.shutdown().await.unwrap();
                } else {
                    write_split(&mut writer, &exchange.request, exchange.split).await;
                }
            }
        };
        let read = async {
            for exchange in batch {
                let start = seen.len();
                if read_response(&mut reader, exchange.method, &mut seen).await.is_err() {
                    // How much arrives of a response that breaks off is a matter of timing.
                    seen.truncate(start);
                    seen.push("the response broke off".into());
                }
            }
        };
        tokio::join!(write, read);
    }
    if script.last().unwrap().ending == Ending::Upgrade {
        let mut echo = Vec::new();
        writer.write_all(b"GET /<raw> HTTP/1.1\r\n\0").await.unwrap();
        writer.shutdown().await.unwrap();
        let read = reader.read_to_end(&mut echo).await.map_err(|error| error.kind());
        seen.push(format!("{read:?}, {}", echo.escape_ascii()));
    }
    seen
}

/// Ends a connection when it is dropped. Closing is not enough while a child that another test has
/// forked still holds a copy, and the sidecar would reuse the connection meanwhile.
struct HangUp(socket2::Socket);

impl Drop for HangUp {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }
}

async fn serve(
    stream: TcpStream,
    shared: &Mutex<(std::slice::Iter<'_, Exchange>, Transcript)>,
) -> io::Result<()> {
    let _hang_up = HangUp(SockRef::from(&stream).try_clone()?);
    let mut stream = BufReader::new(stream);
    loop {
        let mut seen = Transcript::new();
        let line = read_line(&mut stream).await?;
        // The sidecar speaks HTTP/1.1 to the server whatever the client does.
        seen.push(line.rsplit_once(' ').unwrap().0.into());
        let headers = read_headers(&mut stream, &mut seen).await?;
        read_body(&mut stream, &headers, Some(0), &mut seen).await?;
        let exchange = {
            let (script, transcript) = &mut *shared.lock();
            transcript.extend(seen);
            script.next().expect("the server got one request too many")
        };
        write_split(&mut stream, &exchange.response, exchange.split).await;
        match exchange.ending {
            Ending::KeepAlive => {}
            Ending::Upgrade => {
                assert_eq!(value(&headers, "upgrade"), Some("game/2"));
                let mut bytes = Vec::new();
                stream.read_to_end(&mut bytes).await?;
                return stream.write_all(&bytes).await;
            }
            _ => return Ok(()),
        }
    }
}

fn exchange(rng: &mut StdRng, ending: Ending) -> Exchange {
    let split = pick(rng, &[0, 0, 0, 1, 7, 40]);
    if ending == Ending::Upgrade {
        let headers = "Connection: Upgrade\r\nUpgrade: game/2\r\n\r\n";
        let request = format!("GET / HTTP/1.1\r\nHost: game.test\r\n{headers}").into();
        let response = format!("HTTP/1.1 101 Switching Protocols\r\n{headers}hello").into();
        return Exchange { method: "GET", request, response, split, ending };
    }
    let methods = ["GET", "GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "REPORT", "HEAD"];
    let method = pick(rng, &methods[..methods.len() - usize::from(ending == Ending::BreaksOff)]);
    let is_last = matches!(ending, Ending::ClientCloses | Ending::HalfClose);
    let is_old = is_last && rng.random();
    let target = if method == "OPTIONS" && rng.random() { "*" } else { pick(rng, &TARGETS) };
    let version = if is_old { "1.0" } else { "1.1" };
    let mut request =
        format!("{method} {target} HTTP/{version}\r\nHost: game.test\r\n").into_bytes();
    if is_last && !is_old {
        request.extend(b"Connection: close\r\n");
    } else if !is_last {
        let java =
            "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEA\r\n";
        request.extend(pick(rng, &["", "", "Connection: Keep-Alive\r\n", java]).bytes());
    }
    if !is_old {
        request.extend(b"TE: trailers\r\n");
    }
    add_headers(rng, &mut request);
    match rng.random_range(0..if is_old { 2 } else { 3 }) {
        0 => request.extend(pick(rng, &["\r\n", "\n"]).bytes()),
        _ if ending == Ending::HalfClose => request.extend(b"Content-Length: 2\r\n\r\nhi"),
        1 => add_sized_body(rng, &mut request),
        _ => add_chunked_body(rng, &mut request),
    }

    let mut response = Vec::new();
    if !is_old && rng.random_ratio(1, 8) {
        response.extend(b"HTTP/1.1 103 Early Hints\r\nlink: </map>\r\n\r\n");
    }
    let has_body = method != "HEAD" && (ending == Ending::BreaksOff || rng.random_ratio(5, 6));
    let with_body =
        ["200 OK", "200 ", "201 Bought it", "302 Found", "404 Nope", "503 Busy", "799 X"];
    let status =
        pick(rng, if has_body { &with_body } else { &["204 No Content", "304 Not Modified"] });
    let status = if method == "HEAD" { "200 OK" } else { status };
    let version = if ending == Ending::ServerCloses { pick(rng, &["1.0", "1.1"]) } else { "1.1" };
    response.extend(format!("HTTP/{version} {status}\r\n").bytes());
    if ending != Ending::KeepAlive {
        response.extend(b"Connection: close\r\n");
    }
    add_headers(rng, &mut response);
    if method == "HEAD" {
        response.extend(pick(rng, &["\r\n", "Content-Length: 77\r\n\r\n"]).bytes());
    } else if !has_body {
        response.extend(b"\r\n");
    } else if ending == Ending::ServerCloses {
        response.extend([b"\r\n", &payload(rng)[..]].concat());
    } else if ending == Ending::BreaksOff {
        let halves =
            ["Content-Length: 9\r\n\r\nhalf", "Transfer-Encoding: chunked\r\n\r\n1\r\n!\r\n"];
        response.extend(pick(rng, &halves).bytes());
    } else if is_old || rng.random() {
        add_sized_body(rng, &mut response);
    } else {
        add_chunked_body(rng, &mut response);
    }
    Exchange { method, request, response, split, ending }
}

fn add_headers(rng: &mut StdRng, head: &mut Vec<u8>) {
    for header in HEADERS {
        if rng.random_ratio(1, 4) {
            head.extend([header, b"\r\n"].concat());
        }
    }
    match rng.random_range(0..12) {
        0 => head.extend(format!("Cookie: {}\r\n", "x".repeat(15_000)).bytes()),
        1 => head.extend((0..150).flat_map(|n| format!("X-{n}: {n}\r\n").into_bytes())),
        _ => {}
    }
}

fn add_sized_body(rng: &mut StdRng, message: &mut Vec<u8>) {
    let (name, body) = (pick(rng, &["Content-Length", "content-length"]), payload(rng));
    message.extend(format!("{name}: {}\r\n\r\n", body.len()).bytes().chain(body));
}

fn add_chunked_body(rng: &mut StdRng, message: &mut Vec<u8>) {
    let (declaration, trailer) = pick(rng, &[("", ""), ("Trailer: Sum\r\n", "Sum: 7\r\n")]);
    message.extend(format!("{declaration}Transfer-Encoding: chunked\r\n\r\n").bytes());
    for chunk in payload(rng).chunks(pick(rng, &[700, 9000, 100_000])) {
        let size = format!("{:04X}{}\r\n", chunk.len(), pick(rng, &["", ";name=value"]));
        message.extend([size.as_bytes(), chunk, b"\r\n"].concat());
    }
    message.extend(format!("0\r\n{trailer}\r\n").bytes());
}

type Headers = Vec<(String, String)>;

trait Reader: AsyncBufReadExt + Unpin {}

impl<T: AsyncBufReadExt + Unpin> Reader for T {}

async fn read_response(
    reader: &mut impl Reader,
    method: &str,
    seen: &mut Transcript,
) -> io::Result<()> {
    loop {
        let line = read_line(reader).await?;
        let status = line.split_once(' ').unwrap().1;
        seen.push(status.into());
        let headers = read_headers(reader, seen).await?;
        match &status[..3] {
            "103" => {}
            "101" | "204" | "304" => return Ok(()),
            _ if method == "HEAD" => return Ok(()),
            _ => return read_body(reader, &headers, None, seen).await,
        }
    }
}

async fn read_line(reader: &mut impl Reader) -> io::Result<String> {
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line).await?;
    let line = line.strip_suffix(b"\n").ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(line.trim_ascii_end().escape_ascii().to_string())
}

/// Notes the headers as they are spelled. Their order counts only among those of one name.
async fn read_headers(reader: &mut impl Reader, seen: &mut Transcript) -> io::Result<Headers> {
    let mut headers = Headers::new();
    while let Some((name, value)) = read_line(reader).await?.split_once(':') {
        headers.push((name.into(), value.trim().into()));
    }
    headers.sort_by_key(|(name, _)| name.to_lowercase());
    for (name, value) in &headers {
        if !HOP_BY_HOP.contains(&&*name.to_lowercase()) {
            seen.push(format!("{name}: {value:.80} ({} bytes)", value.len()));
        }
    }
    Ok(headers)
}

fn value<'a>(headers: &'a Headers, wanted: &str) -> Option<&'a str> {
    headers.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| &**value)
}

/// A body with no framing has `default_length`, or else ends with the connection.
async fn read_body(
    reader: &mut impl Reader,
    headers: &Headers,
    default_length: Option<usize>,
    seen: &mut Transcript,
) -> io::Result<()> {
    let mut body = Vec::new();
    let length = value(headers, "content-length").map(|length| length.parse().unwrap());
    if value(headers, "transfer-encoding").is_some() {
        loop {
            let line = read_line(reader).await?;
            let size = usize::from_str_radix(line.split(';').next().unwrap(), 16).unwrap();
            if size == 0 {
                break;
            }
            let start = body.len();
            body.resize(start + size, 0);
            reader.read_exact(&mut body[start..]).await?;
            read_line(reader).await?;
        }
        read_headers(reader, seen).await?;
    } else if let Some(length) = length.or(default_length) {
        body.resize(length, 0);
        reader.read_exact(&mut body).await?;
    } else {
        reader.read_to_end(&mut body).await?;
    }
    seen.push(summary(&body));
    Ok(())
}
