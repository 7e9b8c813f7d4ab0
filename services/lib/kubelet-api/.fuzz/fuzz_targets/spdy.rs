//! Feeds the SPDY decoder arbitrary bytes. It must not panic, must keep its limits, must not care where the input is
//! cut, and must read back whatever it has decoded.

#![no_main]

// The file alone, so that the rest of the crate need not be built with instrumentation.
#[path = "../../src/spdy/codec.rs"]
mod codec;

use bytes::BytesMut;
use codec::{Decoder, Encoder, Frame};

fn decode(input: &[u8], piece: usize) -> (Vec<Frame>, bool) {
    let (mut decoder, mut buffer, mut frames) = (Decoder::default(), BytesMut::new(), Vec::new());
    for piece in input.chunks(piece) {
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
fn wrapped(block: &[u8]) -> Vec<u8> {
    let body = [&[0, 0, 0, 1, 0, 0, 0, 0, 0, 0][..], &Encoder::default().compress(block)].concat();
    [&[0x80, 3, 0, 1, 0][..], &(body.len() as u32).to_be_bytes()[1..], &body].concat()
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [mode, piece, rest @ ..] = data else { return };
    let input = if mode % 2 == 0 { rest.to_vec() } else { wrapped(rest) };
    let (frames, valid) = decode(&input, usize::MAX);
    assert_eq!(decode(&input, usize::from(*piece) + 1), (frames.clone(), valid));

    let (mut encoder, mut output) = (Encoder::default(), Vec::new());
    frames.iter().for_each(|frame| encoder.encode(frame, &mut output));
    assert_eq!(decode(&output, usize::MAX), (frames, true));
});
