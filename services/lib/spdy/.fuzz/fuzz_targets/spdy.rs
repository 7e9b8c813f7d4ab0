//! Feeds the SPDY decoder arbitrary bytes. It must not panic, must keep its limits, must not care
//! where the input is cut, and must read back whatever it has decoded.

#![no_main]

// The codec is included as a file, so that the rest of its crate need not be instrumented.
#[path = "../../src/codec.rs"]
#[allow(unused_imports, reason = "the codec re-exports a released name")]
mod codec;

use bytes::BytesMut;
use codec::{Decoder, Encoder, Frame};

/// Decodes input that arrives in pieces. Returns the frames before any error, and whether there
/// was no error.
fn decode(input: &[u8], piece_bytes: usize) -> (Vec<Frame>, bool) {
    let mut decoder = Decoder::default();
    let mut buffer = BytesMut::new();
    let mut frames = Vec::new();
    for piece in input.chunks(piece_bytes) {
        buffer.extend_from_slice(piece);
        loop {
            match decoder.decode(&mut buffer) {
                Ok(Some(frame)) => frames.push(frame),
                Ok(None) => break,
                Err(_) => return (frames, false),
            }
        }
        assert!(buffer.len() < codec::MAX_FRAME_BYTES + 8);
    }
    (frames, true)
}

/// A SYN_STREAM with this header block, validly compressed, which random bytes hardly ever are.
fn syn_stream(block: &[u8]) -> Vec<u8> {
    // Stream 1, and six unused bytes.
    let mut body = vec![0, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    body.extend(Encoder::default().compress(block));

    // A control frame of version 3 and type 1, with no flags.
    let mut frame = vec![0x80, 3, 0, 1, 0];
    frame.extend(&(body.len() as u32).to_be_bytes()[1..]);
    frame.extend(body);
    frame
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [mode, piece, rest @ ..] = data else {
        return;
    };
    let input = if mode % 2 == 0 {
        rest.to_vec()
    } else {
        syn_stream(rest)
    };
    let (frames, valid) = decode(&input, usize::MAX);
    let in_pieces = decode(&input, usize::from(*piece) + 1);
    assert_eq!(in_pieces, (frames.clone(), valid));

    let mut encoder = Encoder::default();
    let mut output = Vec::new();
    for frame in &frames {
        encoder.encode(frame, &mut output);
    }
    assert_eq!(decode(&output, usize::MAX), (frames, true));
});
