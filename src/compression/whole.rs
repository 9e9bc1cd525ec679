//! Inflates a stream that is complete in itself, such as an HTTP body.

use zlib_rs::{Inflate, InflateFlush, Status};

const WINDOW_BITS: u8 = 15;
/// Added to the window bits, it makes zlib expect a gzip header.
const GZIP: u8 = 16;

/// The header and checksum around a deflate stream.
#[derive(Clone, Copy)]
pub enum Wrapper {
    None,
    Zlib,
    Gzip,
}

/// Returns `None` if the input is damaged, or inflates to more than `limit` bytes.
pub fn inflate_whole(wrapper: Wrapper, input: &[u8], limit: usize) -> Option<Vec<u8>> {
    let mut output = Vec::new();
    inflate_into(wrapper, input, limit, &mut output).map(|()| output)
}

/// The same into an empty `output`, which shows how far an attempt that failed has got.
pub fn inflate_into(
    wrapper: Wrapper,
    input: &[u8],
    limit: usize,
    output: &mut Vec<u8>,
) -> Option<()> {
    let mut inflater = match wrapper {
        Wrapper::None => Inflate::new(false, WINDOW_BITS),
        Wrapper::Zlib => Inflate::new(true, WINDOW_BITS),
        Wrapper::Gzip => Inflate::new(true, GZIP + WINDOW_BITS),
    };
    let mut piece = [0; 8192];
    loop {
        let rest = &input[inflater.total_in() as usize..];
        let status = inflater.decompress(rest, &mut piece, InflateFlush::NoFlush).ok()?;
        output.extend(&piece[..inflater.total_out() as usize - output.len()]);
        match status {
            _ if output.len() > limit => return None,
            Status::Ok => {}
            // Whatever follows the end might mean something to the receiver.
            Status::StreamEnd if inflater.total_in() == input.len() as u64 => return Some(()),
            Status::StreamEnd | Status::BufError => return None,
        }
    }
}
