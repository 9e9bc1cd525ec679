//! Undoes a body's `Content-Encoding`, so that rules can read it.

use std::{borrow::Cow, io::Read};

use http::{HeaderMap, header::CONTENT_ENCODING};

use crate::compression::{Wrapper, inflate_whole};

/// A few bytes can stand for gigabytes, so decoding stops here.
const MAX_DECODED: usize = 1 << 20;

/// Who compressed a body.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    /// A client is not trusted with the codings whose sender chooses the decoder's window.
    Client,
    Server,
}

/// Returns `None` if the body is damaged, too large, or in a coding that is not read.
pub fn decode<'a>(headers: &HeaderMap, body: &'a [u8], sender: Sender) -> Option<Cow<'a, [u8]>> {
    let mut lines = headers.get_all(CONTENT_ENCODING).iter();
    let Some(line) = lines.next() else { return Some(body.into()) };
    if lines.next().is_some() {
        return None;
    }
    let inflate = |wrapper| inflate_whole(wrapper, body, MAX_DECODED);
    let decoded = match (&line.as_bytes().trim_ascii().to_ascii_lowercase()[..], sender) {
        (b"" | b"identity", _) => return Some(body.into()),
        (b"gzip" | b"x-gzip", _) => inflate(Wrapper::Gzip),
        // Some senders leave out the zlib wrapper (RFC 9110, section 8.4.1.2).
        (b"deflate", _) => inflate(Wrapper::Zlib).or_else(|| inflate(Wrapper::None)),
        (b"br", Sender::Server) => read(brotli_decompressor::Decompressor::new(body, 4096)),
        (b"zstd", Sender::Server) => read(ruzstd::decoding::StreamingDecoder::new(body).ok()?),
        _ => None,
    };
    decoded.map(Cow::Owned)
}

fn read(decoder: impl Read) -> Option<Vec<u8>> {
    let mut decoded = Vec::new();
    decoder.take(MAX_DECODED as u64 + 1).read_to_end(&mut decoded).ok()?;
    (decoded.len() <= MAX_DECODED).then_some(decoded)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(coding: &str, body: &[u8], sender: Sender) -> Option<Vec<u8>> {
        let headers = HeaderMap::from_iter([(CONTENT_ENCODING, coding.parse().unwrap())]);
        decode(&headers, body, sender).map(Cow::into_owned)
    }

    #[test]
    fn reads_every_coding_that_browsers_accept() {
        // Node's zlib made these, except for the last, which is one uncompressed block.
        for (coding, hex) in [
            ("GZIP", "1f8b0800000000000003ab564ace4f4955b232af05005f387d3d0a000000"),
            ("deflate", "789cab564ace4f4955b232af0500129d0349"),
            ("deflate", "ab564ace4f4955b232af0500"),
            ("br", "8b04807b22636f6465223a377d03"),
            ("zstd", "28b52ffd200a5100007b22636f6465223a377d"),
        ] {
            let body = data_encoding::HEXLOWER.decode(hex.as_bytes()).unwrap();
            assert_eq!(decoded(coding, &body, Sender::Server).unwrap(), br#"{"code":7}"#);
            assert_eq!(decoded(coding, &body[..5], Sender::Server), None, "{coding}");
        }
    }

    #[test]
    fn a_bomb_is_not_unpacked() {
        let zeros = |length| miniz_oxide::deflate::compress_to_vec_zlib(&vec![0; length], 1);
        let unpacked = |length| decoded("deflate", &zeros(length), Sender::Client);
        assert_eq!(unpacked(MAX_DECODED), Some(vec![0; MAX_DECODED]));
        assert_eq!(unpacked(MAX_DECODED + 1), None);
    }
}
