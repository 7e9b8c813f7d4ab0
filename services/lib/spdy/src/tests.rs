//! Tests of the codec's round trip, and of the server's limits.

use std::time::Duration;

use bytes::BytesMut;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use tokio::{io::AsyncWriteExt, sync::mpsc};

use crate::{
    SpdyStream, SpdyTimeouts,
    codec::{CodecError, Decoder, Encoder, Frame, MAX_FRAME_BYTES},
    serve,
    server::{INBOUND_BYTES, MAX_STREAMS},
};

fn encoded(frames: impl IntoIterator<Item = Frame>) -> Vec<u8> {
    let mut encoder = Encoder::default();
    let mut output = Vec::new();
    for frame in frames {
        encoder.encode(&frame, &mut output);
    }
    output
}

/// Decodes input that arrives in pieces of this size.
fn decoded(input: &[u8], piece_bytes: usize) -> Result<Vec<Frame>, CodecError> {
    let mut decoder = Decoder::default();
    let mut buffer = BytesMut::new();
    let mut frames = Vec::new();
    for piece in input.chunks(piece_bytes) {
        buffer.extend_from_slice(piece);
        while let Some(frame) = decoder.decode(&mut buffer)? {
            frames.push(frame);
        }
    }
    Ok(frames)
}

fn frame() -> impl Strategy<Value = Frame> {
    let stream = || 0..1u32 << 31;
    let text = || vec(proptest::char::range('a', 'z'), 0..40).prop_map(String::from_iter);
    let headers = vec((text(), text()), 0..5);
    let bytes = vec(any::<u8>(), 0..300);
    prop_oneof![
        (stream(), headers, any::<bool>()).prop_map(|(stream, headers, fin)| Frame::Open {
            stream,
            headers,
            fin
        }),
        (stream(), bytes, any::<bool>()).prop_map(|(stream, bytes, fin)| Frame::Data {
            stream,
            data: bytes.into(),
            fin
        }),
        (stream(), any::<u32>()).prop_map(|(stream, status)| Frame::Reset { stream, status }),
        stream().prop_map(|stream| Frame::Reply { stream }),
        any::<u32>().prop_map(Frame::Ping),
        Just(Frame::GoAway),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        ..Default::default()
    })]

    #[test]
    fn frames_survive_being_cut_anywhere(frames in vec(frame(), 0..12), piece in 1..200usize) {
        prop_assert_eq!(decoded(&encoded(frames.clone()), piece), Ok(frames));
    }

    #[test]
    fn damaged_input_gives_the_same_answer_however_it_is_cut(
        frames in vec(frame(), 1..8),
        damage in vec(any::<(usize, u8)>(), 1..4),
        piece in 1..50usize,
    ) {
        let mut input = encoded(frames);
        let length = input.len();
        for (at, byte) in damage {
            input[at % length] = byte;
        }
        prop_assert_eq!(decoded(&input, piece), decoded(&input, length));
    }
}

fn open(stream: u32) -> Frame {
    Frame::Open {
        stream,
        headers: Vec::new(),
        fin: false,
    }
}

fn zeros(bytes: usize) -> Frame {
    Frame::Data {
        stream: 1,
        data: vec![0; bytes].into(),
        fin: false,
    }
}

struct ClosedConnection {
    error: String,
    took_all_input: bool,
}

/// Sends the bytes to a server whose handler keeps every stream and reads none.
async fn serve_unread(input: Vec<u8>) -> ClosedConnection {
    let (client, server) = tokio::io::duplex(1 << 16);
    let (mut answers, mut requests) = tokio::io::split(client);
    let timeouts = SpdyTimeouts {
        idle: Duration::from_secs(3600),
        stall: Duration::from_secs(300),
    };
    let keep_all = async |mut streams: mpsc::Receiver<SpdyStream>| {
        let mut kept = Vec::new();
        while streams.recv_many(&mut kept, 1).await > 0 {}
    };

    let mut sink = tokio::io::sink();
    let (served, sent, _) = tokio::join!(
        serve(server, timeouts, keep_all),
        requests.write_all(&input),
        tokio::io::copy(&mut answers, &mut sink)
    );
    ClosedConnection {
        error: served.unwrap_err().to_string(),
        took_all_input: sent.is_ok(),
    }
}

#[tokio::test(start_paused = true)]
async fn passing_a_limit_closes_the_connection() {
    let prefix_of_a_large_frame = encoded([zeros(MAX_FRAME_BYTES + 1)])[..8].to_vec();
    let large_headers = encoded([Frame::Open {
        stream: 1,
        headers: vec![("a".into(), "x".repeat(20 << 20))],
        fin: false,
    }]);
    assert!(large_headers.len() < MAX_FRAME_BYTES);
    let many_streams = encoded((0..=MAX_STREAMS as u32).map(|index| open(index * 2 + 1)));

    for (input, expected) in [
        (prefix_of_a_large_frame, "frame is larger"),
        (large_headers, "headers are larger"),
        (many_streams, "more than 1024 streams"),
        (encoded([open(3), open(3)]), "stream's ID"),
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "frame is larger"),
        (encoded([open(1), Frame::Ping(1)]), "idle"),
    ] {
        let error = serve_unread(input).await.error;
        assert!(error.contains(expected), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_not_read_stops_the_connection_from_being_read() {
    const FRAME_BYTES: usize = 32 << 10;
    let stream_of = |bytes: usize| {
        let data = std::iter::repeat_n(zeros(FRAME_BYTES), bytes / FRAME_BYTES);
        encoded([open(1)].into_iter().chain(data))
    };

    let at_the_limit = serve_unread(stream_of(INBOUND_BYTES)).await;
    assert!(at_the_limit.took_all_input);

    let beyond = serve_unread(stream_of(INBOUND_BYTES + (1 << 20))).await;
    assert!(!beyond.took_all_input);
    assert!(beyond.error.contains("not been taken"), "{}", beyond.error);
}
